"""SpMM with sum or max reduction, and SDDMM."""

import triton
import triton.language as tl
from torch import Tensor

from khop.kernels.cuda.launch import ceil_divide, get_tile_size, get_triton_accumulator, launch
from khop.kernels.cuda.partition import (
    RowPartition,
    load_neighbors,
    load_rows,
    load_segment,
    store_row,
)

MAX_TILE_WIDTH, TILE_ELEMENTS, MAX_TILE_EDGES = 256, 512, 8  # One warp holds a tile.
SUM_MODE, MAX_MODE, COUNT_TIES, MAX_BACKWARD = (tl.constexpr(mode) for mode in range(4))


def get_tile_shape(head_width: int) -> dict[str, int]:
    size = get_tile_size(head_width, MAX_TILE_WIDTH)
    return {"TILE": size, "EDGES": min(MAX_TILE_EDGES, TILE_ELEMENTS // size), "num_warps": 1}


# Widths are constants, so that the compiler knows the rows' alignment and vectorizes the loads.
@triton.jit(do_not_specialize=["num_entries"])
def _spmm(
    segments, indices, weights, num_entries, h, add, maxima, grad_out, out, partials,
    WIDTH: tl.constexpr, HEAD_WIDTH: tl.constexpr, ADD_STRIDE: tl.constexpr, MODE: tl.constexpr,
    EDGES: tl.constexpr, TILE: tl.constexpr, ACCUMULATOR: tl.constexpr,
):  # fmt: skip
    start, stop, row, partial_index = load_segment(segments)
    TILES_PER_HEAD: tl.constexpr = (HEAD_WIDTH + TILE - 1) // TILE
    head = tl.program_id(1) // TILES_PER_HEAD
    offsets = tl.program_id(1) % TILES_PER_HEAD * TILE + tl.arange(0, TILE)[None, :]
    columns, is_column = head * HEAD_WIDTH + offsets, offsets < HEAD_WIDTH
    if MODE == COUNT_TIES:
        root = load_rows(maxima, row, WIDTH, columns, is_column, ACCUMULATOR)
    elif MODE == MAX_BACKWARD:
        root = load_rows(h, row, WIDTH, columns, is_column, ACCUMULATOR)
    terms = tl.full((EDGES, TILE), float("-inf") if MODE == MAX_MODE else 0.0, ACCUMULATOR)
    is_nonempty = start < stop
    while start < stop:
        positions = start + tl.arange(0, EDGES)[:, None]
        is_edge, neighbors = load_neighbors(indices, positions, stop)
        mask, weight = is_edge & is_column, 1
        if weights is not None:
            weight = load_rows(
                weights, head.to(tl.int64), num_entries, positions, is_edge, ACCUMULATOR
            )
        if MODE == MAX_BACKWARD:
            is_maximum = weight * root == load_rows(
                maxima, neighbors, WIDTH, columns, mask, ACCUMULATOR
            )
            gradient = weight * load_rows(grad_out, neighbors, WIDTH, columns, mask, ACCUMULATOR)
            terms += tl.where(is_maximum, gradient, 0)
        else:
            message = weight * load_rows(h, neighbors, WIDTH, columns, mask, ACCUMULATOR)
            if MODE == SUM_MODE:
                terms += message
            elif MODE == COUNT_TIES:
                terms += ((message == root) & is_edge).to(ACCUMULATOR)
            else:
                is_larger = is_edge & ((message > terms) | (message != message))
                terms = tl.where(is_larger, message, terms)
        start += EDGES
    if MODE == MAX_MODE:
        nans = tl.sum(tl.where(terms != terms, terms, 0), 0, keep_dims=True)
        result = tl.where(is_nonempty, tl.max(terms, 0, keep_dims=True) + nans, 0)
    else:
        result = tl.sum(terms, 0, keep_dims=True)
    if add is not None:
        if partial_index < 0:
            result += load_rows(add, row, ADD_STRIDE, columns, is_column, ACCUMULATOR)
    store_row(result, out, partials, row, partial_index, WIDTH, columns, is_column)


def spmm(
    partition: RowPartition,
    weights: Tensor | None,
    h: Tensor,
    mode: tl.constexpr = SUM_MODE,
    *,
    add: Tensor | None = None,
    maxima: Tensor | None = None,
    grad_out: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Reduce over each row's entries, with `weights` as [heads, entries].

    - SUM_MODE, MAX_MODE: the sum or maximum of weight × h[column], plus the broadcast `add`.
    - COUNT_TIES: the number of those products that equal maxima[row].
    - MAX_BACKWARD: Σ weight × grad_out[column], where weight × h[row] equals maxima[column].
    """
    width, (heads, num_entries) = h.shape[1], (1, 0) if weights is None else weights.shape
    out, partials = partition.allocate_outputs(width, h) if out is None else (out, None)
    shape = get_tile_shape(width // heads)
    launch(
        _spmm, (len(partition), heads * ceil_divide(width // heads, shape["TILE"])), h,
        partition.segments, partition.indices, weights, num_entries, h, add, maxima, grad_out,
        out, partials, WIDTH=width, HEAD_WIDTH=width // heads,
        ADD_STRIDE=0 if add is None or add.shape[0] == 1 else width, MODE=mode.value,
        ACCUMULATOR=get_triton_accumulator(h), **shape,
    )  # fmt: skip
    return merge_partials(partition, out, partials, mode, add)


def merge_partials(
    partition: RowPartition,
    out: Tensor,
    partials: Tensor | None,
    mode: tl.constexpr = SUM_MODE,
    add: Tensor | None = None,
) -> Tensor:
    """Reduce the partial results of the split rows into `out`, and return it."""
    if partition.merge is not None and partials is not None:
        mode = MAX_MODE if mode is MAX_MODE else SUM_MODE
        spmm(partition.merge, None, partials, mode, add=add, out=out)
    return out


@triton.jit(do_not_specialize=["num_entries"])
def _sddmm(
    segments, indices, row_features, column_features, out, num_entries,
    WIDTH: tl.constexpr, HEAD_WIDTH: tl.constexpr,
    EDGES: tl.constexpr, TILE: tl.constexpr, ACCUMULATOR: tl.constexpr,
):  # fmt: skip
    start, stop, row, _ = load_segment(segments)
    head = tl.program_id(1)
    while start < stop:
        positions = start + tl.arange(0, EDGES)[:, None]
        is_edge, neighbors = load_neighbors(indices, positions, stop)
        products, tile_start = tl.zeros((EDGES, TILE), ACCUMULATOR), head * 0
        while tile_start < HEAD_WIDTH:
            offsets = tl.multiple_of(tile_start, TILE) + tl.arange(0, TILE)[None, :]
            columns, is_column = head * HEAD_WIDTH + offsets, offsets < HEAD_WIDTH
            root = load_rows(row_features, row, WIDTH, columns, is_column, ACCUMULATOR)
            mask = is_edge & is_column
            products += root * load_rows(
                column_features, neighbors, WIDTH, columns, mask, ACCUMULATOR
            )
            tile_start += TILE
        total = tl.sum(products, 1, keep_dims=True).to(out.dtype.element_ty)
        tl.store(out + head.to(tl.int64) * num_entries + positions, total, is_edge)
        start += EDGES


def sddmm(
    partition: RowPartition, row_features: Tensor, column_features: Tensor, heads: int
) -> Tensor:
    """Return row_features[row] · column_features[column] as [heads, entries]."""
    width, out = row_features.shape[1], row_features.new_empty(heads, len(partition.indices))
    launch(
        _sddmm, (len(partition), heads), row_features,
        partition.segments, partition.indices, row_features, column_features, out, out.shape[1],
        WIDTH=width, HEAD_WIDTH=width // heads, ACCUMULATOR=get_triton_accumulator(row_features),
        **get_tile_shape(width // heads),
    )  # fmt: skip
    return out
