"""The sparse primitives in PyTorch's operators, for any device, without atomic float addition."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from khop.graph.adjacency_cache import Spec, resolve_handle
from khop.graph.matrix import CSR

SDDMM_CHUNK_SIZE = 1 << 26  # The number of values gathered per chunk.


def get_matrix(
    handle: Tensor, spec: Spec, transposed: bool, h: Tensor, weight: Tensor | None
) -> tuple[CSR, Any]:
    """Return the CSR on the device of `h`, and its [heads, edges] weights or None if all 1."""
    adjacency = resolve_handle(handle)
    csr = adjacency.get_device_csr(spec, transposed, h.device)
    if weight is not None:
        return csr, weight.T.index_select(1, csr.edge_ids)
    return csr, adjacency.get_device_weights(spec, transposed, h)


def to_edge_order(csr: CSR, values: Tensor, num_edges: int) -> Tensor:
    """Reorder `values`, [edges, heads] in CSR order, by edge id."""
    return values.new_zeros(num_edges, values.shape[1]).index_copy_(0, csr.edge_ids, values)


def spmm(
    handle: Tensor, spec: Spec, transposed: bool, num_rows: int, h: Tensor, weight: Any, add: Any
) -> Tensor:
    csr, weights = get_matrix(handle, spec, transposed, h, weight)
    if not (h.numel() and num_rows and len(csr.indices)):
        out = h.new_zeros(num_rows, h.shape[1])
    else:
        (offsets, bag_ids), heads = csr.bag_layout, [None] if weights is None else weights
        sums = [
            embedding_bag(csr.indices, chunk, offsets, mode="sum", per_sample_weights=head_weights)
            for chunk, head_weights in zip(h.chunk(len(heads), 1), heads, strict=True)
        ]
        out = (sums[0] if len(sums) == 1 else torch.cat(sums, 1)).index_select(0, bag_ids)
    return out if add is None else out.add_(add)


def sddmm(handle: Tensor, spec: Spec, num_edges: int, heads: int, left: Any, right: Any) -> Tensor:
    csr = resolve_handle(handle).get_device_csr(spec, False, left.device)
    size, shape = SDDMM_CHUNK_SIZE // max(left.shape[1], 1), (heads, left.shape[1] // heads)
    chunks = zip(csr.row_indices.split(size), csr.indices.split(size), strict=True)
    sums = [(left[row] * right[column]).unflatten(1, shape).sum(2) for row, column in chunks]
    return to_edge_order(csr, torch.cat(sums), num_edges)


def spmm_max(
    handle: Tensor, spec: Spec, transposed: bool, num_rows: int, h: Tensor, weight: Any
) -> tuple[Tensor, Tensor]:
    csr, weights = get_matrix(handle, spec, transposed, h, weight)
    messages, row = (1 if weights is None else weights.T) * h[csr.indices], csr.row_indices
    out = h.new_zeros(num_rows, h.shape[1])
    out.scatter_reduce_(0, row[:, None].expand_as(messages), messages, "amax", include_self=False)
    tie_counts = torch.zeros_like(out, dtype=torch.int32)
    tie_counts.index_add_(0, row, (messages == out[row]).int())
    return out, tie_counts.clamp_(min=1).to(h.dtype)


def spmm_max_backward(handle: Tensor, spec: Spec, transposed: bool, grad: Any, saved: Any) -> Any:
    h, weight, out = saved
    csr, weights = get_matrix(handle, spec, transposed, h, weight)
    scale, row = 1 if weights is None else weights.T, csr.row_indices
    grad_messages = grad[row].where(scale * h[csr.indices] == out[row], 0)
    grad_h = h.new_zeros(h.shape).index_put_((csr.indices,), scale * grad_messages, accumulate=True)
    if weight is None:
        return grad_h, h.new_empty(0)
    grad_weight = (grad_messages * h[csr.indices]).sum(1, keepdim=True)
    return grad_h, to_edge_order(csr, grad_weight, len(weight))
