"""The sum of ReLU(source features + projected edge features), as in PyG's `GINEConv`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from khop.graph import Graph
from khop.graph.adjacency_cache import resolve_handle
from khop.graph.matrix import ADJACENCY
from khop.kernels.cpu import relu_messages as kernels
from khop.ops.activate import activate
from khop.ops.arguments import cast, check_shape, flatten_rows
from khop.ops.backends.selection import get_backend
from khop.ops.edges import to_edges, to_nodes
from khop.ops.linear import linear
from khop.ops.registry import operator, to_numpy
from khop.ops.sparse import Gradients

_MAX_FUSED_EDGE_WIDTH = 32  # For wider edge features, a separate matmul is faster.


def sum_rectified(
    graph: Graph, h: Tensor, edges: Tensor, weight: Tensor, bias: Tensor, own: Tensor | float = 0.0
) -> Tensor:
    """Return own × h[v] + Σ over edges e = u → v of ReLU(h[u] + edges[e] weightᵀ + bias).

    With narrow, constant `edges` and an unweighted graph, no [edges, width] tensor is saved.
    """
    rows = flatten_rows("h", h, graph.num_nodes, "node")
    check_shape("h", h, rows.shape)
    check_shape("edges", edges, (graph.num_edges, weight.shape[-1]))
    check_shape("weight", weight, (h.shape[1], edges.shape[1]))
    check_shape("bias", bias, (h.shape[1],))
    root = graph.own(h) if isinstance(own, Tensor) or own else None
    is_fused = graph._weight is None and graph.num_targets == graph.num_nodes
    is_fused &= get_backend(h) != "torch"
    if not is_fused or edges.requires_grad or edges.shape[1] > _MAX_FUSED_EDGE_WIDTH:
        messages = activate(to_edges(graph, h, add=linear(edges, weight, bias)))
        total = to_nodes(graph, messages, weight=graph.get_edge_weight(h))
        return total if root is None else own * root + total
    tensors = [cast(x, rows.dtype) for x in (rows, edges, weight, bias)]
    if isinstance(own, Tensor):
        return own * h + cast(_sum_rectified(graph._handle, *tensors, 0.0), h.dtype)
    return cast(_sum_rectified(graph._handle, *tensors, float(own)), h.dtype)


def _get_operands(handle: Tensor, transposed: bool, root_weight: float, *tensors: Tensor) -> Any:
    h, edges, weight, bias = map(to_numpy, tensors)
    pattern = resolve_handle(handle).get_matrix(ADJACENCY).pattern
    projection = np.empty((edges.shape[1] + 1, len(bias)), h.dtype)
    projection[:-1], projection[-1] = weight.T, bias
    edge_ids = pattern.get_edge_ids(transposed)
    messages = kernels.MessageInputs(h, edges, edge_ids, projection, root_weight)
    return pattern.get_csr(transposed).arrays, messages


def _setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
    *tensors, ctx.root_weight = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, grad: Tensor) -> Gradients:
    grad_h, grad_projection = _sum_rectified_backward(grad, *ctx.saved_tensors, ctx.root_weight)
    return None, grad_h, None, grad_projection[:-1].T, grad_projection[-1], None


@operator(lambda handle, h, *_: h.new_empty(h.shape), _setup_context, _backward)
def _sum_rectified(
    handle: Tensor, h: Tensor, edges: Tensor, weight: Tensor, bias: Tensor, root_weight: float
) -> Tensor:
    operands = _get_operands(handle, False, root_weight, h, edges, weight, bias)
    return torch.from_numpy(kernels.sum_rectified(*operands))


def _allocate_fake_gradients(grad: Any, handle: Any, h: Tensor, edges: Tensor, *_: Any) -> Any:
    return h.new_empty(h.shape), h.new_empty(edges.shape[1] + 1, h.shape[1])


@operator(_allocate_fake_gradients)
def _sum_rectified_backward(
    grad: Tensor, handle: Tensor, h: Tensor, edges: Tensor, w: Tensor, b: Tensor, root_weight: float
) -> tuple[Tensor, Tensor]:
    csr, messages = _get_operands(handle, True, root_weight, h, edges, w, b)
    grad_h, grad_projection = kernels.sum_rectified_backward(csr, messages, to_numpy(grad))
    return torch.from_numpy(grad_h), torch.from_numpy(grad_projection)
