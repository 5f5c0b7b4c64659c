"""Compressed sparse row (CSR) matrices, built from COO entries by counting sort."""

from typing import NamedTuple

import numpy as np

from khop.kernels.cpu.compiler.launch import count_chunks, inline_function, kernel

_ROW_COST = 4  # The overhead of one row, as an equivalent number of entries.
NO_EDGE_IDS = np.empty(0, np.int64)


class CSRArrays(NamedTuple):
    """A CSR sparsity pattern whose rows are stored in the order `row_order`.

    Position i holds row `row_order[i]`, whose columns are `indices[indptr[i] : indptr[i + 1]]`.
    Kernels visit the positions in sequence, so `row_order` determines cache locality. It does not
    affect results, because the entries of each row keep their input order.
    """

    row_order: np.ndarray  # int32
    indptr: np.ndarray  # int64
    indices: np.ndarray  # int32


@kernel
def _count_row_entries(
    _: int, row: np.ndarray, column: np.ndarray, counts: np.ndarray, needs_self_loop: np.ndarray
) -> None:
    for entry in range(row.size):
        counts[row[entry]] += 1
        if needs_self_loop.size and row[entry] == column[entry]:
            needs_self_loop[row[entry]] = False


@kernel
def _scatter_entries(
    _: int,
    row: np.ndarray,
    column: np.ndarray,
    needs_self_loop: np.ndarray,
    cursors: np.ndarray,
    indices: np.ndarray,
    edge_ids: np.ndarray,
) -> None:
    for entry in range(row.size + needs_self_loop.size):
        if entry < row.size:
            row_index, column_index = np.int64(row[entry]), np.int64(column[entry])
        else:
            row_index = column_index = np.int64(entry - row.size)
            if not needs_self_loop[row_index]:
                continue
        indices[cursors[row_index]] = column_index
        if edge_ids.size:
            edge_ids[cursors[row_index]] = entry
        cursors[row_index] += 1


def coo_to_csr(
    row: np.ndarray,
    column: np.ndarray,
    row_order: np.ndarray,
    *,
    num_self_loops: int = 0,
    return_edge_ids: bool,
) -> tuple[CSRArrays, np.ndarray]:
    """Sort COO entries by row, with the rows in `row_order`.

    Returns the matrix and the input index of each entry. The latter is empty if `return_edge_ids`
    is False. For each r < `num_self_loops`, a missing entry (r, r) is added with the edge id
    `len(row) + r`.
    """
    counts = np.zeros(row_order.size, np.int64)
    needs_self_loop = np.ones(num_self_loops, np.bool_)
    _count_row_entries(1, row, column, counts, needs_self_loop)
    counts[: needs_self_loop.size] += needs_self_loop
    indptr = np.zeros(row_order.size + 1, np.int64)
    np.cumsum(counts[row_order], out=indptr[1:])
    cursors = counts
    cursors[row_order] = indptr[:-1]
    indices = np.empty(indptr[-1], np.int32)
    edge_ids = np.empty(indptr[-1], np.int64) if return_edge_ids else NO_EDGE_IDS
    _scatter_entries(1, row, column, needs_self_loop, cursors, indices, edge_ids)
    return CSRArrays(row_order, indptr, indices), edge_ids


def build_selection_csr(rows: np.ndarray, columns: np.ndarray) -> CSRArrays:
    """Return the matrix whose only entries are (rows[i], columns[i])."""
    return CSRArrays(rows, np.arange(len(rows) + 1), columns)


def count_csr_chunks(csr: CSRArrays, width: int, chunks_per_thread: int = 8) -> int:
    return count_chunks(
        (int(csr.indptr[-1]) + _ROW_COST * csr.row_order.size) * (1 + width // 32),
        chunks_per_thread,
    )


@inline_function
def _find_chunk_start(csr: CSRArrays, chunk: int, num_chunks: int) -> int:
    low, high = np.int64(0), np.int64(csr.row_order.size)
    cost = (csr.indptr[high] + _ROW_COST * high) * chunk // num_chunks
    while low < high:
        middle = (low + high) // 2
        if csr.indptr[middle] + _ROW_COST * middle < cost:
            low = middle + 1
        else:
            high = middle
    return int(low)


@inline_function
def get_row_range(csr: CSRArrays, chunk: int, num_chunks: int) -> tuple[int, int]:
    """Return the start and stop positions of `chunk` in `csr.row_order`.

    Chunks are balanced by cost: the number of entries plus `_ROW_COST` per row.
    """
    return _find_chunk_start(csr, chunk, num_chunks), _find_chunk_start(csr, chunk + 1, num_chunks)
