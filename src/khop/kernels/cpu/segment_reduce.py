"""Inner loops shared by the sparse kernels: weighted sums and dot products of gathered rows."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from khop.kernels.cpu.allocator import empty
from khop.kernels.cpu.compiler.launch import inline_function
from khop.kernels.cpu.compiler.memory_access import load, load_scalar, prefetch, store
from khop.kernels.cpu.compiler.processor import LANES
from khop.kernels.cpu.compiler.tiles import tiled
from khop.kernels.cpu.compiler.vector import sum_registers

BLOCK_SIZE = 64
_PREFETCH_DISTANCE = 20


class GatheredRows(NamedTuple):
    """A lazy gather whose row j is `matrix[indices[start + j * step]]`. `step` may be 0."""

    matrix: np.ndarray
    indices: np.ndarray
    start: int | np.int64
    step: int | np.int64


@inline_function
def get_row_index(rows: GatheredRows, j: int) -> int:
    return load_scalar(rows.indices, rows.start + j * rows.step)


@inline_function
def get_row_offset(rows: GatheredRows, j: int) -> int:
    return get_row_index(rows, j) * rows.matrix.shape[1]


@inline_function
def load_tile(zero_vector: Any, rows: GatheredRows, j: int, column: int, column_count: int) -> Any:
    """Load a tile of row `j`, and prefetch the same tile `_PREFETCH_DISTANCE` entries ahead."""
    prefetch_index = min(rows.start + j * rows.step + _PREFETCH_DISTANCE, rows.indices.size - 1)
    prefetch_offset = load_scalar(rows.indices, prefetch_index) * rows.matrix.shape[1] + column
    prefetch(zero_vector, rows.matrix, prefetch_offset)
    return load(zero_vector, rows.matrix, get_row_offset(rows, j) + column, column_count)


@inline_function
def accumulate_terms(terms: Any, is_first_tile: bool, partials: np.ndarray, j: int) -> None:
    """Add `terms` to register `j` of `partials`, which `reduce_sum_batch` later sums."""
    register = sum_registers(terms)
    if not is_first_tile:
        register += load(register, partials, j * LANES, LANES)
    store(register, partials, j * LANES, LANES)


@tiled(1, 2, 3, 4)
def _accumulate_products(
    zero_vector: Any,
    column: int,
    column_count: int,
    start: int,
    root: GatheredRows,
    neighbor: GatheredRows,
    num_rows: int,
    partials: np.ndarray,
) -> None:
    root_tile = zero_vector
    for j in range(num_rows):
        if root.step or not j:
            root_tile = load(
                zero_vector, root.matrix, get_row_offset(root, j) + column, column_count
            )
        accumulate_terms(
            root_tile * load_tile(zero_vector, neighbor, j, column, column_count),
            column == start,
            partials,
            j,
        )


@inline_function
def accumulate_dots(
    root: GatheredRows,
    neighbor: GatheredRows,
    num_rows: int,
    start: int,
    stop: int,
    partials: np.ndarray,
) -> None:
    """Compute root[j] · neighbor[j] for j < `num_rows`, over the columns `start` to `stop`.

    `num_rows` is at most BLOCK_SIZE. The results are written to `partials` as partial sums, which
    `reduce_sum_batch` reduces to scalars.
    """
    _accumulate_products(partials, start, stop, (start, root, neighbor, num_rows, partials))


def allocate_partial_sums(num_chunks: int, dtype: DTypeLike) -> np.ndarray:
    partials = empty((num_chunks, BLOCK_SIZE * LANES), dtype)
    partials[:] = 0  # Unused registers are summed too, and denormals in them would be slow.
    return partials


@tiled(1, 2, 3, 4)
def sum_weighted_rows(
    zero_vector: Any,
    column: int,
    column_count: int,
    rows: GatheredRows,
    weights: np.ndarray,
    num_rows: int,
    beta: float,
    out: np.ndarray,
    row: int,
) -> None:
    """Set out[row] = beta × out[row] + Σ weights[j] × rows[j] in the columns of the tile."""
    result, offset = zero_vector, row * out.shape[1] + column
    for j in range(num_rows):
        result += load_scalar(weights, j) * load_tile(zero_vector, rows, j, column, column_count)
    if beta:
        result += load(zero_vector, out, offset, column_count) * beta
    store(result, out, offset, column_count)
