"""Tall-and-skinny dense matrix multiplication (GEMM): [nodes, features] by a small weight matrix.

PyTorch's BLAS is tuned for nearly square matrices, needs an extra pass to add a bias, and runs at
half speed on AMD processors. NumPy's BLAS starts its own thread pool, whose spin-waits slow down
PyTorch's threads.
"""

from typing import Any

import numpy as np
import torch

from khop.kernels.cpu.allocator import empty
from khop.kernels.cpu.compiler.launch import count_chunks, get_chunk_range, kernel
from khop.kernels.cpu.compiler.memory_access import load, load_scalar, prefetch, store
from khop.kernels.cpu.compiler.processor import AMD, AVX512, LANES, NUM_REGISTERS
from khop.kernels.cpu.compiler.tiles import tiled
from khop.kernels.cpu.compiler.vector import zeros

_TILE_ROWS = 6  # Output rows held in registers, each up to _TILE_REGISTERS wide.
_TILE_REGISTERS = 4 if NUM_REGISTERS > 16 else 2
_PANEL_WIDTH = _TILE_REGISTERS * LANES
_BLOCK_ROWS = 24
_BLOCK_DEPTH = 64
# The maximum number of elements in the weight matrix, which must fit in the CPU cache.
_MAX_WEIGHT_SIZE = 1 << 21 if AMD else 3 << 16 if AVX512 else 0
# A non-contiguous `b` is copied to C order only if its number of elements is at most
# _MAX_TRANSPOSE_SIZE or at most _MAX_TRANSPOSE_SIZE_PER_ROW * len(a).
_MAX_TRANSPOSE_SIZE, _MAX_TRANSPOSE_SIZE_PER_ROW = 1 << 16, 1024


@tiled(*range(1, _TILE_REGISTERS + 1))
def _gemm_tile(
    zero_vector: Any,
    column: int,
    column_count: int,
    a: np.ndarray,
    row_stride: int,
    depth_stride: int,
    b: np.ndarray,
    addend: np.ndarray,
    out: np.ndarray,
    row_range: tuple[int, int],
    depth_range: tuple[int, int],
    prefetch_matrix: np.ndarray,
    current_row_range: tuple[int, int],
) -> None:
    width, last_row, one_register = b.shape[1], row_range[1] - 1, zeros(a, 1)
    # While `current_row_range` is multiplied, prefetch the next rows of `a` and `prefetch_matrix`.
    a_prefetch_offset, prefetch_row = current_row_range[1] * a.shape[1], current_row_range[1]
    rows_per_group = (current_row_range[1] - current_row_range[0]) * _TILE_ROWS // (
        row_range[1] - row_range[0]
    ) + 1
    addend_stride = width if addend.shape[0] > 1 else 0
    for r0 in range(row_range[0], row_range[1], _TILE_ROWS):
        # If fewer than _TILE_ROWS rows remain, the row indices are clamped to `last_row`.
        r1, r2, r3 = min(r0 + 1, last_row), min(r0 + 2, last_row), min(r0 + 3, last_row)
        r4, r5 = min(r0 + 4, last_row), min(r0 + 5, last_row)
        for row in range(
            prefetch_row,
            min(prefetch_row + rows_per_group, 2 * current_row_range[1] - current_row_range[0]),
        ):
            prefetch(zero_vector, prefetch_matrix, row * width + column)
        prefetch_row += rows_per_group
        c0 = c1 = c2 = c3 = c4 = c5 = zero_vector
        if addend.size:
            c0 = load(zero_vector, addend, r0 * addend_stride + column, column_count)
            c1 = load(zero_vector, addend, r1 * addend_stride + column, column_count)
            c2 = load(zero_vector, addend, r2 * addend_stride + column, column_count)
            c3 = load(zero_vector, addend, r3 * addend_stride + column, column_count)
            c4 = load(zero_vector, addend, r4 * addend_stride + column, column_count)
            c5 = load(zero_vector, addend, r5 * addend_stride + column, column_count)
        for k in range(depth_range[0], depth_range[1]):
            prefetch(one_register, a, a_prefetch_offset)
            a_prefetch_offset += _TILE_ROWS
            b_tile, offset = (
                load(zero_vector, b, k * width + column, column_count),
                k * depth_stride,
            )
            c0 += load_scalar(a, r0 * row_stride + offset) * b_tile
            c1 += load_scalar(a, r1 * row_stride + offset) * b_tile
            c2 += load_scalar(a, r2 * row_stride + offset) * b_tile
            c3 += load_scalar(a, r3 * row_stride + offset) * b_tile
            c4 += load_scalar(a, r4 * row_stride + offset) * b_tile
            c5 += load_scalar(a, r5 * row_stride + offset) * b_tile
        store(c0, out, r0 * width + column, column_count)
        store(c1, out, r1 * width + column, column_count)
        store(c2, out, r2 * width + column, column_count)
        store(c3, out, r3 * width + column, column_count)
        store(c4, out, r4 * width + column, column_count)
        store(c5, out, r5 * width + column, column_count)


@kernel
def _gemm(
    chunk: int,
    num_chunks: int,
    transposed: bool,
    a: np.ndarray,
    b: np.ndarray,
    addend: np.ndarray,
    partials: np.ndarray,
) -> None:
    """Multiply the rows of `a` that belong to `chunk`.

    If `transposed`, each chunk writes a partial sum of `a.T @ b` to `partials[chunk]`. Otherwise it
    writes its rows of `a @ b + addend` to `partials[0]`.
    """
    chunk_start, chunk_stop = get_chunk_range(chunk, num_chunks, a.shape[0])
    a_width, unit_stride = a.shape[1], np.int64(1)
    arguments: tuple[Any, ...]
    out = partials[chunk if transposed else 0]
    block_size = _BLOCK_DEPTH if transposed else _BLOCK_ROWS
    for start in range(chunk_start, chunk_stop, block_size):
        row_range, column_range = (
            (start, min(start + block_size, chunk_stop)),
            (np.int64(0), a_width),
        )
        if transposed:
            arguments = (
                a,
                unit_stride,
                a_width,
                b,
                out if start > chunk_start else addend,
                out,
                column_range,
                row_range,
                b,
                row_range,
            )
        else:
            arguments = (
                a,
                a_width,
                unit_stride,
                b,
                addend,
                out,
                row_range,
                column_range,
                out,
                row_range,
            )
        _gemm_tile(a, 0, b.shape[1], arguments)


def _is_faster_than_torch(a: np.ndarray, b: np.ndarray) -> bool:
    """Return whether `_gemm` is expected to be faster than `torch.mm` for `a` and `b`.

    This depends only on the CPU and the shapes. Autotuning could change results between runs.
    """
    return len(a) > 0 and 0 < a.shape[1] * b.shape[1] <= _MAX_WEIGHT_SIZE


def _count_gemm_chunks(a: np.ndarray, b: np.ndarray, chunks_per_thread: int) -> int:
    return min(count_chunks(a.size * (b.shape[1] + LANES) // 64, chunks_per_thread), len(a))


def gemm(a: np.ndarray, b: np.ndarray, addend: np.ndarray | None = None) -> np.ndarray:
    """Return `a @ b + addend`. `b` may have any strides, and `addend` may be one broadcast row."""
    out = empty((len(a), b.shape[1]), a.dtype)
    can_pack = b.flags.c_contiguous or b.size <= max(
        _MAX_TRANSPOSE_SIZE, _MAX_TRANSPOSE_SIZE_PER_ROW * len(a)
    )
    if not (can_pack and _is_faster_than_torch(a, b)):
        left, right, result = map(torch.from_numpy, (a, b, out))
        if addend is None:
            torch.mm(left, right, out=result)
        else:
            torch.addmm(torch.from_numpy(addend), left, right, out=result)
        return out
    aligned_b = empty(b.shape, b.dtype)
    aligned_b[:] = b
    addend = np.empty((0, 0), a.dtype) if addend is None else addend
    num_chunks = _count_gemm_chunks(a, b, 8)
    _gemm(num_chunks, num_chunks, False, a, aligned_b, addend, out[None])
    return out


def gemm_transposed(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return `a.T @ b`, where `a` and `b` have many rows."""
    if not _is_faster_than_torch(a, b):
        out = empty((a.shape[1], b.shape[1]), a.dtype)  # Passing `out` disables autocast.
        torch.mm(torch.from_numpy(a).T, torch.from_numpy(b), out=torch.from_numpy(out))
        return out
    if _get_padding_ratio(a.shape[1]) < _get_padding_ratio(b.shape[1]):
        return np.ascontiguousarray(gemm_transposed(b, a).T)
    num_chunks = _count_gemm_chunks(a, b, 1)
    partials = empty((num_chunks, a.shape[1], b.shape[1]), a.dtype)
    _gemm(num_chunks, num_chunks, True, a, b, np.empty((0, 0), a.dtype), partials)
    return partials.sum(0)


def _get_padding_ratio(width: int) -> float:
    """Return the SIMD lanes used per value when a dimension of size `width` is vectorized."""
    return max(width + -width % LANES, 2 * LANES) / max(width, 1)


def pack_panels(b: np.ndarray) -> np.ndarray:
    """Pack `b.T` into contiguous panels of `_PANEL_WIDTH` columns, for `gemm_packed`."""
    panels = empty((-(-len(b) // _PANEL_WIDTH), b.shape[1], _PANEL_WIDTH), b.dtype)
    num_full_panels, remainder = divmod(len(b), _PANEL_WIDTH)
    transposed, source = torch.from_numpy(panels).mT, torch.from_numpy(b)
    transposed[:num_full_panels] = source[: num_full_panels * _PANEL_WIDTH].unflatten(
        0, (num_full_panels, _PANEL_WIDTH)
    )
    transposed[num_full_panels:] = 0
    transposed[num_full_panels:, :remainder] = source[num_full_panels * _PANEL_WIDTH :]
    return panels


@kernel
def _gemm_packed(
    chunk: int, a: np.ndarray, panels: np.ndarray, workspace: np.ndarray, out: np.ndarray
) -> None:
    chunk_start, chunk_stop = get_chunk_range(chunk, len(workspace), len(panels))
    buffer = workspace[chunk]
    zero_vector, unit_stride, start = zeros(a, _TILE_REGISTERS), np.int64(1), np.int64(0)
    for panel in range(chunk_start, chunk_stop):
        # The panels are contiguous, so the next one is prefetched as rows of `prefetch_matrix`.
        row_range, depth_range, prefetch_row_range = (
            (start, len(a)),
            (start, a.shape[1]),
            (-a.shape[1], start),
        )
        prefetch_matrix = panels[min(panel + 1, len(panels) - 1)]
        _gemm_tile(
            a,
            0,
            _PANEL_WIDTH,
            (
                a,
                a.shape[1],
                unit_stride,
                panels[panel],
                buffer[:0],
                buffer,
                row_range,
                depth_range,
                prefetch_matrix,
                prefetch_row_range,
            ),
        )
        column_count = min(_PANEL_WIDTH, out.shape[1] - panel * _PANEL_WIDTH)
        for row in range(len(a)):
            if column_count == _PANEL_WIDTH:
                store(
                    load(zero_vector, buffer, row * _PANEL_WIDTH, _PANEL_WIDTH),
                    out,
                    row * out.shape[1] + panel * _PANEL_WIDTH,
                    _PANEL_WIDTH,
                )
            else:
                for column in range(column_count):
                    out[row, panel * _PANEL_WIDTH + column] = buffer[row, column]


def gemm_packed(a: np.ndarray, panels: np.ndarray, width: int) -> np.ndarray:
    """Return `a @ b.T` for an `a` with few rows, given `pack_panels(b)` and `width = len(b)`."""
    out, num_chunks = empty((len(a), width), a.dtype), count_chunks(a.size * width // 64, 2)
    _gemm_packed(num_chunks, a, panels, empty((num_chunks, len(a), _PANEL_WIDTH), a.dtype), out)
    return out
