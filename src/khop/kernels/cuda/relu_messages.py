"""GINE's aggregation: Σ over edges e = u → v of ReLU(h[u] + edge_terms[e])."""

import triton
import triton.language as tl
from torch import Tensor

from khop.kernels.cuda.launch import ceil_divide, get_triton_accumulator, launch
from khop.kernels.cuda.partition import (
    RowPartition,
    load_neighbors,
    load_rows,
    load_segment,
    store_row,
)
from khop.kernels.cuda.spmm import get_tile_shape, merge_partials


@triton.jit
def _sum_rectified(
    segments, indices, edge_ids, h, edge_terms, grad_out, out, partials,
    WIDTH: tl.constexpr, EDGES: tl.constexpr, TILE: tl.constexpr, ACCUMULATOR: tl.constexpr,
):  # fmt: skip
    start, stop, row, partial_index = load_segment(segments)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    is_column, terms = columns < WIDTH, tl.zeros((EDGES, TILE), ACCUMULATOR)
    while start < stop:
        positions = start + tl.arange(0, EDGES)[:, None]
        is_edge, neighbors = load_neighbors(indices, positions, stop)
        edges, mask = tl.load(edge_ids + positions, is_edge, 0), is_edge & is_column
        message = load_rows(edge_terms, edges, WIDTH, columns, mask, ACCUMULATOR)
        if grad_out is None:
            message += load_rows(h, neighbors, WIDTH, columns, mask, ACCUMULATOR)
            terms += tl.where(message < 0, 0, message)
        else:
            message += load_rows(h, row, WIDTH, columns, is_column, ACCUMULATOR)
            gradient = load_rows(grad_out, neighbors, WIDTH, columns, mask, ACCUMULATOR)
            gradient = tl.where(message > 0, gradient, 0)
            tl.store(edge_terms + edges * WIDTH + columns, gradient, mask)
            terms += gradient
        start += EDGES
    result = tl.sum(terms, 0, keep_dims=True)
    store_row(result, out, partials, row, partial_index, WIDTH, columns, is_column)


def sum_rectified(
    partition: RowPartition,
    edge_ids: Tensor,
    h: Tensor,
    edge_terms: Tensor,
    grad_out: Tensor | None = None,
) -> Tensor:
    """Return the sum of each node's incoming messages, given a `partition` by target.

    Given `grad_out` and a `partition` by source, return the gradient of `h` instead, and overwrite
    `edge_terms` with its gradient.
    """
    width = h.shape[1]
    (out, partials), shape = partition.allocate_outputs(width, h), get_tile_shape(width)
    launch(
        _sum_rectified, (len(partition), ceil_divide(width, shape["TILE"])), h,
        partition.segments, partition.indices, edge_ids, h, edge_terms, grad_out, out, partials,
        WIDTH=width, ACCUMULATOR=get_triton_accumulator(h), **shape,
    )  # fmt: skip
    return merge_partials(partition, out, partials)
