"""The linear map of a layer, for dense, sparse or lazily gathered features."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from khop.graph import IndexedRows, SparseMatrix
from khop.graph.matrix import ADJACENCY
from khop.kernels.cpu import gemm
from khop.kernels.cpu.compiler.processor import AVX512
from khop.ops.arguments import cast, check_shape, get_compute_dtype
from khop.ops.backends.selection import get_backend
from khop.ops.input_cache import get_or_compute, is_cacheable
from khop.ops.registry import operator, to_numpy
from khop.ops.sparse import Gradients, spmm

Features = Tensor | SparseMatrix | IndexedRows
_MIN_SPARSE_WIDTH, _MAX_SPARSE_DENSITY = 256, 0.03
MIN_TRITON_ROWS, MIN_TRITON_WIDTH = 16_384, 64  # A smaller matmul does not saturate a GPU.
# Up to this many input values, the GEMM kernel does not recover the overhead of its call.
MAX_SMALL_SIZE = 1 << 15 if AVX512 else 1 << 19


def to_dense(h: Features) -> Tensor:
    return h if isinstance(h, Tensor) else h.to_dense()


def sparsify(h: Tensor | SparseMatrix) -> Tensor | SparseMatrix:
    """Convert `h` to a `SparseMatrix` if it is wide, constant and mostly zero."""
    if isinstance(h, SparseMatrix) or h.ndim != 2 or h.shape[1] < _MIN_SPARSE_WIDTH:
        return h
    if not is_cacheable(h):
        return h
    sample = to_numpy(h)[:: 1 + len(h) // 16]
    if np.count_nonzero(sample) >= _MAX_SPARSE_DENSITY * sample.size:
        return h
    return get_or_compute(h, "sparse", lambda: SparseMatrix.from_dense(h))


def linear(h: Features, weight: Tensor, add: Tensor | None = None) -> Tensor:
    """Return `h @ weight.T + add`, where `add` is a bias or has the output's shape."""
    shape, weight_shape = h.shape, weight.shape
    if len(weight_shape) != 2 or not shape or shape[-1] != weight_shape[1]:
        shapes = f"{list(shape)} and {list(weight_shape)}"
        raise ValueError(f"h and weight must have shapes [..., in] and [out, in], not {shapes}.")
    if add is not None and add.shape != (weight_shape[0],):
        check_shape("add", add, (weight_shape[0],), (*shape[:-1], weight_shape[0]))
    dtype = get_compute_dtype(weight)
    h = h.to_dense() if isinstance(h, IndexedRows) else sparsify(h)
    if isinstance(h, SparseMatrix):
        values = cast(h._values, dtype)[:, None] if h._has_new_values else None
        addend = None if add is None else cast(torch.atleast_2d(add), dtype)
        out = spmm(h._handle, ADJACENCY, False, shape[0], cast(weight, dtype).T, values, addend)
        return cast(out, weight.dtype)
    if len(shape) == 2 and h.dtype == weight.dtype == dtype and _has_gemm_kernel(h, weight):
        return _matmul(h, weight.T, cast(add, dtype))
    if add is not None and add.ndim == 1:
        return torch.nn.functional.linear(h, weight, cast(add, weight.dtype))
    out = torch.nn.functional.linear(h, weight)
    return out if add is None else out + cast(add, out.dtype)


def linear_small(h: Any, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `linear`, computed by PyTorch if `h` is small, as one type's rows often are."""
    is_small = isinstance(h, Tensor) and h.numel() <= MAX_SMALL_SIZE
    return (torch.nn.functional.linear if is_small else linear)(h, weight, bias)


def _has_gemm_kernel(h: Tensor, weight: Tensor) -> bool:
    if (backend := get_backend(h)) == "triton":
        is_large = h.shape[0] >= MIN_TRITON_ROWS and min(weight.shape) >= MIN_TRITON_WIDTH
        return is_large and h.dtype == torch.float32 and not torch.is_autocast_enabled("cuda")
    return backend == "numba" and not torch.is_autocast_enabled("cpu")


def _setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
    a, b, *add = inputs
    ctx.is_bias = bool(add) and add[0] is not None and add[0].ndim == 1
    ctx.save_for_backward(*(x if ctx.needs_input_grad[i] else None for i, x in ((1, a), (0, b))))


def _backprop_matmul(ctx: Any, grad: Tensor) -> Gradients:
    (a, b), grad_add = ctx.saved_tensors, None
    if ctx.needs_input_grad[2]:
        grad_add = grad.sum(0) if ctx.is_bias else grad
    grad_a = None if b is None else _matmul(grad, b.T, None)
    return grad_a, None if a is None else _matmul_transposed(grad, a).T, grad_add


@operator(lambda a, b, add: a.new_empty(a.shape[0], b.shape[1]), _setup_context, _backprop_matmul)
def _matmul(a: Tensor, b: Tensor, add: Tensor | None) -> Tensor:
    """Return `a @ b + add`, where `add` is a bias vector or has the output's shape."""
    addend = None if add is None else to_numpy(add)[None] if add.ndim == 1 else to_numpy(add)
    return torch.from_numpy(gemm.gemm(to_numpy(a), b.numpy(force=True), addend))


def _backprop_transposed(ctx: Any, grad: Tensor) -> Gradients:
    a, b = ctx.saved_tensors
    grad_a = None if b is None else _matmul(b, grad.T, None)
    return grad_a, None if a is None else _matmul(a, grad, None)


@operator(lambda a, b: a.new_empty(a.shape[1], b.shape[1]), _setup_context, _backprop_transposed)
def _matmul_transposed(a: Tensor, b: Tensor) -> Tensor:
    """Return `a.T @ b`."""
    return torch.from_numpy(gemm.gemm_transposed(to_numpy(a), to_numpy(b)))
