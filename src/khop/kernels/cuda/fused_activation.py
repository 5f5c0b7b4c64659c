"""Bias, norm, activation, dropout and residual in one pass, with no stored mask."""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from khop.kernels.cuda.launch import (
    ceil_divide,
    draw_dropout_scale,
    get_accumulator_dtype,
    get_tile_size,
    get_triton_accumulator,
    launch,
)

# The number of elements per program. With a norm, a tile contains complete rows.
TILE_ELEMENTS = 4096


@dataclass(frozen=True)
class FusedActivation:
    bias: Tensor | None
    scale: Tensor | None
    shift: Tensor | None
    epsilon: float
    activation: str
    dropout: float
    seed: Tensor | None

    def get_tile_shape(self, width: int) -> tuple[int, int]:
        tile_columns = (
            get_tile_size(width, TILE_ELEMENTS) if self.scale is None else get_tile_size(width)
        )
        return max(1, TILE_ELEMENTS // tile_columns), tile_columns

    def launch_kernel(
        self, h: Tensor, residual_or_grad: Tensor | None, norm_sums: Tensor | None, backward: bool
    ) -> Tensor:
        out, (tile_rows, tile_columns) = torch.empty_like(h), self.get_tile_shape(h.shape[1])
        num_programs = ceil_divide(len(h), tile_rows) * ceil_divide(h.shape[1], tile_columns)
        constants: dict[str, Any] = {
            "EPSILON": self.epsilon,
            "ACTIVATION": self.activation,
            "RATE": self.dropout,
            "ACCUMULATOR": get_triton_accumulator(h),
        }
        launch(
            _fused_activation, (num_programs,), h,
            h, self.bias, self.scale, self.shift, self.seed, residual_or_grad, out, norm_sums,
            *h.shape, ROWS=tile_rows, COLUMNS=tile_columns, BACKWARD=backward, num_warps=8,
            **constants,
        )  # fmt: skip
        return out


@triton.jit
def _activate_with_derivative(x, ACTIVATION: tl.constexpr):
    """Return the activation of `x` and its derivative."""
    one = tl.full(x.shape, 1, x.dtype)
    if ACTIVATION == "relu":
        return tl.where(x < 0, 0, x), tl.where(x > 0, one, 0)
    elif ACTIVATION == "elu":
        derivative = tl.exp(tl.where(x > 0, 0, x))
        return tl.where(x > 0, x, derivative - 1), derivative
    elif ACTIVATION == "gelu":
        cdf = (1 + tl.erf(x * 0.7071067811865476)) * 0.5
        return x * cdf, cdf + x * tl.exp(x * x * -0.5) * 0.3989422804014327
    else:
        return x, one


@triton.jit(do_not_specialize=["num_rows"])
def _fused_activation(
    h, bias, scale, shift, seed, residual_or_grad, out, norm_sums, num_rows, width,
    EPSILON: tl.constexpr, ACTIVATION: tl.constexpr, RATE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, BACKWARD: tl.constexpr, ACCUMULATOR: tl.constexpr,
):  # fmt: skip
    """Compute one tile of the output or, if BACKWARD, of the gradient of `h`.

    `residual_or_grad` is the gradient of the output if BACKWARD, and otherwise the residual.
    """
    program, num_column_tiles = tl.program_id(0).to(tl.int64), tl.cdiv(width, COLUMNS)
    rows = (program // num_column_tiles * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (program % num_column_tiles * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    offsets, mask = rows * width + columns, (rows < num_rows) & (columns < width)
    x = tl.load(h + offsets, mask, 0).to(ACCUMULATOR)
    if bias is not None:
        x += tl.load(bias + columns, columns < width, 0)
    if scale is not None:
        centered = tl.where(mask, x - tl.sum(x, 1, keep_dims=True) / width, 0)
        std = tl.sqrt(tl.sum(centered * centered, 1, keep_dims=True) / width + EPSILON)
        normalized, weight = centered / std, tl.load(scale + columns, columns < width, 0)
        x = normalized * weight + tl.load(shift + columns, columns < width, 0)
    value, derivative = _activate_with_derivative(x, ACTIVATION)
    result = (
        derivative * tl.load(residual_or_grad + offsets, mask, 0).to(ACCUMULATOR)
        if BACKWARD
        else value
    )
    if RATE > 0:
        result *= draw_dropout_scale(seed, rows, columns, 0, RATE, ACCUMULATOR)
    if not BACKWARD:
        if residual_or_grad is not None:
            result += tl.load(residual_or_grad + offsets, mask, 0).to(ACCUMULATOR)
    elif scale is not None:
        sum_pointers = norm_sums + 2 * program * width + columns
        tl.store(sum_pointers, tl.sum(result * normalized, 0, keep_dims=True), columns < width)
        tl.store(sum_pointers + width, tl.sum(result, 0, keep_dims=True), columns < width)
        result *= weight
        projection = tl.sum(result * normalized, 1, keep_dims=True)
        result = (
            result - (tl.sum(result, 1, keep_dims=True) + normalized * projection) / width
        ) / std
    tl.store(out + offsets, result.to(out.dtype.element_ty), mask)


def activate(h: Tensor, operation: FusedActivation, residual: Tensor | None) -> Tensor:
    return operation.launch_kernel(h, residual, None, backward=False)


def activate_backward(
    h: Tensor, operation: FusedActivation, grad_out: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of `h`, scale and shift. The last two are empty without a norm."""
    dtype = get_accumulator_dtype(h)
    if operation.scale is None:
        grad_h = operation.launch_kernel(h, grad_out, None, backward=True)
        return grad_h, h.new_empty(0, dtype=dtype), h.new_empty(0, dtype=dtype)
    num_programs = ceil_divide(len(h), operation.get_tile_shape(h.shape[1])[0])
    norm_sums = h.new_empty(num_programs, 2, h.shape[1], dtype=dtype)
    return (
        operation.launch_kernel(h, grad_out, norm_sums, backward=True),
        norm_sums[:, 0].sum(0),
        norm_sums[:, 1].sum(0),
    )
