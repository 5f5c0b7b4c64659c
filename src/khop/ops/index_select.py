"""Row selection from a matrix of embeddings."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from khop.graph.devices import to_device
from khop.kernels.cpu import index_select as kernels
from khop.ops.backends.selection import get_backend
from khop.ops.registry import operator, to_numpy
from khop.ops.sparse import Gradients


def gather_rows(h: Tensor, index: Tensor, normalize: bool = False) -> Tensor:
    """Return `h[index]` for a CPU `index`. `normalize` scales each row to unit L2 norm."""
    if get_backend(h) == "numba" and h.ndim == 2 and h.dtype in (torch.float32, torch.float64):
        return _gather(h, index, normalize)
    rows = select_rows(h, to_device(index, h.device))
    return functional.normalize(rows, eps=kernels.MIN_NORM) if normalize else rows


def select_rows(h: Tensor, index: Tensor) -> Tensor:
    """Return `h[index]` by the operator whose backward is deterministic on the device of `h`."""
    return h[index] if h.is_cuda else h.index_select(0, index)


def _get_operands(h: Tensor, index: Tensor) -> tuple[Any, Any]:
    values, size = to_numpy(index), len(h)
    if index.dtype != torch.int64 or values.ndim != 1 or (values.view("u8") >= size).any():
        raise IndexError(f"index must be a vector of int64 values from 0 to {size - 1:,}.")
    return to_numpy(h), values


def _setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
    *tensors, ctx.normalize = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, grad: Tensor) -> Gradients:
    return _gather_backward(*ctx.saved_tensors, ctx.normalize, grad), None, None


@operator(lambda h, index, _: h.new_empty(index.shape[0], h.shape[1]), _setup_context, _backward)
def _gather(h: Tensor, index: Tensor, normalize: bool) -> Tensor:
    return torch.from_numpy(kernels.index_select(*_get_operands(h, index), normalize))


@operator(lambda h, *_: h.new_empty(h.shape))
def _gather_backward(h: Tensor, index: Tensor, normalize: bool, grad: Tensor) -> Tensor:
    grad_h = kernels.index_select_backward(*_get_operands(h, index), normalize, to_numpy(grad))
    return torch.from_numpy(grad_h)
