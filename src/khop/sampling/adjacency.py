"""The CSR of incoming edges that samplers read, in memory or memory-mapped."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Self

import numpy as np
import torch

from khop.errors import DataError
from khop.graph import Graph
from khop.graph.lazy import cached_property
from khop.graph.matrix import CSR
from khop.kernels.cpu import neighbor_sampling as kernels
from khop.kernels.cpu.csr import coo_to_csr
from khop.kernels.cpu.locality import compute_cluster_order

MIN_NODES_FOR_REORDERING = 100_000  # Fewer nodes fit in the CPU cache in any order.
NO_EXCLUDED_EDGES = np.empty(0, np.int64)
Times = np.ndarray | None
_CORRUPT_STORE = "The store's edges are corrupt. Run `khop prepare` again."


def clamp_fanout(fanout: int) -> int:
    """Map -1, which takes every edge, to a fanout above any degree."""
    return fanout if 0 <= fanout < 2**62 else 2**62


@dataclass(frozen=True)
class Adjacency:
    """Node v's edges have the positions `indptr[v] : indptr[v + 1]`, sorted by `time` if set."""

    indptr: np.ndarray  # int64
    indices: np.ndarray  # int32
    has_self_loop: np.ndarray  # bool, one for each node.
    weight: np.ndarray | None = None  # float32
    relation: np.ndarray | None = None
    num_relations: int = 1
    time: Times = None
    compute_edge_ids: Callable[[], np.ndarray] | None = None
    """Returns each position's row in the edge features. By default, that is the position."""
    get_node_order: Callable[[], np.ndarray] | None = None
    """Returns all nodes, ordered so that consecutive nodes share neighbours."""

    relabel_nodes = staticmethod(kernels.relabel_keys)
    as_array = staticmethod(np.asarray)

    @classmethod
    def from_graph(cls, graph: Graph, outgoing: bool = False, time: Times = None) -> Self:
        coo, nodes = graph._adjacency, np.arange(graph.num_nodes, dtype=np.int32)
        row, column = (coo.source, coo.target) if outgoing else (coo.target, coo.source)

        @cache
        def compute_edge_ids() -> np.ndarray:
            if time is None:
                return coo_to_csr(row, column, nodes, return_edge_ids=True)[1]
            return np.lexsort([time, row])

        _, indptr, indices = arrays = coo_to_csr(row, column, nodes, return_edge_ids=False)[0]
        has_self_loop, weight = np.zeros(len(nodes), bool), graph._get_weight_array()
        has_self_loop[row[row == column]] = True
        is_large = len(nodes) > MIN_NODES_FOR_REORDERING
        return cls(
            indptr,
            indices if time is None else column[compute_edge_ids()],
            has_self_loop,
            None if weight is None else weight[compute_edge_ids()].astype(np.float32),
            None if coo.relation is None else coo.relation[compute_edge_ids()],
            graph.num_relations,
            None if time is None else time[compute_edge_ids()],
            compute_edge_ids,
            cache(partial(compute_cluster_order, arrays)) if is_large else None,
        )

    @cached_property
    def csr(self) -> CSR:
        """Tensors that share memory with `indptr` and `indices`."""
        indptr, indices = torch.from_numpy(self.indptr), torch.from_numpy(self.indices)
        return CSR(indptr, indices, None, self.compute_edge_ids)

    @property
    def num_nodes(self) -> int:
        return len(self.indptr) - 1

    @property
    def num_edges(self) -> int:
        return int(self.indptr[-1] - self.indptr[0])

    @property
    def nbytes(self) -> int:
        arrays = self.indptr, self.indices, self.weight, self.relation, self.time
        return sum(array.nbytes for array in arrays if array is not None)

    def get_edge_ids(self, positions: np.ndarray) -> np.ndarray:
        return self.compute_edge_ids().take(positions) if self.compute_edge_ids else positions

    def get_edge_ranges(self, nodes: np.ndarray, cutoffs: Times = None) -> kernels.EdgeRanges:
        """Return the position range of each node's edges, up to its time in `cutoffs`.

        Edges without a time are visible at every cutoff.
        """
        nodes = nodes.astype(np.int64, copy=False)
        starts, stops = self.indptr.take(nodes), self.indptr[1:].take(nodes)
        if ((starts < 0) | (starts > stops) | (stops > len(self.indices))).any():
            raise DataError(_CORRUPT_STORE)
        ranges = kernels.EdgeRanges(nodes, starts, stops)
        if cutoffs is not None and self.time is not None:
            kernels.truncate_ranges(1, ranges, self.time, cutoffs)
        return ranges

    def sample_edges(
        self,
        ranges: kernels.EdgeRanges,
        fanout: int = -1,
        seed: int = 0,
        weighted: bool = False,
        excluded: np.ndarray = NO_EXCLUDED_EDGES,
    ) -> tuple[np.ndarray, ...]:
        """Sample `fanout` edges per range as (indptr, positions, 1 / probability, sources)."""
        weight, fanout = self.weight if weighted else None, clamp_fanout(fanout)
        edges = kernels.sample_edges(ranges, fanout, seed, self.indices, weight, excluded)
        if edges[-1].view(np.uint32).max(initial=0) >= max(self.num_nodes, 1):
            raise DataError(_CORRUPT_STORE)
        return edges

    def sample_neighbor(self, nodes: np.ndarray, seed: int) -> np.ndarray:
        """Sample one neighbour of each node by weight, or the node itself if it has none."""
        ranges, neighbors = self.get_edge_ranges(nodes), nodes.copy()
        indptr, _, _, sources = self.sample_edges(ranges, 1, seed, weighted=True)
        neighbors[np.diff(indptr) > 0] = sources
        return neighbors

    def get_all_edges(self, nodes: np.ndarray, cutoffs: Times = None) -> tuple[np.ndarray, ...]:
        """Return (target's index in `nodes`, source, position) of each edge into `nodes`."""
        indptr, positions, _, sources = self.sample_edges(self.get_edge_ranges(nodes, cutoffs))
        return np.arange(len(nodes)).repeat(np.diff(indptr)), sources, positions

    def get_degrees(
        self, nodes: np.ndarray, cutoffs: Times = None, self_loops: bool = False
    ) -> np.ndarray:
        """Return weighted in-degrees. `self_loops` adds 1 for each node without a self-loop."""
        _, starts, stops = self.get_edge_ranges(nodes, cutoffs)
        degrees, has_loop = (stops - starts).astype(float), self.has_self_loop.take(nodes)
        if self.weight is not None and cutoffs is None:
            missing = nodes[self._weight_sums.take(nodes) == 0]
            row, _, positions = self.get_all_edges(missing)
            self._weight_sums[missing] = np.bincount(row, self.weight[positions], len(missing))
            degrees = self._weight_sums.take(nodes)
        elif self.weight is not None or (cutoffs is not None and has_loop.any()):
            row, sources, positions = self.get_all_edges(nodes, cutoffs)
            has_loop = np.bincount(row, sources == nodes[row], len(nodes)) > 0
            if self.weight is not None:
                degrees = np.bincount(row, self.weight[positions], len(nodes)).astype(float)
        return degrees + (self_loops & ~has_loop)

    @cached_property
    def _weight_sums(self) -> np.ndarray:
        """Each node's weighted in-degree, or 0 until `get_degrees` first needs it."""
        return np.zeros(self.num_nodes)
