"""SpMM with max reduction. Tied messages share the gradient equally."""

from typing import Any

import numpy as np

from khop.kernels.cpu.allocator import empty
from khop.kernels.cpu.compiler.launch import kernel
from khop.kernels.cpu.compiler.memory_access import load, load_scalar, store
from khop.kernels.cpu.compiler.tiles import tiled
from khop.kernels.cpu.compiler.vector import maximum, reduce_sum, where_equal, where_greater
from khop.kernels.cpu.csr import CSRArrays, count_csr_chunks, get_row_range
from khop.kernels.cpu.segment_reduce import GatheredRows, load_tile


@tiled(1, 2, 4)
def _max_tile(
    zero_vector: Any,
    column: int,
    column_count: int,
    csr: CSRArrays,
    position: int,
    weights: np.ndarray,
    h: np.ndarray,
    out: np.ndarray,
    tie_counts: np.ndarray,
) -> None:
    start, stop = load_scalar(csr.indptr, position), load_scalar(csr.indptr, position + 1)
    row_max, tie_count = zero_vector - (np.inf if start < stop else 0), zero_vector
    for entry in range(start, stop):
        message = load_tile(
            zero_vector, GatheredRows(h, csr.indices, 0, 1), entry, column, column_count
        )
        if weights.size:
            message *= load_scalar(weights, entry)
        tie_count = where_greater(
            message, row_max, 1, where_equal(message, row_max, tie_count + 1, tie_count)
        )
        row_max = maximum(row_max, message)
    offset = load_scalar(csr.row_order, position) * h.shape[1] + column
    store(row_max, out, offset, column_count)
    store(tie_count, tie_counts, offset, column_count)


@kernel
def _forward(
    chunk: int,
    num_chunks: int,
    csr: CSRArrays,
    weights: np.ndarray,
    h: np.ndarray,
    out: np.ndarray,
    tie_counts: np.ndarray,
) -> None:
    chunk_start, chunk_stop = get_row_range(csr, chunk, num_chunks)
    for position in range(chunk_start, chunk_stop):
        _max_tile(h, 0, h.shape[1], (csr, position, weights, h, out, tie_counts))


@tiled(1, 2, 4)
def _max_backward_tile(
    zero_vector: Any,
    column: int,
    column_count: int,
    csr: CSRArrays,
    position: int,
    weights: np.ndarray,
    h: np.ndarray,
    maxima: np.ndarray,
    grad_per_tie: np.ndarray,
    grad_h: np.ndarray,
    grad_weights: np.ndarray,
) -> None:
    offset = load_scalar(csr.row_order, position) * h.shape[1] + column
    source, result = load(zero_vector, h, offset, column_count), zero_vector
    for entry in range(load_scalar(csr.indptr, position), load_scalar(csr.indptr, position + 1)):
        target_max = load_tile(
            zero_vector, GatheredRows(maxima, csr.indices, 0, 1), entry, column, column_count
        )
        grad = load_tile(
            zero_vector, GatheredRows(grad_per_tie, csr.indices, 0, 1), entry, column, column_count
        )
        weight = load_scalar(weights, entry) if weights.size else 1
        grad_message = where_equal(source * weight, target_max, grad, 0)
        result += grad_message * weight
        if weights.size:
            grad_weights[entry] += reduce_sum(grad_message * source)
    store(result, grad_h, offset, column_count)


@kernel
def _backward(
    chunk: int, num_chunks: int, csr: CSRArrays, weights: np.ndarray, h: np.ndarray, arguments: Any
) -> None:
    chunk_start, chunk_stop = get_row_range(csr, chunk, num_chunks)
    for position in range(chunk_start, chunk_stop):
        _max_backward_tile(h, 0, h.shape[1], (csr, position, weights, h, *arguments))


def spmm_max_csr(
    csr: CSRArrays, weights: np.ndarray, h: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's maximum (0 for an empty row) and the number of entries that equal it."""
    out, tie_counts = (empty((csr.row_order.size, h.shape[1]), h.dtype) for _ in range(2))
    num_chunks = count_csr_chunks(csr, h.shape[1])
    _forward(num_chunks, num_chunks, csr, weights, h, out, tie_counts)
    return out, tie_counts


def spmm_max_csr_backward(
    transpose: CSRArrays,
    weights: np.ndarray,
    h: np.ndarray,
    maxima: np.ndarray,
    grad_per_tie: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the gradients of `h` and `weights`. `grad_per_tie` is grad_out / tie_counts."""
    grads = empty(h.shape, h.dtype), np.zeros_like(weights)
    num_chunks = count_csr_chunks(transpose, h.shape[1])
    _backward(num_chunks, num_chunks, transpose, weights, h, (maxima, grad_per_tie, *grads))
    return grads
