"""Sampled dense-dense matrix multiplication (SDDMM): a dot product for each sparse entry."""

import numpy as np

from khop.kernels.cpu.compiler.launch import count_chunks, get_chunk_range, kernel
from khop.kernels.cpu.compiler.memory_access import load, reduce_sum_batch, store
from khop.kernels.cpu.compiler.processor import LANES
from khop.kernels.cpu.compiler.vector import reduce_sum, zeros
from khop.kernels.cpu.csr import CSRArrays, count_csr_chunks, get_row_range
from khop.kernels.cpu.segment_reduce import (
    BLOCK_SIZE,
    GatheredRows,
    accumulate_dots,
    allocate_partial_sums,
)


@kernel
def _sddmm(
    chunk: int,
    num_chunks: int,
    csr: CSRArrays,
    row_features: np.ndarray,
    column_features: np.ndarray,
    partials: np.ndarray,
    out: np.ndarray,
) -> None:
    chunk_start, chunk_stop = get_row_range(csr, chunk, num_chunks)
    width, chunk_partials = row_features.shape[1] // len(out), partials[chunk]
    for position in range(chunk_start, chunk_stop):
        for start in range(csr.indptr[position], csr.indptr[position + 1], BLOCK_SIZE):
            size = min(BLOCK_SIZE, csr.indptr[position + 1] - start)
            root = GatheredRows(row_features, csr.row_order, position, 0)
            neighbor = GatheredRows(column_features, csr.indices, start, 1)
            for head in range(len(out)):
                accumulate_dots(
                    root, neighbor, size, head * width, (head + 1) * width, chunk_partials
                )
                for j in range(0, size, LANES):
                    store(
                        reduce_sum_batch(chunk_partials, j * LANES),
                        out[head],
                        start + j,
                        min(LANES, size - j),
                    )


@kernel
def _dot_rows(chunk: int, num_chunks: int, a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    chunk_start, chunk_stop = get_chunk_range(chunk, num_chunks, len(a))
    width = a.shape[1]
    zero_vector = zeros(a, 1)
    for row in range(chunk_start, chunk_stop):
        sums = zero_vector
        for offset in range(row * width, (row + 1) * width, LANES):
            column_count = min(LANES, (row + 1) * width - offset)
            sums += load(zero_vector, a, offset, column_count) * load(
                zero_vector, b, offset, column_count
            )
        out[row] = reduce_sum(sums)


def dot_rows(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return a[r] · b[r] for each row r."""
    out, num_chunks = np.empty(len(a), a.dtype), count_chunks(a.size // 8, 2)
    _dot_rows(num_chunks, num_chunks, a, b, out)
    return out


def sddmm_csr(
    csr: CSRArrays, row_features: np.ndarray, column_features: np.ndarray, heads: int
) -> np.ndarray:
    """Return row_features[row] · column_features[column] as [heads, entries], in CSR order."""
    out = np.zeros((heads, csr.indices.size), row_features.dtype)
    num_chunks = count_csr_chunks(csr, row_features.shape[1])
    _sddmm(
        num_chunks,
        num_chunks,
        csr,
        row_features,
        column_features,
        allocate_partial_sums(num_chunks, out.dtype),
        out,
    )
    return out
