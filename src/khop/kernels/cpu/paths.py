"""Compute rows and entries of a product of two or three sparse matrices.

The running time is linear in the number of paths that start at the requested rows, where each
matrix is the adjacency matrix of one hop.
"""

from typing import Any, NamedTuple, Self

import numpy as np

from khop.kernels.cpu.allocator import empty
from khop.kernels.cpu.compiler.launch import count_chunks, get_chunk_range, inline_function, kernel
from khop.kernels.cpu.compiler.memory_access import load_scalar


class CanonicalCSR(NamedTuple):
    """A CSR matrix in SciPy's canonical format: sorted indices and no duplicates."""

    indptr: np.ndarray  # int64
    indices: np.ndarray  # int32
    data: np.ndarray  # float32

    @classmethod
    def from_scipy(cls, matrix: Any) -> Self:
        if not matrix.has_canonical_format:
            (matrix := matrix.copy()).sum_duplicates()
        arrays = (matrix.indptr, np.int64), (matrix.indices, np.int32), (matrix.data, np.float32)
        return cls(*(np.ascontiguousarray(*array) for array in arrays))


# This empty matrix represents an identity matrix as the middle factor.
IDENTITY_FACTOR = CanonicalCSR(
    np.zeros(0, np.int64), np.zeros(0, np.int32), np.zeros(0, np.float32)
)


class SparseAccumulator(NamedTuple):
    """A sparse accumulator for one matrix row per chunk.

    `sums` and `is_visited` are reset to zero after each row. `visited` lists the row's columns.
    """

    sums: np.ndarray
    is_visited: np.ndarray
    visited: np.ndarray

    @classmethod
    def allocate(cls, num_chunks: int, width: int) -> Self:
        dtypes = np.float32, np.uint8, np.uint32
        return cls(*(np.zeros((num_chunks, width + 1), dtype) for dtype in dtypes))


@inline_function
def get_entry(matrix: CanonicalCSR, row: int, column: int) -> float:
    low, high = matrix.indptr[row], matrix.indptr[row + 1]
    while low < high:
        middle = (low + high) // 2
        if matrix.indices[middle] == column:
            return matrix.data[middle]
        if matrix.indices[middle] < column:
            low = middle + 1
        else:
            high = middle
    return np.float32(0)  # type: ignore[return-value]


@inline_function
def _compute_intermediate_row(
    first: CanonicalCSR, middle: CanonicalCSR, source: int, workspace: SparseAccumulator, chunk: int
) -> int:
    """Write row `source` of `first @ middle` to `workspace`, and return its number of entries."""
    sums = workspace.sums[chunk]
    is_visited = workspace.is_visited[chunk]
    visited = workspace.visited[chunk]
    num_visited = 0
    for entry in range(first.indptr[source], first.indptr[source + 1]):
        neighbor, weight = np.uint32(first.indices[entry]), first.data[entry]
        if not middle.indptr.size:
            sums[neighbor], visited[num_visited] = weight, neighbor
            num_visited += 1
            continue
        for next_entry in range(middle.indptr[neighbor], middle.indptr[neighbor + 1]):
            node = np.uint32(load_scalar(middle.indices, next_entry))
            sums[node] += weight * load_scalar(middle.data, next_entry)
            visited[np.uint64(num_visited)] = node
            num_visited += 1 - is_visited[node]
            is_visited[node] = 1
    return num_visited


@inline_function
def _clear_workspace(workspace: SparseAccumulator, chunk: int, num_visited: int) -> None:
    for node in workspace.visited[chunk, :num_visited]:
        workspace.sums[chunk, node] = workspace.is_visited[chunk, node] = 0


@kernel
def _compute_rows(
    chunk: int,
    first: CanonicalCSR,
    middle: CanonicalCSR,
    last: CanonicalCSR,
    sources: np.ndarray,
    workspace: SparseAccumulator,
    out: np.ndarray,
) -> None:
    for index in range(chunk, len(sources), len(workspace.sums)):
        row, num_visited = (
            out[index],
            _compute_intermediate_row(first, middle, sources[index], workspace, chunk),
        )
        row[:] = 0
        for node in workspace.visited[chunk, :num_visited]:
            weight = workspace.sums[chunk, node]
            for entry in range(last.indptr[node], last.indptr[node + 1]):
                row[np.uint32(load_scalar(last.indices, entry))] += weight * load_scalar(
                    last.data, entry
                )
        _clear_workspace(workspace, chunk, num_visited)


def compute_product_rows(
    factors: tuple[CanonicalCSR, ...], sources: np.ndarray, width: int, workspace: SparseAccumulator
) -> np.ndarray:
    """Return rows `sources` of the product of the three `factors`, as [len(sources), width]."""
    out = empty((len(sources), width), np.float32)
    _compute_rows(
        len(workspace.sums), *factors, np.ascontiguousarray(sources, np.int64), workspace, out
    )
    return out


@kernel
def _add_dense_rows(
    chunk: int,
    num_chunks: int,
    weights: CanonicalCSR,
    rows: np.ndarray,
    sources: np.ndarray,
    out: np.ndarray,
) -> None:
    for index in range(chunk, len(sources), num_chunks):
        total, source = out[index], sources[index]
        for entry in range(weights.indptr[source], weights.indptr[source + 1]):
            weight, row = weights.data[entry], rows[weights.indices[entry]]
            for column in range(len(total)):
                total[column] += weight * row[column]


def add_dense_rows(
    weights: CanonicalCSR, rows: np.ndarray, sources: np.ndarray, out: np.ndarray
) -> None:
    """Add `weights[sources] @ rows` to `out`.

    Identical columns of `rows` give bitwise identical sums, so tied scores remain tied.
    """
    num_chunks = count_chunks(out.size // 16)
    _add_dense_rows(
        num_chunks, num_chunks, weights, rows, np.ascontiguousarray(sources, np.int64), out
    )


@kernel
def _compute_entries(
    chunk: int,
    first: CanonicalCSR,
    middle: CanonicalCSR,
    last_transposed: CanonicalCSR,
    pairs: np.ndarray,
    workspace: SparseAccumulator,
    out: np.ndarray,
) -> None:
    current_source, num_visited = -1, 0
    start, stop = get_chunk_range(chunk, len(workspace.sums), len(out))
    for index in range(start, stop):
        source, target, total = pairs[0, index], pairs[1, index], np.float32(0)
        if source != current_source:
            _clear_workspace(workspace, chunk, num_visited)
            current_source, num_visited = (
                source,
                _compute_intermediate_row(first, middle, source, workspace, chunk),
            )
        sums = workspace.sums[chunk]
        for entry in range(last_transposed.indptr[target], last_transposed.indptr[target + 1]):
            total += load_scalar(sums, load_scalar(last_transposed.indices, entry)) * load_scalar(
                last_transposed.data, entry
            )
        out[index] = total
    _clear_workspace(workspace, chunk, num_visited)


def compute_product_entries(
    factors: tuple[CanonicalCSR, ...], pairs: np.ndarray, workspace: SparseAccumulator
) -> np.ndarray:
    """Return the entries of the product of `factors` at `pairs`.

    `pairs` is [2, num_pairs] and sorted by source. The last factor must be passed transposed.
    """
    out = np.empty(pairs.shape[1], np.float32)
    _compute_entries(
        len(workspace.sums), *factors, np.ascontiguousarray(pairs, np.int64), workspace, out
    )
    return out


@kernel
def _look_up_entries(
    chunk: int,
    num_chunks: int,
    first: CanonicalCSR,
    middle: CanonicalCSR,
    last_transposed: CanonicalCSR,
    pairs: np.ndarray,
    out: np.ndarray,
) -> None:
    for index in range(chunk, len(out), num_chunks):
        source, target, total = pairs[0, index], pairs[1, index], np.float32(0)
        for first_entry in range(first.indptr[source], first.indptr[source + 1]):
            for last_entry in range(
                last_transposed.indptr[target], last_transposed.indptr[target + 1]
            ):
                middle_value = get_entry(
                    middle, first.indices[first_entry], last_transposed.indices[last_entry]
                )
                total += first.data[first_entry] * middle_value * last_transposed.data[last_entry]
        out[index] = total


def look_up_product_entries(factors: tuple[CanonicalCSR, ...], pairs: np.ndarray) -> np.ndarray:
    """Return the same entries as `compute_product_entries`, using binary search.

    The middle factor is searched once for each combination of a source's neighbor and a target's
    neighbor. This is faster when some of those neighbors have a high degree.
    """
    out, num_chunks = np.empty(pairs.shape[1], np.float32), count_chunks(1000 * pairs.shape[1])
    _look_up_entries(num_chunks, num_chunks, *factors, np.ascontiguousarray(pairs, np.int64), out)
    return out
