"""Helpers for the Triton kernels: launching, accumulator dtypes and dropout masks."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor


def get_accumulator_dtype(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def get_triton_accumulator(x: Tensor) -> Any:
    return tl.float64 if x.element_size() == 8 else tl.float32


def launch(
    kernel: Any, grid: tuple[int, ...], like: Tensor, *arguments: Any, **constants: Any
) -> None:
    """Run `kernel` on the device of `like`."""
    if not all(grid):
        return
    if like.is_cuda and like.get_device() != torch.cuda.current_device():
        with torch.cuda.device(like.device):
            run_kernel(kernel, grid, *arguments, **constants)
    else:
        run_kernel(kernel, grid, *arguments, **constants)


def run_kernel(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    kernel.run(*arguments, grid=grid, warmup=False, enable_fp_fusion=True, **constants)


def get_tile_size(size: int, maximum: int = 2**20) -> int:
    """Return the smallest power of two that is at least `size`, capped at `maximum`."""
    return min(1 << max(size - 1, 0).bit_length(), maximum)


def ceil_divide(size: int, divisor: int) -> int:
    """Return `size / divisor`, rounded up. This avoids the call overhead of `triton.cdiv`."""
    return -(-size // divisor)


@triton.jit
def _mix_bits(x):
    """Apply the finalizer of MurmurHash3 to `x`."""
    x = (x ^ (x >> 16)) * tl.full((), 0x85EBCA6B, tl.uint32)
    x = (x ^ (x >> 13)) * tl.full((), 0xC2B2AE35, tl.uint32)
    return x ^ (x >> 16)


@triton.jit
def draw_dropout_scale(seed, row, column, head, RATE: tl.constexpr, ACCUMULATOR: tl.constexpr):
    """Return 0 with probability RATE, and otherwise 1 / (1 - RATE).

    The result is a hash of `seed`, `row`, `column` and `head`. `seed` is read from device memory,
    so that each replay of a CUDA graph uses new masks.
    """
    key = tl.load(seed)
    row_bits = _mix_bits(key.to(tl.uint32) + row.to(tl.uint32))
    column_bits = _mix_bits(_mix_bits((key >> 32).to(tl.uint32) + column.to(tl.uint32)) + head)
    is_kept = _mix_bits(row_bits ^ column_bits) >> 8 >= int(RATE * 16777216)
    return is_kept.to(ACCUMULATOR) * (1 / (1 - RATE) if RATE < 1 else 0.0)
