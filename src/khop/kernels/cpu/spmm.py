"""Sparse-dense matrix multiplication (SpMM), with each row's accumulator in registers."""

from itertools import pairwise
from typing import Any

import numpy as np
import torch

from khop.kernels.cpu.allocator import empty
from khop.kernels.cpu.compiler.launch import kernel
from khop.kernels.cpu.compiler.memory_access import load, load_scalar, store
from khop.kernels.cpu.compiler.processor import NUM_REGISTERS
from khop.kernels.cpu.compiler.tiles import tiled
from khop.kernels.cpu.csr import CSRArrays, build_selection_csr, count_csr_chunks, get_row_range
from khop.kernels.cpu.segment_reduce import GatheredRows, load_tile

_PANEL_WIDTH, _MIN_READS_PER_ROW, _CACHE_BYTES = 64, 40, 4 << 20
_HUB_DEGREE, _HUB_SEGMENT_LENGTH = 1 << 15, 256


@tiled(1, 2, 3, 4, 8, *([16] if NUM_REGISTERS > 16 else []))
def _spmm_tile(
    zero_vector: Any,
    column: int,
    column_count: int,
    csr: CSRArrays,
    chunk_start: int,
    chunk_stop: int,
    weights: np.ndarray,
    h: np.ndarray,
    add: np.ndarray,
    out: np.ndarray,
    first_column: int,
) -> None:
    width = out.shape[1]
    add_stride = width if add.shape[0] > 1 else 0
    weight_stride = 1 if weights.size > 1 else 0
    neighbors = GatheredRows(h, csr.indices, 0, 1)
    for position in range(chunk_start, chunk_stop):
        row = load_scalar(csr.row_order, position)
        result = zero_vector
        for entry in range(
            load_scalar(csr.indptr, position), load_scalar(csr.indptr, position + 1)
        ):
            message = load_tile(zero_vector, neighbors, entry, column, column_count)
            result += load_scalar(weights, entry * weight_stride) * message
        if add.size:
            result += load(zero_vector, add, row * add_stride + first_column + column, column_count)
        store(result, out, row * width + first_column + column, column_count)


@kernel
def _spmm(
    chunk: int,
    num_chunks: int,
    csr: CSRArrays,
    weights: np.ndarray,
    h: np.ndarray,
    add: np.ndarray,
    out: np.ndarray,
    first_column: int,
) -> None:
    """Compute the output columns starting at `first_column`. `h` holds only those columns."""
    chunk_start, chunk_stop = get_row_range(csr, chunk, num_chunks)
    width = h.shape[1] // weights.shape[0]
    for head in range(weights.shape[0]):
        arguments = (csr, chunk_start, chunk_stop, weights[head], h, add, out, first_column)
        _spmm_tile(h, head * width, (head + 1) * width, arguments)


def spmm_csr(
    csr: CSRArrays,
    weights: np.ndarray | None,
    h: np.ndarray,
    add: np.ndarray | None = None,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """Compute out[r] = add[r] + Σ weight × h[column], summed over the entries of row r.

    `weights` is [heads, entries], in CSR order, and the heads split the columns equally. `add` is
    one broadcast row or a full matrix, and may be `out` itself.
    """
    width = h.shape[1]
    weights = np.ones((1, 1), h.dtype) if weights is None else weights
    add = np.empty((0, 0), h.dtype) if add is None else add
    out = empty((csr.row_order.size, width), h.dtype) if out is None else out
    num_chunks = count_csr_chunks(csr, width)
    if len(weights) > 1 or not _should_use_panels(csr, h):
        _spmm(num_chunks, num_chunks, csr, weights, h, add, out, 0)
    else:
        for first_column in range(0, width, _PANEL_WIDTH):
            panel = empty((len(h), min(_PANEL_WIDTH, width - first_column)), h.dtype)
            torch.from_numpy(panel).copy_(
                torch.from_numpy(h)[:, first_column : first_column + _PANEL_WIDTH]
            )
            _spmm(num_chunks, num_chunks, csr, weights, panel, add, out, first_column)
    if csr.indices.size > _HUB_DEGREE and add is not out:
        _recompute_hub_rows(csr, weights, h, add, out)
    return out


def _recompute_hub_rows(
    csr: CSRArrays, weights: np.ndarray, h: np.ndarray, add: np.ndarray, out: np.ndarray
) -> None:
    """Recompute the high-degree rows of `out` in segments, to reduce the rounding error.

    A sequential float32 sum of 10⁶ terms can have a relative error of 1%. Splitting rows inside the
    kernel would slow down the low-degree rows.
    """
    positions = (
        csr.indptr.searchsorted(np.arange(0, csr.indices.size, _HUB_DEGREE), "right") - 1
    ).tolist()
    for position in {current for current, following in pairwise(positions) if current == following}:
        row, (start, stop) = csr.row_order[position], csr.indptr[position : position + 2]
        # The search above finds every row with at least 2 * _HUB_DEGREE entries. It finds shorter
        # rows only for some values of `row_order`, so they are skipped to keep the results
        # independent of `row_order`.
        if stop - start < 2 * _HUB_DEGREE:
            continue
        indptr = np.append(np.arange(0, stop - start, _HUB_SEGMENT_LENGTH), stop - start)
        segments = CSRArrays(
            np.arange(len(indptr) - 1, dtype=np.int32), indptr, csr.indices[start:stop]
        )
        row_weights = weights[:, start:stop].copy() if weights.size > 1 else weights
        total = spmm_csr(segments, row_weights, h).sum(0, np.float64)
        out[row] = total + add[row % len(add)] if add.size else total


def _should_use_panels(csr: CSRArrays, h: np.ndarray) -> bool:
    """Return whether to copy `h` into panels of `_PANEL_WIDTH` columns before multiplying.

    More rows of a panel fit in the CPU cache, which outweighs the cost of the copy if each row is
    read many times.
    """
    is_large = h.shape[1] >= 2 * _PANEL_WIDTH and h.nbytes > _CACHE_BYTES
    return is_large and csr.indptr[-1] >= _MIN_READS_PER_ROW * len(h)


def gather_rows(h: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return h[rows]."""
    return spmm_csr(build_selection_csr(np.arange(len(rows), dtype=np.int32), rows), None, h)


def index_add_rows(out: np.ndarray, rows: np.ndarray, h: np.ndarray) -> None:
    """Add `h` to `out[rows]`. `rows` must not contain duplicates."""
    spmm_csr(build_selection_csr(rows, np.arange(len(rows), dtype=np.int32)), None, h, out, out)
