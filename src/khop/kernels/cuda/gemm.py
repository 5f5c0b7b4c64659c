"""float32 matrix multiplication on tensor cores, as three TF32 products."""

import triton
import triton.language as tl
from torch import Tensor

from khop.kernels.cuda.launch import ceil_divide, get_tile_size, launch

TILE_ROWS, MAX_TILE_COLUMNS, TILE_DEPTH = 128, 128, 32


@triton.jit(do_not_specialize=["num_rows"])
def _gemm(
    x, weight, addend, out, num_rows,
    IN_FEATURES: tl.constexpr, OUT_FEATURES: tl.constexpr, ADDEND_STRIDE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    NUM_COLUMN_TILES: tl.constexpr = (OUT_FEATURES + COLUMNS - 1) // COLUMNS
    rows = (tl.program_id(0) // NUM_COLUMN_TILES).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) % NUM_COLUMN_TILES * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_row, is_column = rows < num_rows, columns < OUT_FEATURES
    accumulator = tl.zeros((ROWS, COLUMNS), tl.float32)
    for depth_start in range(0, IN_FEATURES, DEPTH):
        k = depth_start + tl.arange(0, DEPTH)
        x_tile = tl.load(
            x + rows * IN_FEATURES + k[None, :], is_row & (k[None, :] < IN_FEATURES), 0
        )
        weight_tile = tl.load(
            weight + columns * IN_FEATURES + k[:, None], is_column & (k[:, None] < IN_FEATURES), 0
        )
        accumulator = tl.dot(x_tile, weight_tile, accumulator, input_precision="tf32x3")
    if addend is not None:
        accumulator += tl.load(addend + rows * ADDEND_STRIDE + columns, is_row & is_column, 0)
    tl.store(out + rows * OUT_FEATURES + columns, accumulator, is_row & is_column)


def gemm(x: Tensor, weight: Tensor, addend: Tensor | None) -> Tensor:
    """Return `x @ weight.T + addend`, where `addend` is one broadcast row or a full matrix."""
    (num_rows, in_features), out_features = x.shape, weight.shape[0]
    out, tile_columns = (
        x.new_empty(num_rows, out_features),
        get_tile_size(out_features, MAX_TILE_COLUMNS),
    )
    launch(
        _gemm, (ceil_divide(num_rows, TILE_ROWS) * ceil_divide(out_features, tile_columns),), x,
        x, weight, addend, out, num_rows, IN_FEATURES=in_features, OUT_FEATURES=out_features,
        ADDEND_STRIDE=0 if addend is None or addend.shape[0] == 1 else out_features,
        ROWS=TILE_ROWS, COLUMNS=tile_columns, DEPTH=TILE_DEPTH, num_warps=tile_columns // 16,
    )  # fmt: skip
    return out
