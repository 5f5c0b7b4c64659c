"""The graph that every input becomes: nodes and edges by type, in memory or memory-mapped."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import polars as pl
from scipy import sparse

from khop.data.edges import NO_EDGES, EdgeRows, MergedEdges, merge_edges
from khop.graph import Graph
from khop.graph.hetero import EdgeType
from khop.preprocessing.features import Features
from khop.sampling.adjacency import Adjacency
from khop.tables.ids import NodeIds

if TYPE_CHECKING:
    from khop.data.schema import EdgeSchema

NODE, SOURCE, TARGET, GRAPH = "node", "source", "target", "graph"
HOMOGENEOUS_EDGE, BIPARTITE_EDGE = (NODE, "to", NODE), (SOURCE, "to", TARGET)


@dataclass(frozen=True)
class NodeData:
    """The nodes of one type."""

    ids: NodeIds
    features: Features
    """If memory-mapped, `features.sparse` supports only row indexing, `shape` and `nnz`."""
    is_in_node_table: np.ndarray | None = None
    """A mask of the nodes that have a row in a node table. None for a store or a collection."""
    time: np.ndarray | None = None
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """Further values for each node that are not in `features`, such as a molecule's SMILES."""

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, indices: np.ndarray) -> Self:
        """Return the nodes at `indices`, which may repeat, with their attributes."""
        features = self.features
        return type(self)(
            NodeIds(self.ids.to_series().gather(indices)),
            replace(features, dense=features.dense[indices], sparse=features.sparse[indices]),
            None if self.is_in_node_table is None else self.is_in_node_table[indices],
            None if self.time is None else self.time[indices],
            {name: values[indices] for name, values in self.attributes.items()},
        )


@dataclass(frozen=True)
class EdgeData:
    """The edges of one type. A subclass reads `directions` and `features` from a store."""

    schema: "EdgeSchema"
    rows: EdgeRows
    """The edge table's rows, with each endpoint as an index within its node type, or -1."""
    shape: tuple[int, int]
    """The number of source nodes and of target nodes."""
    is_bipartite: bool = False
    """If True, `graph` numbers the source nodes first and the target nodes after them."""
    is_memory_mapped: ClassVar[bool] = False

    @classmethod
    def from_graph(cls, schema: "EdgeSchema", graph: Graph, features: np.ndarray | None) -> Self:
        """Wrap a coalesced `graph` with scaled weights. The result has empty `rows`."""
        edges = cls(schema, NO_EDGES, (graph.num_nodes, graph.num_nodes))
        vars(edges)["_encoded"] = graph, features
        return edges

    @property
    def graph(self) -> Graph:
        """The coalesced graph with scaled weights, and reverse edges if it is undirected."""
        return self._encoded[0]

    @property
    def features(self) -> np.ndarray | None:
        """The feature matrix, with one row for each edge of `graph`."""
        return self._encoded[1]

    @cached_property
    def directions(self) -> list[Adjacency]:
        """The CSR adjacency of incoming edges and, if directed, that of outgoing edges."""
        outgoing = [False, True] if self.schema.is_directed else [False]
        return [Adjacency.from_graph(self.graph, is_outgoing) for is_outgoing in outgoing]

    @cached_property
    def edge_ids(self) -> np.ndarray:
        """The index in `graph` of the edge of each of `rows`, or -1 for a dropped row."""
        graph, rows = self.graph, self.to_homogeneous().rows
        source, target = rows.edge_index.astype(np.int64)
        row_keys = target * graph.num_nodes + source
        edge_keys = (graph.target * graph.num_nodes + graph.source).numpy()
        if graph.relation is not None:
            row_keys = row_keys * graph.num_relations + rows.relation
            edge_keys = edge_keys * graph.num_relations + graph.relation.numpy()
        return np.where(rows.is_valid, edge_keys.searchsorted(row_keys), -1)

    @property
    def num_edges(self) -> int:
        """The number of edges, counting an undirected edge once per direction."""
        return self.graph.num_edges

    @cached_property
    def num_self_loops(self) -> int:
        return int((self.graph.source == self.graph.target).count_nonzero())

    @property
    def num_distinct_edges(self) -> int:
        """The number of edges, counting an undirected edge once."""
        if self.schema.is_directed:
            return self.num_edges
        return (self.num_edges + self.num_self_loops) // 2

    @property
    def is_dislike(self) -> np.ndarray:
        """A mask of the rows whose rating is below `schema.dislike_threshold`."""
        if self.schema.dislike_threshold is None or self.rows.weight is None:
            return np.zeros(len(self.rows), bool)
        return (self.rows.weight < self.schema.dislike_threshold) & self.rows.is_valid

    def fit_scales(self, train_mask: np.ndarray | None = None) -> Self:
        """Fit `median_weight` and `max_count` on the rows in `train_mask`, by default all."""
        merged = self._merge(train_mask)
        max_count = merged.repeat_counts.choose_max_count(len(merged.source))
        schema = replace(self.schema, median_weight=merged.median_weight, max_count=max_count)
        edges = replace(self, schema=schema)
        if train_mask is None:  # Fill the cache, to avoid a second merge.
            vars(edges)["_encoded"] = edges._encode(merged)
        return edges

    def to_homogeneous(self, padding: int = 0) -> Self:
        """Return these edges with the node indices of `GraphData.to_homogeneous(padding)`."""
        if not (self.is_bipartite or padding):
            return self
        rows, offset = self.rows, self.shape[0] if self.is_bipartite else 0
        if offset:
            rows = replace(rows, edge_index=rows.edge_index.copy())
            rows.edge_index[1, rows.edge_index[1] >= 0] += offset
        num_nodes = offset + self.shape[1] + padding
        return type(self)(self.schema, rows, (num_nodes, num_nodes))

    @cached_property
    def _encoded(self) -> tuple[Graph, np.ndarray | None]:
        return self._encode(self._merge())

    def _merge(self, mask: np.ndarray | None = None) -> MergedEdges:
        edges = self.to_homogeneous()
        rows = edges.rows if mask is None else edges.rows[mask]
        return merge_edges(rows, edges.shape[0], self.schema.is_directed)

    def _encode(self, merged: MergedEdges) -> tuple[Graph, np.ndarray | None]:
        scaled = replace(merged, weight=self.schema.scale_weights(merged.weight))
        return scaled.encode(self.schema.max_count)


@dataclass(frozen=True)
class GraphData:
    node_types: Mapping[str, NodeData]
    edge_types: Mapping[EdgeType, EdgeData]

    @property
    def nodes(self) -> NodeData:
        """The nodes of a homogeneous graph, or the nodes of all graphs in a collection."""
        return self.node_types[NODE]

    @property
    def edges(self) -> EdgeData:
        (edges,) = self.edge_types.values()
        return edges

    @property
    def is_memory_mapped(self) -> bool:
        return self.edges.is_memory_mapped

    @classmethod
    def from_rows(cls, nodes: NodeData, schema: "EdgeSchema", rows: EdgeRows) -> Self:
        edges = EdgeData(schema, rows, (len(nodes), len(nodes)))
        return cls({NODE: nodes}, {HOMOGENEOUS_EDGE: edges})

    def with_edges(self, edges: EdgeData) -> Self:
        return replace(self, edge_types=dict.fromkeys(self.edge_types, edges))

    def to_homogeneous(self, padding: int = 0) -> Self:
        """Concatenate the node types, with block-diagonal features, like PyG's `to_homogeneous`.

        `nodes.attributes["node_type"]` is each node's index in `node_types`. The last `padding`
        nodes have the id "", zero features, no edge, and the index of the last type.
        """
        by_type = list(self.node_types.values())
        ids = [*(n.ids.to_series() for n in by_type), pl.Series("", [""] * padding, pl.String)]
        masks = [
            np.ones(len(n), bool) if n.is_in_node_table is None else n.is_in_node_table
            for n in by_type
        ]
        node_type = np.arange(len(by_type)).repeat(list(map(len, by_type)))
        nodes = NodeData(
            NodeIds(pl.concat(ids)),
            _stack_block_diagonal([data.features for data in by_type], padding),
            np.concatenate([*masks, np.zeros(padding, bool)]),
            attributes={"node_type": np.append(node_type, np.full(padding, len(by_type) - 1))},
        )
        return type(self)({NODE: nodes}, {HOMOGENEOUS_EDGE: self.edges.to_homogeneous(padding)})


def _stack_block_diagonal(blocks: list[Features], padding: int) -> Features:
    starts = np.cumsum([(0, 0), *(block.dense.shape for block in blocks)], axis=0)
    dense = np.zeros(starts[-1] + (padding, 0), np.float32)
    for block, start, stop in zip(blocks, starts, starts[1:], strict=False):
        dense[start[0] : stop[0], start[1] : stop[1]] = block.dense
    dense_columns = [name for block in blocks for name in block.dense_columns]
    sparse_columns = [name for block in blocks for name in block.sparse_columns]
    csr = sparse.csr_array((padding if sparse_columns else len(dense), 0), dtype=np.float32)
    if sparse_columns:
        csr = sparse.block_diag([*(block.sparse for block in blocks), csr], "csr", np.float32)
    return Features(dense, csr, dense_columns, sparse_columns)
