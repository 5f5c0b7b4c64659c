"""The sparse primitives: SpMM, SpMM with max reduction, and SDDMM. Callers check shapes.

`handle` and `spec` identify the sparse matrix M. A `weight` of [edges, heads], indexed by edge id,
replaces the values of M.
"""

from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from khop.graph.adjacency_cache import Spec, resolve_handle
from khop.graph.matrix import SparsityPattern
from khop.kernels.cpu.sddmm import sddmm_csr
from khop.kernels.cpu.spmm import spmm_csr
from khop.kernels.cpu.spmm_max import spmm_max_csr, spmm_max_csr_backward
from khop.ops.registry import operator, to_numpy

Gradients = tuple[Tensor | None, ...]
Operands = tuple[Any, Any, np.ndarray]


def _get_operands(handle: Tensor, spec: Spec, transposed: bool, h: Tensor, weight: Any) -> Operands:
    """Return the CSR arrays, the [heads, edges] weights in CSR order or None, and `h`."""
    matrix, values = resolve_handle(handle).get_matrix(spec), to_numpy(h)
    if weight is None:
        weights = matrix.get_weights(transposed, values.dtype)
    else:
        weights = to_numpy(weight).T.take(matrix.pattern.get_edge_ids(transposed), axis=1)
    return matrix.pattern.get_csr(transposed).arrays, weights, values


def _to_edge_order(pattern: SparsityPattern, transposed: bool, values: np.ndarray) -> Tensor:
    """Convert [heads, edges] in CSR order to [edges, heads] indexed by edge id."""
    out = np.zeros((pattern.num_edge_ids, len(values)), values.dtype)
    for head, head_values in enumerate(values):
        out[pattern.get_edge_ids(transposed), head] = head_values
    return torch.from_numpy(out)


def _setup_spmm(ctx: Any, inputs: Any, output: Tensor) -> None:
    handle, ctx.spec, ctx.transposed, _, h, weight, add = inputs
    ctx.num_columns, ctx.is_bias = h.shape[0], add is not None and add.shape[0] == 1
    ctx.save_for_backward(handle, weight, h if ctx.needs_input_grad[5] else None)


def _backprop_spmm(ctx: Any, grad: Tensor) -> Gradients:
    handle, weight, h = ctx.saved_tensors
    grad_h = grad_weight = grad_add = None
    if ctx.needs_input_grad[4]:
        grad_h = spmm(handle, ctx.spec, not ctx.transposed, ctx.num_columns, grad, weight, None)
    if ctx.needs_input_grad[5]:
        operands = (h, grad) if ctx.transposed else (grad, h)
        grad_weight = sddmm(handle, ctx.spec, *weight.shape, *operands)
    if ctx.needs_input_grad[6]:
        grad_add = grad.sum(0, keepdim=True) if ctx.is_bias else grad
    return None, None, None, None, grad_h, grad_weight, grad_add


def _allocate_fake_output(*args: Any) -> Tensor:
    num_rows, h = args[3:5]
    return h.new_empty(num_rows, h.shape[1])


@operator(_allocate_fake_output, _setup_spmm, _backprop_spmm)
def spmm(
    handle: Tensor,
    spec: Spec,
    transposed: bool,
    num_rows: int,
    h: Tensor,
    weight: Tensor | None,
    add: Tensor | None,
) -> Tensor:
    """Return M h + add, or Mᵀ h + add if `transposed`. `add` has 1 or `num_rows` rows."""
    operands = _get_operands(handle, spec, transposed, h, weight)
    return torch.from_numpy(spmm_csr(*operands, None if add is None else to_numpy(add)))


def _setup_sddmm(ctx: Any, inputs: Any, output: Tensor) -> None:
    handle, ctx.spec, _, _, left, right = inputs
    ctx.save_for_backward(handle, left, right)


def _backprop_sddmm(ctx: Any, grad: Tensor) -> Gradients:
    handle, left, right = ctx.saved_tensors
    grad_left = grad_right = None
    if ctx.needs_input_grad[4]:
        grad_left = spmm(handle, ctx.spec, False, left.shape[0], right, grad, None)
    if ctx.needs_input_grad[5]:
        grad_right = spmm(handle, ctx.spec, True, right.shape[0], left, grad, None)
    return None, None, None, None, grad_left, grad_right


@operator(lambda *args: args[4].new_empty(args[2:4]), _setup_sddmm, _backprop_sddmm)
def sddmm(
    handle: Tensor, spec: Spec, num_edges: int, heads: int, left: Tensor, right: Tensor
) -> Tensor:
    """Return left[r] · right[c] per nonzero (r, c) of M and head, as [num_edges, heads]."""
    pattern = resolve_handle(handle).get_matrix(spec).pattern
    values = sddmm_csr(pattern.get_csr(False).arrays, to_numpy(left), to_numpy(right), heads)
    return _to_edge_order(pattern, False, values)


def _get_max_operands(*args: Any) -> Operands:
    csr, weights, values = _get_operands(*args)
    return csr, np.empty(0, values.dtype) if weights is None else weights[0], values


def _setup_spmm_max(ctx: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
    handle, ctx.spec, ctx.transposed, _, h, weight = inputs
    ctx.mark_non_differentiable(output[1])  # The tie counts.
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(handle, h, weight, *output)


def _backprop_spmm_max(ctx: Any, grad: Tensor | None, _: Any) -> Gradients:
    handle, h, weight, out, ties = ctx.saved_tensors
    if grad is None:
        return (None,) * 6
    grads = _spmm_max_backward(handle, ctx.spec, ctx.transposed, grad / ties, [h, weight, out])
    return None, None, None, None, grads[0], None if weight is None else grads[1]


def _allocate_fake_max_outputs(*args: Any) -> tuple[Tensor, Tensor]:
    return _allocate_fake_output(*args), _allocate_fake_output(*args)


@operator(_allocate_fake_max_outputs, _setup_spmm_max, _backprop_spmm_max)
def spmm_max(
    handle: Tensor, spec: Spec, transposed: bool, num_rows: int, h: Tensor, weight: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return `spmm` with max reduction, and the tie counts. `weight` has one head."""
    out, tie_counts = spmm_max_csr(*_get_max_operands(handle, spec, transposed, h, weight))
    return torch.from_numpy(out), torch.from_numpy(tie_counts)


def _allocate_fake_gradients(*args: Any) -> tuple[Tensor, Tensor]:
    h, weight, _ = args[-1]
    return h.new_empty(h.shape), h.new_empty(0 if weight is None else weight.shape)


@operator(_allocate_fake_gradients)
def _spmm_max_backward(
    handle: Tensor, spec: Spec, transposed: bool, grad: Tensor, saved: list[Tensor | None]
) -> tuple[Tensor, Tensor]:
    h, weight, out = cast(list[Any], saved)
    operands = _get_max_operands(handle, spec, not transposed, h, weight)
    grad_h, grad_weight = spmm_max_csr_backward(*operands, to_numpy(out), to_numpy(grad))
    if weight is None:
        return torch.from_numpy(grad_h), h.new_empty(0)
    pattern = resolve_handle(handle).get_matrix(spec).pattern
    return torch.from_numpy(grad_h), _to_edge_order(pattern, not transposed, grad_weight[None])


def segment_reduce(
    handle: Tensor, spec: Spec, num_segments: int, h: Tensor, reduce: str, weight: Any = None
) -> Tensor:
    """Reduce the rows of `h` by segment. M is one-hot: it assigns each row to a segment."""
    if reduce == "max":
        return spmm_max(handle, spec, True, num_segments, h, weight)[0]
    if reduce not in ("sum", "mean"):
        raise ValueError(f"reduce must be 'sum', 'mean' or 'max', not {reduce!r}.")
    total = spmm(handle, spec, True, num_segments, h, weight, None)
    if reduce == "sum":
        return total
    counts = spmm(handle, spec, True, num_segments, h.new_ones(h.shape[0], 1), weight, None)
    return total * invert_degrees(counts, 1)


def invert_degrees(degree: Tensor, power: float) -> Tensor:
    """Return `degree ** -power`. Where `degree` is 0, the result and its gradient are 0."""
    base = torch.where(degree > 0, degree, 1) if degree.requires_grad else degree
    return torch.where(degree > 0, base**-power, 0)
