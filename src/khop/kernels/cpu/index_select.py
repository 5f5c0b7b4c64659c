"""Row gather with optional L2 normalization, and its gradient."""

import numpy as np

from khop.kernels.cpu.allocator import empty
from khop.kernels.cpu.compiler.launch import count_chunks, get_chunk_range, inline_function, kernel
from khop.kernels.cpu.compiler.memory_access import load, load_scalar, prefetch, store
from khop.kernels.cpu.compiler.processor import LANES
from khop.kernels.cpu.compiler.vector import reduce_sum, zeros

MIN_NORM = 1e-12  # The lower bound on the norm that a row is divided by.
_PREFETCH_DISTANCE = 8


@inline_function
def _dot_row(a: np.ndarray, b: np.ndarray, start: int) -> float:
    zero_vector = products = zeros(a, 1)
    for column in range(0, a.shape[1], LANES):
        offset, column_count = start + column, min(LANES, a.shape[1] - column)
        products += load(zero_vector, a, offset, column_count) * load(
            zero_vector, b, offset, column_count
        )
    return reduce_sum(products)


@inline_function
def _prefetch_row(h: np.ndarray, index: np.ndarray, i: int) -> None:
    start = load_scalar(index, min(i + _PREFETCH_DISTANCE, len(index) - 1)) * h.shape[1]
    for column in range(0, h.shape[1], LANES):
        prefetch(zeros(h, 1), h, start + column)


@kernel
def _index_select(
    chunk: int, num_chunks: int, h: np.ndarray, index: np.ndarray, normalize: bool, out: np.ndarray
) -> None:
    chunk_start, chunk_stop = get_chunk_range(chunk, num_chunks, len(index))
    width = h.shape[1]
    zero_vector = zeros(h, 1)
    for i in range(chunk_start, chunk_stop):
        _prefetch_row(h, index, i)
        start = load_scalar(index, i) * width
        scale = h.dtype.type(1 / max(np.sqrt(_dot_row(h, h, start)), MIN_NORM) if normalize else 1)
        for column in range(0, width, LANES):
            column_count = min(LANES, width - column)
            store(
                scale * load(zero_vector, h, start + column, column_count),
                out,
                i * width + column,
                column_count,
            )


def index_select(h: np.ndarray, index: np.ndarray, normalize: bool) -> np.ndarray:
    out = empty((len(index), h.shape[1]), h.dtype)
    num_chunks = count_chunks(out.size // 4)
    _index_select(num_chunks, num_chunks, h, index, normalize, out)
    return out


@kernel
def _index_select_backward(
    chunk: int,
    num_chunks: int,
    h: np.ndarray,
    index: np.ndarray,
    normalize: bool,
    grad_out: np.ndarray,
    out: np.ndarray,
) -> None:
    """Scan all of `index`, and accumulate the gradients of the rows of `out` in `chunk`."""
    chunk_start, chunk_stop = get_chunk_range(chunk, num_chunks, len(h))
    width = h.shape[1]
    zero_vector = zeros(h, 1)
    out[chunk_start:chunk_stop] = 0
    for i in range(len(index)):
        if (
            chunk_start
            <= load_scalar(index, min(i + _PREFETCH_DISTANCE, len(index) - 1))
            < chunk_stop
        ):
            _prefetch_row(out, index, i)
        if chunk_start <= load_scalar(index, i) < chunk_stop:
            for column in range(0, width, LANES):
                offset, column_count = (
                    load_scalar(index, i) * width + column,
                    min(LANES, width - column),
                )
                term = load(zero_vector, grad_out, i * width + column, column_count)
                store(
                    load(zero_vector, out, offset, column_count) + term, out, offset, column_count
                )
    for start in range(chunk_start * width, chunk_stop * width if normalize else 0, max(width, 1)):
        norm = np.sqrt(_dot_row(h, h, start))
        scale = h.dtype.type(1 / max(norm, MIN_NORM))
        projection = h.dtype.type(_dot_row(h, out, start) * scale * scale if norm > MIN_NORM else 0)
        for column in range(0, width, LANES):
            offset, column_count = start + column, min(LANES, width - column)
            orthogonal = load(zero_vector, out, offset, column_count) - projection * load(
                zero_vector, h, offset, column_count
            )
            store(scale * orthogonal, out, offset, column_count)


def index_select_backward(
    h: np.ndarray, index: np.ndarray, normalize: bool, grad_out: np.ndarray
) -> np.ndarray:
    out, num_chunks = empty(h.shape, h.dtype), count_chunks((h.size + grad_out.size) // 4, 1)
    _index_select_backward(num_chunks, num_chunks, h, index, normalize, grad_out, out)
    return out
