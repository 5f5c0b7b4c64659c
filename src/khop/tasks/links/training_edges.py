"""The edge rows of `fit`, saved so that `predict` can be given only new rows."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Self

import numpy as np
import polars as pl
import torch
from scipy import sparse
from torch import Tensor

from khop.data.edges import EdgeRows
from khop.data.graph_data import GraphData, NodeData
from khop.models.links.history import LinkHistory
from khop.models.links.space import unique_sorted
from khop.models.node_vocabulary import MIN_EDGES_TO_COMPARE, NodeVocabulary
from khop.tables.ids import NodeIds
from khop.utils.state import Serializable

MIN_OVERLAP = 0.5  # Saved edges are not added to input that has this fraction of them.
MAX_DEGREE_GROWTH = 0.5  # Input that raises degrees by a larger fraction is a different graph.


@dataclass(frozen=True)
class TrainingEdges(Serializable):
    """The fields of `EdgeRows`, with nodes numbered as in the model's vocabulary."""

    edge_index: Annotated[Tensor, "edge_index"]
    is_train: Annotated[Tensor, "is_train"]
    """False for the rows that were held out."""
    weight: Annotated[Tensor | None, "weight"] = None
    relation: Annotated[Tensor | None, "relation"] = None
    features: Annotated[Tensor | None, "features"] = None
    time: Annotated[Tensor | None, "time"] = None

    @classmethod
    def from_rows(cls, rows: EdgeRows, is_train: np.ndarray) -> Self:
        rows, is_train = rows[rows.is_valid], is_train[rows.is_valid]
        columns = {name: torch.tensor(values) for name, values in rows.columns.items()}
        return cls(torch.tensor(rows.edge_index), torch.tensor(is_train), **columns)

    @cached_property
    def rows(self) -> EdgeRows:
        columns = self.weight, self.relation, self.features, self.time
        return EdgeRows(self.edge_index.numpy(), *(x if x is None else x.numpy() for x in columns))

    def check_indices(self, vocabulary: NodeVocabulary) -> None:
        if self.edge_index.min() < 0 or self.edge_index.max() >= vocabulary.num_nodes - 1:
            raise ValueError(f"An edge index is outside 0 to {vocabulary.num_nodes - 2}.")

    def clip_times(self, graph: GraphData) -> GraphData:
        """Clip times so that each row after the training period adds at most one mean interval.

        Otherwise a few much later rows would decay the recent popularity of all training rows to 0.
        """
        if (times := graph.edges.rows.time) is None or self.time is None:
            return graph
        start, end = float(self.time.min()), float(self.time.max())
        later_counts = np.sort(times[times > end]).searchsorted(times, "right")
        times = np.minimum(times, end + later_counts * (end - start) / len(self.time))
        return graph.with_edges(replace(graph.edges, rows=replace(graph.edges.rows, time=times)))

    def add_to(self, graph: GraphData, history: LinkHistory) -> GraphData:
        """Add the missing training nodes and links to `graph`, if most of the links are missing.

        `history` is that of `graph`. Added nodes come last in their type, with missing features.
        """
        vocabulary, indices = history.vocabulary, history.vocabulary_indices
        input_rows = history.all_rows
        if indices.max() < 0:  # Most links between training ids are new.
            indices = vocabulary.match_ids(history.graph)
            edge_index = indices[input_rows.edge_index]
            if not self._is_increment(graph, indices, edge_index, vocabulary.num_nodes):
                return graph
        # A dropped node, -1, becomes the padding node, which has no edge.
        input_rows = replace(input_rows, edge_index=indices[input_rows.edge_index])
        if not _extends_training_graph(history, indices):
            return graph
        space = replace(history.space, num_nodes=vocabulary.num_nodes)
        input_keys = space.get_link_keys(space.to_links(input_rows[input_rows.is_valid]))
        keys = space.get_link_keys(space.to_links(self.rows))
        # Held-out links do not count, so the training split alone never adds them to the history.
        is_absent, is_train = ~np.isin(keys, input_keys), self.is_train.numpy()
        absent_count = len(unique_sorted(keys[is_train & is_absent]))
        link_count = len(unique_sorted(keys[is_train]))
        if absent_count <= (1 - MIN_OVERLAP) * link_count:
            return graph

        # Map vocabulary indices to indices within each node type.
        new_indices, node_types = np.full(vocabulary.num_nodes - 1, -1), {}
        saved_types = np.arange(len(graph.node_types)).repeat(vocabulary.type_sizes)[:-1]
        type_indices = np.split(indices[:-1], [graph.edges.shape[0]])
        for type_index, (name, nodes) in enumerate(graph.node_types.items()):
            found = type_indices[type_index]
            new_indices[found[found >= 0]] = np.flatnonzero(found >= 0)
            added = np.flatnonzero((saved_types == type_index) & (new_indices < 0))
            new_indices[added] = len(nodes) + np.arange(len(added))
            node_types[name] = _append_nodes(nodes, vocabulary.ids.gather(added))
        absent, sizes = self.rows[is_absent], [len(nodes) for nodes in node_types.values()]
        absent = replace(absent, edge_index=new_indices[absent.edge_index].astype(np.int32))
        rows = EdgeRows.concatenate([absent, graph.edges.rows])
        edges = replace(graph.edges, rows=rows, shape=(sizes[0], sizes[-1]))
        return replace(graph, node_types=node_types).with_edges(edges)

    def _is_increment(
        self, graph: GraphData, indices: np.ndarray, edge_index: np.ndarray, num_nodes: int
    ) -> bool:
        """Return whether `edge_index` links the training nodes, rather than reusing their ids.

        It does not if the degrees are close to the training graph's, or the node table differs.
        """
        for type_index, nodes in enumerate(graph.node_types.values()):
            linked = np.unique(self.rows.edge_index[type_index :: len(graph.node_types)])
            if nodes.features.width and np.isin(linked, indices).mean() < MIN_OVERLAP:
                return False
        input_degrees = _count_degrees(edge_index[:, (edge_index >= 0).all(0)], num_nodes)
        saved_degrees = _count_degrees(self.rows.edge_index, num_nodes)
        return input_degrees.sum() < MAX_DEGREE_GROWTH * saved_degrees[input_degrees > 0].sum()


def _count_degrees(edge_index: np.ndarray, num_nodes: int) -> np.ndarray:
    """Return each node's number of distinct neighbours."""
    keys = unique_sorted(edge_index.min(0).astype(np.int64) * num_nodes + edge_index.max(0))
    return np.bincount(np.concatenate(np.divmod(keys, num_nodes)), minlength=num_nodes)


def _extends_training_graph(history: LinkHistory, indices: np.ndarray) -> bool:
    """Return whether the edges of `history` extend the training graph instead of replacing it."""
    edge_index, shares_nodes = indices[history.all_rows.edge_index], bool((indices[:-1] >= 0).any())
    if not history.graph.nodes.features.width:
        return shares_nodes or edge_index.shape[1] < MIN_EDGES_TO_COMPARE
    return shares_nodes and 2 * np.count_nonzero((edge_index >= 0).any(0)) >= edge_index.shape[1]


def _append_nodes(nodes: NodeData, ids: pl.Series) -> NodeData:
    zeros = sparse.csr_array((len(ids), nodes.features.sparse.shape[1]), dtype=np.float32)
    dense = np.pad(nodes.features.dense, [(0, len(ids)), (0, 0)])
    padded = sparse.vstack([nodes.features.sparse, zeros], "csr")
    features = replace(nodes.features, dense=dense, sparse=padded)
    return NodeData(NodeIds(pl.concat([nodes.ids.to_series(), ids])), features)
