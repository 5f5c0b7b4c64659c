"""A collection of small graphs, from which mini-batches are selected by index arithmetic."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from khop.errors import DataError
from khop.graph import checks
from khop.graph.builders import complete
from khop.graph.checks import ArrayLike
from khop.graph.graph import Graph


class PackedBatch(NamedTuple):
    """A batch of graphs, and the indices of its nodes and edges in the collection."""

    graph: Graph
    nodes: Tensor
    edges: Tensor


class Packed:
    """`Packed(graph)[rows]` is a batch of the graphs at those indices of `graph.sizes`.

    Complete graphs stay complete, with no edge list. Edge weights are treated as constants.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph, self._sizes = graph, graph._sizes.numpy()
        self._node_starts = self._sizes.cumsum() - self._sizes
        if graph.is_complete:
            return
        coo, self._weight = graph._adjacency, graph._get_weight_array()
        node_graph = np.arange(len(self), dtype=np.int32).repeat(self._sizes)
        edge_graph = node_graph[coo.target]
        for edge in np.flatnonzero(node_graph[coo.source] != edge_graph)[:1]:
            raise DataError(
                f"Edge {edge}, counting from 0, connects graph {node_graph[coo.source[edge]]} to "
                f"graph {edge_graph[edge]}. Each graph's nodes must be consecutive, as in sizes."
            )
        self._edge_ids = np.argsort(edge_graph, kind="stable")
        self._edge_counts = np.bincount(edge_graph, minlength=len(self))
        self._edge_starts = self._edge_counts.cumsum() - self._edge_counts

    def __len__(self) -> int:
        return len(self._sizes)

    def __getitem__(self, rows: ArrayLike) -> PackedBatch:
        rows = checks.check_indices("rows", rows, size=len(self))
        sizes = self._sizes[rows]
        nodes, shifts = concatenate_ranges(self._node_starts[rows], sizes)
        if self._graph.is_complete:
            return PackedBatch(complete(sizes), torch.from_numpy(nodes), torch.arange(0))
        coo, counts = self._graph._adjacency, self._edge_counts[rows]
        edges = self._edge_ids[concatenate_ranges(self._edge_starts[rows], counts)[0]]
        shift = shifts.repeat(counts)
        weight, relation = (None if x is None else x[edges] for x in (self._weight, coo.relation))
        source, target = coo.source[edges] - shift, coo.target[edges] - shift
        graph = Graph(source, target, weight, relation=relation, sizes=sizes)
        return PackedBatch(graph, torch.from_numpy(nodes), torch.from_numpy(edges))


def concatenate_ranges(starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the concatenated ranges, and each range's start minus its offset in them."""
    shifts = starts - (lengths.cumsum() - lengths)
    return np.arange(lengths.sum()) + shifts.repeat(lengths), shifts
