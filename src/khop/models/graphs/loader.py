"""The loader that turns a collection of graphs into mini-batches. It holds no labels."""

from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from khop.data.collection import count_edges, get_node_matrix
from khop.data.dataset import Dataset
from khop.data.graph_data import GRAPH
from khop.graph import Graph, Packed, SparseMatrix
from khop.graph.devices import to_device
from khop.models.config import ModelConfig
from khop.models.graphs.prior import CodePrior
from khop.models.graphs.structure import chunk_by_cost, compute_structural_features
from khop.ops.linear import Features

MAX_PREDICTION_BATCH_COST = 30_000  # The cost is the number of nodes plus edges.
RECORD_NODE = -1  # It indexes the last row of the node features.


class GraphInputShape(NamedTuple):
    node_features: int
    edge_features: int
    dense_features: int
    sparse_features: int
    num_relations: int
    is_directed: bool
    are_records: bool


class GraphBatch(NamedTuple):
    graph: Graph
    nodes: np.ndarray
    """Each node's index in the collection, or RECORD_NODE."""
    x: Features
    edge_attr: Tensor | None
    prior: Tensor | None
    dense: Tensor
    sparse: Features | None
    """`dense` and `sparse` are graph-level features."""


class GraphLoader:
    def __init__(self, dataset: Dataset, prior: CodePrior | None, device: torch.device) -> None:
        assert dataset.schema.collection
        self.graph, self.schema = dataset.graph, dataset.schema.collection
        self.prior, self.device, self.graphs = prior, device, dataset.graph.node_types[GRAPH]
        self.sizes = self.graph.edges.graph.sizes.numpy()
        self._packed = Packed(self.graph.edges.graph)
        self.dense, self.sparse = self.graphs.features.dense, self.graphs.features.sparse
        if self.schema.smiles:
            self.dense = np.hstack([self.dense, self.graphs.attributes["descriptors"]])
        self.ids = self.graphs.ids.to_series()
        self._node_features: dict[bool, Any] = {}

    def __len__(self) -> int:
        return len(self.sizes)

    @cached_property
    def costs(self) -> np.ndarray:
        """Each graph's number of nodes and edges. The edges of a complete graph cost less."""
        is_complete = self.graph.edges.graph.is_complete
        return self.sizes + (self.sizes**2 // 8 if is_complete else count_edges(self.graph))

    def get_input_shape(self, config: ModelConfig) -> GraphInputShape:
        edges = self.graph.edges
        return GraphInputShape(
            self._get_node_features(config.structure).shape[1],
            0 if config.is_mlp or edges.features is None else edges.features.shape[1],
            self.dense.shape[1],
            self.sparse.shape[1],
            len(edges.schema.relations),
            edges.schema.is_directed and not config.is_mlp,
            self.schema.are_records,
        )

    def load_batch(self, rows: np.ndarray, config: ModelConfig) -> GraphBatch:
        graph, node_index, edges = self._packed[rows]
        nodes, prior, edge_attr = node_index.numpy(), None, self.graph.edges.features
        if config.is_mlp:
            graph, edge_attr = Graph([], [], sizes=self.sizes[rows]), None
        elif config.model == "gct":
            graph, nodes, prior = self._add_record_nodes(self.sizes[rows], nodes)
        return GraphBatch(
            graph,
            nodes,
            self._gather(self._get_node_features(config.structure), nodes),
            None if edge_attr is None else self._gather(edge_attr, edges.numpy()),
            to_device(prior, self.device),
            self._gather(self.dense, rows),
            self._gather(self.sparse, rows) if self.sparse.shape[1] else None,
        )

    def split_for_prediction(self, rows: np.ndarray) -> list[np.ndarray]:
        """Split `rows` into batches of graphs of similar size."""
        return [rows[i] for i in chunk_by_cost(self.costs[rows] + 1, MAX_PREDICTION_BATCH_COST)]

    def _get_node_features(self, with_structure: bool) -> Any:
        """Return the node features, plus a column of ones and a zero row for the record node."""
        if with_structure not in self._node_features:
            x = get_node_matrix(self.graph)
            graph = self.graph.edges.graph
            structure = [compute_structural_features(graph)] if with_structure else []
            x = stack_columns(x, *structure, np.ones((x.shape[0], 1), np.float32))
            blocks = [x, np.zeros((1, x.shape[1]), np.float32)]
            x = np.vstack(blocks) if isinstance(x, np.ndarray) else sparse.vstack(blocks, "csr")
            self._node_features[with_structure] = x
        return self._node_features[with_structure]

    def _add_record_nodes(
        self, sizes: np.ndarray, nodes: np.ndarray
    ) -> tuple[Graph, np.ndarray, Tensor]:
        assert self.prior and self.schema.vocabulary
        starts, attributes = sizes.cumsum() - sizes, self.graph.nodes.attributes
        types, codes = (np.insert(attributes[name][nodes], starts, -1) for name in ("type", "code"))
        allowed_types = np.array(self.schema.vocabulary.attention_mask)
        graph, prior = self.prior.create_graph(sizes + 1, types, codes, allowed_types)
        return graph, np.insert(nodes, starts, RECORD_NODE), prior

    def _gather(self, x: Any, rows: np.ndarray) -> Any:
        x = x.take(rows, 0) if isinstance(x, np.ndarray) else SparseMatrix.from_scipy(x[rows])
        return to_device(x, self.device)


def stack_columns(*blocks: Any) -> Any:
    """Concatenate `blocks` by column. The result is sparse if any non-empty block is sparse."""
    groups: list[Any] = []
    for is_sparse, group in groupby((x for x in blocks if x.shape[1]), sparse.issparse):
        adjacent_blocks = list(group)
        groups += adjacent_blocks if is_sparse else [np.hstack(adjacent_blocks, dtype=np.float32)]
    if not any(map(sparse.issparse, groups)):
        return groups[0]
    return sparse.hstack(list(map(sparse.csr_array, groups)), "csr", np.float32)
