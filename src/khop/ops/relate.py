"""Aggregation with one weight matrix for each relation, as in R-GCN.

Relations are processed one at a time, each only for its target nodes. The cost is proportional to
the number of (node, relation) pairs, and nothing per relation is saved for the backward pass.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from khop.graph import Graph
from khop.graph.adjacency_cache import resolve_handle
from khop.graph.matrix import MatrixSpec, MatrixType, Normalization, WeightedAdjacency
from khop.kernels.cpu import allocator, gemm
from khop.kernels.cpu import spmm as kernels
from khop.ops.arguments import cast, check_shape, flatten_rows
from khop.ops.backends.selection import get_backend
from khop.ops.registry import operator, to_numpy
from khop.ops.sparse import Gradients, spmm


def relate(
    graph: Graph, h: Tensor, weights: Tensor, reduce: str = "sum", *, add: Tensor | None = None
) -> Tensor:
    """Return add + Σ over relations r of (the sum or mean of `h` over r's edges) @ weights[r].

    `h` is [nodes, in], `weights` [relations, in, out] and `add` [nodes, out].
    """
    if reduce not in ("sum", "mean"):
        raise ValueError(f"reduce must be 'sum' or 'mean', not {reduce!r}.")
    if weights.ndim != 3 or weights.shape[0] < graph.num_relations:
        expected = f"[at least {graph.num_relations} relations, in, out]"
        raise ValueError(f"weights must have the shape {expected}, not {list(weights.shape)}.")
    if graph._has_learned_weight:
        raise NotImplementedError("relate has no gradient for edge weights. Detach them.")
    check_shape("h", h, (graph.num_nodes, weights.shape[1]))
    check_shape("add", add, (graph.num_targets, weights.shape[2]))
    rows, mean = flatten_rows("h", h, graph.num_nodes, "node"), reduce == "mean"
    weights, add = cast(weights, rows.dtype), cast(add, rows.dtype)
    if get_backend(h) != "numba":
        return cast(_relate_unfused(graph, mean, rows, weights, add), h.dtype)
    return cast(_relate(graph._handle, mean, rows, weights, add, graph.num_targets), h.dtype)


def _relate_unfused(graph: Graph, mean: bool, h: Tensor, weights: Tensor, add: Any) -> Tensor:
    # The second term gives `weights` a gradient even if the graph has no edges.
    out = h.new_zeros(graph.num_targets, weights.shape[2]) + 0 * weights.sum()
    normalization = Normalization.MEAN if mean else Normalization.SUM
    relations = graph._adjacency.get_relations(mean, False)
    for index, (relation, targets, matrix) in enumerate(relations):
        spec = MatrixSpec(MatrixType.RELATION, normalization, relation_index=index)
        term = spmm(graph._handle, spec, False, len(targets), h, None, None) @ weights[relation]
        out.index_add_(0, matrix.cache_on_device(targets, h.device), cast(term, out.dtype))
    return out if add is None else out + add


def _aggregate(matrix: WeightedAdjacency, h: np.ndarray) -> np.ndarray:
    return kernels.spmm_csr(matrix.csr_arrays, matrix.get_weights(False, h.dtype), h)


def _allocate_output(initial: Tensor | None, shape: Any, like: np.ndarray) -> np.ndarray:
    out = allocator.empty(shape, like.dtype)
    torch.from_numpy(out)[:] = 0 if initial is None else initial
    return out


def _setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
    handle, ctx.mean, h, weights, _, _ = inputs
    ctx.save_for_backward(handle, h, weights)


def _backward(ctx: Any, grad: Tensor) -> Gradients:
    handle, h, weights = ctx.saved_tensors
    _, _, needs_h, _, needs_add, _ = ctx.needs_input_grad
    grad_h, grad_weights = _relate_backward(handle, ctx.mean, needs_h, h, weights, grad)
    return None, None, grad_h if needs_h else None, grad_weights, grad if needs_add else None, None


@operator(lambda _, mean, h, w, add, n: h.new_empty(n, w.shape[2]), _setup_context, _backward)
def _relate(
    handle: Tensor, mean: bool, h: Tensor, weights: Tensor, add: Tensor | None, num_targets: int
) -> Tensor:
    values, matrices = to_numpy(h), to_numpy(weights)
    out = _allocate_output(add, (num_targets, matrices.shape[2]), values)
    for relation, targets, matrix in resolve_handle(handle).get_relations(mean, False):
        weight = matrices[relation]
        # Multiplying first makes the messages narrower, but processes every node.
        if weight.shape[1] < weight.shape[0] and 2 * len(targets) > len(values):
            kernels.index_add_rows(out, targets, _aggregate(matrix, gemm.gemm(values, weight)))
        else:
            kernels.index_add_rows(out, targets, gemm.gemm(_aggregate(matrix, values), weight))
    return torch.from_numpy(out)


def _allocate_fake_gradients(handle: Any, mean: bool, needs_h: bool, h: Tensor, *rest: Any) -> Any:
    return h.new_empty(h.shape if needs_h else 0), h.new_empty(rest[0].shape)


@operator(_allocate_fake_gradients)
def _relate_backward(
    handle: Tensor, mean: bool, needs_h: bool, h: Tensor, weights: Tensor, grad: Tensor
) -> tuple[Tensor, Tensor]:
    values, matrices, grad_out = to_numpy(h), to_numpy(weights), to_numpy(grad)
    grad_h = _allocate_output(None, values.shape if needs_h else (0,), values)
    grad_weights = np.zeros_like(matrices)
    transposed = needs_h or grad_out.shape[1] < values.shape[1]
    for relation, rows, matrix in resolve_handle(handle).get_relations(mean, transposed):
        if transposed:
            inputs, grad_rows = kernels.gather_rows(values, rows), _aggregate(matrix, grad_out)
        else:
            inputs, grad_rows = _aggregate(matrix, values), kernels.gather_rows(grad_out, rows)
        grad_weights[relation] = gemm.gemm_transposed(inputs, grad_rows)
        if needs_h:
            kernels.index_add_rows(grad_h, rows, gemm.gemm(grad_rows, matrices[relation].T))
    return torch.from_numpy(grad_h), torch.from_numpy(grad_weights)
