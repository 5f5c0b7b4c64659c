"""A scorer that counts weighted paths, as the entries of a product of sparse matrices."""

from functools import cached_property, reduce
from operator import matmul

import numpy as np
import torch
from scipy.sparse import csr_array, hstack
from torch import Tensor

from khop import ops
from khop.graph import SparseMatrix
from khop.kernels.cpu.paths import (
    IDENTITY_FACTOR,
    CanonicalCSR,
    SparseAccumulator,
    add_dense_rows,
    compute_product_entries,
    compute_product_rows,
    look_up_product_entries,
)

BINARY_SEARCH_COST = 8  # The cost of a binary search in a row, in sequential reads.
SPMM_SPEEDUP = 8  # The speedup per query of one batched SpMM over row-wise products.
DENSE_SPEEDUP = 4  # The speedup per entry of adding a dense row over adding a sparse one.
MIN_HUB_SAVINGS = 200_000  # The saved sparse additions that offset the setup cost in SciPy.
MIN_HUBS, MAX_HUBS, MAX_HUB_VALUES = 8, 32, 1 << 23  # Limits on the hubs' dense rows.


class PathScorer:
    """Scores (u, v) by that entry of a product of two or three CSR matrices. Not thread-safe."""

    def __init__(self, *steps: csr_array) -> None:
        self._steps, self._out_degree = steps, np.diff(steps[0].indptr)
        self._first = CanonicalCSR.from_scipy(steps[0])
        self._middle = CanonicalCSR.from_scipy(steps[1]) if len(steps) > 2 else IDENTITY_FACTOR
        self._scratch = SparseAccumulator.allocate(torch.get_num_threads(), steps[-1].shape[0])
        self._rows: dict[range, PathRows] = {}

    def score_candidates(self, queries: np.ndarray, candidates: range) -> Tensor:
        if candidates not in self._rows:
            last = self._steps[-1][:, candidates.start : candidates.stop]
            self._rows[candidates] = PathRows([*self._steps[:-1], last], self._scratch)
        return torch.from_numpy(self._rows[candidates].compute_rows(queries[0]))

    def score_links(self, links: np.ndarray) -> Tensor:
        # Links share the work at their start node, so each starts at its higher-degree node.
        source, _, target = links
        is_reversed = self._in_degree[target] > self._out_degree[source]
        scores = np.empty(len(source), np.float32)
        scores[~is_reversed] = self._compute_entries(links[::2, ~is_reversed])
        scores[is_reversed] = self._transposed._compute_entries(links[::-2, is_reversed])
        return torch.from_numpy(scores)

    def _compute_entries(self, edge_index: np.ndarray) -> np.ndarray:
        steps = (self._first, self._middle, self._last_transposed)
        scores = np.empty(edge_index.shape[1], "f")
        uses_search = np.zeros(len(scores), bool)
        if self._middle is not IDENTITY_FACTOR:
            (sources, targets), out_degree = edge_index, self._out_degree
            searches = out_degree * np.bincount(sources, self._in_degree[targets], len(out_degree))
            uses_search = (BINARY_SEARCH_COST * searches < _count_paths(*self._steps[:2]))[sources]
            scores[uses_search] = look_up_product_entries(steps, edge_index[:, uses_search])
        remaining = np.flatnonzero(~uses_search)
        remaining = remaining[edge_index[0, remaining].argsort()]
        scores[remaining] = compute_product_entries(steps, edge_index[:, remaining], self._scratch)
        return scores

    @cached_property
    def _in_degree(self) -> np.ndarray:
        return np.diff(self._last_transposed.indptr)

    @cached_property
    def _transposed(self) -> "PathScorer":
        return PathScorer(*(step.T.tocsr() for step in reversed(self._steps)))

    @cached_property
    def _last_transposed(self) -> CanonicalCSR:
        return CanonicalCSR.from_scipy(self._steps[-1].T.tocsr())


class PathRows:
    """Whole rows of a product of sparse matrices.

    Every neighbour of a hub would traverse the hub's paths again, which may cover the whole
    graph. So each hub's row is computed once, and added to its neighbours' rows as a vector.
    """

    def __init__(self, steps: list[csr_array], scratch: SparseAccumulator) -> None:
        steps, weights, rows = list(steps), [], []
        for index in range(len(steps) - 1):
            step, remaining = steps[index], steps[index + 1 :]
            if not len(hubs := _find_hubs(step, remaining)):
                continue
            weights.append(reduce(matmul, [*steps[:index], step[:, hubs]]))
            rows.append(reduce(matmul, [remaining[0][hubs], *remaining[1:]]).toarray())
            steps[index] = _drop_columns(step, hubs)
        self._hubs = None
        if rows:
            self._hubs = CanonicalCSR.from_scipy(hstack(weights, "csr")), np.vstack(rows, dtype="f")
        first, *middle, last = map(CanonicalCSR.from_scipy, steps)
        self._steps = first, middle[0] if middle else IDENTITY_FACTOR, last
        self._last, self._scratch = steps[-1], scratch
        self.path_counts = _count_paths(*steps).clip(max=self._last.nnz)
        """The number of paths from each source that avoid the hubs, which estimates its cost."""

    def compute_rows(self, sources: np.ndarray) -> np.ndarray:
        (first, middle, _), (inner, width) = self._steps, self._last.shape
        if (
            middle is IDENTITY_FACTOR
            or SPMM_SPEEDUP * self.path_counts[sources].mean() < self._last.nnz
        ):
            rows = compute_product_rows(self._steps, sources, width, self._scratch)
        else:
            factors = first, IDENTITY_FACTOR, middle
            prefix = compute_product_rows(factors, sources, inner, self._scratch)
            rows = ops.linear(self._last_matrix, torch.from_numpy(prefix)).T.contiguous().numpy()
        if self._hubs:
            add_dense_rows(*self._hubs, sources, rows)
        return rows

    @cached_property
    def _last_matrix(self) -> SparseMatrix:
        return SparseMatrix.from_scipy(self._last.T)


def _find_hubs(step: csr_array, remaining: list[csr_array]) -> np.ndarray:
    """Return the nodes after `step` whose dense rows save the most work, in ascending order."""
    width, in_degree = remaining[-1].shape[1], np.bincount(step.indices, minlength=step.shape[1])
    savings = (in_degree - 1).clip(0) * (_count_paths(*remaining) - width / DENSE_SPEEDUP)
    max_hubs = min(MAX_HUBS, max(MIN_HUBS, MAX_HUB_VALUES // max(step.shape)))
    best = np.argsort(-savings, kind="stable")[:max_hubs]
    best = np.sort(best[savings[best] > 0])
    return best if savings[best].sum() >= MIN_HUB_SAVINGS else best[:0]


def _drop_columns(matrix: csr_array, columns: np.ndarray) -> csr_array:
    matrix = matrix.copy()
    matrix.data[np.isin(matrix.indices, columns)] = 0
    matrix.eliminate_zeros()
    return matrix


def _count_paths(*steps: csr_array) -> np.ndarray:
    """Return the number of paths that start at each node."""
    paths = np.diff(steps[-1].indptr).astype(float)
    for step in reversed(steps[:-1]):
        paths = np.diff(np.append(0, paths[step.indices].cumsum())[step.indptr])
    return paths
