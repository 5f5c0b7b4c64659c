"""The operators on Triton kernels. Each takes the arguments of its Numba counterpart."""

from typing import Any

import torch
from torch import Tensor

from khop.graph.adjacency_cache import Spec, resolve_handle
from khop.graph.matrix import ADJACENCY, CSR, MatrixSpec
from khop.kernels.cuda import attention, fused_activation, relu_messages
from khop.kernels.cuda import spmm as kernels
from khop.kernels.cuda.gemm import gemm
from khop.kernels.cuda.partition import RowPartition
from khop.ops.backends import torch_ops
from khop.ops.backends.torch_ops import get_matrix, to_edge_order
from khop.ops.linear import MIN_TRITON_WIDTH


def _get_partition(csr: CSR) -> RowPartition:
    if csr.partition is None:
        csr.partition = RowPartition.from_csr(csr.row_ids, csr.indptr, csr.indices, csr.to_device)
    return csr.partition


def _to_contiguous(*tensors: Tensor | None) -> list[Any]:
    return [None if x is None else x.contiguous() for x in tensors]


def _multiply(a: Tensor, b: Tensor) -> Tensor:
    """Return `a @ b` in the dtype of `a`, even under autocast."""
    return torch.mm(a, b, out=a.new_empty(a.shape[0], b.shape[1]))


def spmm(
    handle: Tensor, spec: Spec, transposed: bool, num_rows: int, h: Tensor, weight: Any, add: Any
) -> Tensor:
    csr, weights = get_matrix(handle, spec, transposed, h, weight)
    weights, h, add = _to_contiguous(weights, h, add)
    return kernels.spmm(_get_partition(csr), weights, h, add=add)


def sddmm(handle: Tensor, spec: Spec, num_edges: int, heads: int, left: Any, right: Any) -> Tensor:
    csr = resolve_handle(handle).get_device_csr(spec, False, left.device)
    values = kernels.sddmm(_get_partition(csr), left.contiguous(), right.contiguous(), heads)
    return to_edge_order(csr, values.T, num_edges)


def spmm_max(
    handle: Tensor, spec: Spec, transposed: bool, num_rows: int, h: Tensor, weight: Any
) -> tuple[Tensor, Tensor]:
    csr, weights = get_matrix(handle, spec, transposed, h, weight)
    partition, (weights, h) = _get_partition(csr), _to_contiguous(weights, h)
    out = kernels.spmm(partition, weights, h, kernels.MAX_MODE)
    return out, kernels.spmm(partition, weights, h, kernels.COUNT_TIES, maxima=out).clamp_(min=1)


def spmm_max_backward(handle: Tensor, spec: Spec, transposed: bool, grad: Any, saved: Any) -> Any:
    h, weight, out = saved
    if weight is not None:  # Learned weights with max reduction are too rare to justify a kernel.
        return torch_ops.spmm_max_backward(handle, spec, transposed, grad, saved)
    csr, weights = get_matrix(handle, spec, not transposed, h, None)
    partition, (h, out, grad) = _get_partition(csr), _to_contiguous(h, out, grad)
    grad_h = kernels.spmm(partition, weights, h, kernels.MAX_BACKWARD, maxima=out, grad_out=grad)
    return grad_h, h.new_empty(0)


def matmul(a: Tensor, b: Tensor, add: Tensor | None) -> Tensor:
    # On most GPUs other than Hopper, three TF32 matmuls are no faster than one in float32.
    is_faster = a.is_cpu or torch.cuda.get_device_capability(a.device) == (9, 0)
    is_faster &= torch.backends.cuda.matmul.fp32_precision != "tf32"
    if is_faster and min(b.shape) >= MIN_TRITON_WIDTH and b.numel() < 2**31:
        return gemm(*_to_contiguous(a, b.T, None if add is None else torch.atleast_2d(add)))
    return _multiply(a, b) if add is None else _multiply(a, b).add_(add)


def matmul_transposed(a: Tensor, b: Tensor) -> Tensor:
    return _multiply(a.T, b)


def _run_relu_kernel(grad: Any, handle: Tensor, h: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    """Return (output, edge terms), or the gradients of (`h`, edge terms) if `grad` is set."""
    edges, weight, bias, root_weight = rest
    csr = resolve_handle(handle).get_device_csr(ADJACENCY, grad is not None, h.device)
    edge_terms = torch.addmm(bias, edges, weight.T, out=h.new_empty(len(edges), h.shape[1]))
    h, grad = _to_contiguous(h, grad)
    out = relu_messages.sum_rectified(_get_partition(csr), csr.edge_ids, h, edge_terms, grad)
    if root_weight:
        out.add_(h if grad is None else grad, alpha=root_weight)
    return out, edge_terms


def sum_rectified(*args: Any) -> Tensor:
    return _run_relu_kernel(None, *args)[0]


def sum_rectified_backward(grad: Any, handle: Tensor, h: Tensor, edges: Tensor, *rest: Any) -> Any:
    grad_h, grad_terms = _run_relu_kernel(grad, handle, h, edges, *rest)
    return grad_h, _multiply(torch.nn.functional.pad(edges, (0, 1), value=1).T, grad_terms)


def _to_matrix(x: Any) -> Any:
    return None if x is None else x.contiguous().view(x.shape[:-1].numel(), x.shape[-1])


def activate(h: Tensor, bias: Any, scale: Any, shift: Any, residual: Any, *settings: Any) -> Any:
    config = fused_activation.FusedActivation(*_to_contiguous(bias, scale, shift), *settings)
    out = fused_activation.activate(_to_matrix(h), config, _to_matrix(residual))
    return out.view(h.shape), h.new_empty(len(out), 0, dtype=torch.int16)


def activate_backward(h: Tensor, grad: Tensor, saved: Any, *settings: Any) -> tuple[Tensor, ...]:
    config = fused_activation.FusedActivation(*_to_contiguous(*saved[:3]), *settings)
    grad_h, *rest = fused_activation.activate_backward(_to_matrix(h), config, _to_matrix(grad))
    return grad_h.view(h.shape), *rest


def _build_attention_inputs(tensors: Any, seed: Any, *settings: Any) -> attention.AttentionInputs:
    """Project the edge features in each pass, so that no [edges, width] tensor is saved."""
    query, key, value, vector, bias, edges = _to_contiguous(*tensors[:6])
    edge_terms = [None if weight is None else _multiply(edges, weight) for weight in tensors[6:]]
    return attention.AttentionInputs(query, key, value, vector, bias, *edge_terms, seed, *settings)  # type: ignore[call-arg, arg-type]


def _get_traversal(
    handle: Tensor, self_loops: bool, transposed: bool, inputs: attention.AttentionInputs
) -> attention.Traversal:
    spec = MatrixSpec(self_loops=self_loops)
    csr = resolve_handle(handle).get_device_csr(spec, transposed, inputs.value.device)
    has_edge_inputs = any(x is not None for x in (inputs.bias, inputs.edge_key, inputs.edge_value))
    return _get_partition(csr), csr.edge_ids if has_edge_inputs else None


def attend_sparse(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    handle, seed, self_loops, *settings, _ = args[8:]
    inputs = _build_attention_inputs(args[:8], seed, *settings)
    out, logsumexp = attention.attend(_get_traversal(handle, self_loops, False, inputs), inputs)
    return out, logsumexp, out.new_empty(0, inputs.heads)


def attend_backward(tensors: list[Any], outputs: list[Tensor], *args: Any) -> list[Tensor]:
    handle, seed, self_loops, *settings = args
    inputs = _build_attention_inputs(tensors, seed, *settings)
    by_target, by_source = (_get_traversal(handle, self_loops, t, inputs) for t in (False, True))
    out, logsumexp, _, grad, _ = _to_contiguous(*outputs)
    *grads, grad_key_terms, grad_value_terms = attention.attend_backward(
        by_target, by_source, inputs, out, logsumexp, grad
    )
    edges, grad_edges, grad_projections = tensors[5], None, []
    for grad_terms, weight in zip((grad_key_terms, grad_value_terms), tensors[6:], strict=True):
        grad_projections.append(None if grad_terms is None else _multiply(edges.T, grad_terms))
        if grad_terms is not None:
            term = _multiply(grad_terms, weight.T)
            grad_edges = term if grad_edges is None else grad_edges + term
    grads += [grad_edges, *grad_projections]
    return [out.new_empty(0, 0) if x is None else x for x in grads]
