"""Attention over each node's neighbours."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from khop.graph import Graph
from khop.graph.adjacency_cache import resolve_handle
from khop.graph.checks import check_non_negative
from khop.graph.matrix import MatrixSpec, MatrixType
from khop.kernels.cpu import attention as kernels
from khop.kernels.cpu.csr import NO_EDGE_IDS
from khop.ops.arguments import (
    cast,
    check_dropout,
    check_shape,
    draw_seed,
    get_compute_dtype,
    select_target_rows,
)
from khop.ops.backends.selection import get_backend
from khop.ops.edges import average_edge_features
from khop.ops.registry import operator, to_numpy, to_numpy_or_empty
from khop.ops.sparse import invert_degrees, sddmm, segment_reduce, spmm

_MAX_TRITON_HEAD_WIDTH = 1024
_NUM_DIFFERENTIABLE = 8  # The leading arguments of `_attend_sparse`, which may have gradients.


def attend(
    graph: Graph,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score: str = "dot",
    *,
    vector: Tensor | None = None,
    bias: Tensor | None = None,
    edges: Tensor | None = None,
    key_projection: Tensor | None = None,
    value_projection: Tensor | None = None,
    self_loops: bool = False,
    dropout: float = 0.0,
    slope: float = 0.2,
    return_weights: bool = False,
) -> Any:
    """Return Σ over edges u → v of softmax(score(query[v], key[u])) value[u], per node and head.

    No [edges, width] tensor is allocated. A node with no incoming edge gets zeros. An edge's weight
    multiplies its exponentiated score, so equal scores give the weighted mean.

    Args:
        query, key: [nodes, heads, d], or [nodes, heads] for the additive score.
        value: [nodes, heads, any d]. The result has this shape.
        score: "dot" is q·k / √d, "additive" LeakyReLU(q + k), "gatv2" vector · LeakyReLU(q + k).
        vector: [heads, d], for "gatv2".
        bias: [edges, heads] or [edges], added to the scores; -inf masks an edge.
        edges: [edges, features]. `edges @ key_projection.T` is added to the keys, and
            `edges @ value_projection.T` to the values. Each projection is [heads × d, features].
        self_loops: First add a self-loop to each node that has none. Its features are the mean of
            the node's incoming edges' features.
        dropout: The dropout probability of the weights. Pass it only while training.
        slope: The negative slope of the LeakyReLU.
        return_weights: Also return the weights, [edges, heads]. With `self_loops`, one row per
            node is appended: the weight of its added self-loop, or 0.
    """
    if score not in kernels.SCORES:
        raise ValueError(f"score must be one of {kernels.SCORES}, not {score!r}.")
    if value.ndim != 3 or 0 in value.shape[1:] or 0 in key.shape[1:]:
        shapes = f"{list(key.shape)} and {list(value.shape)}"
        raise ValueError(f"key and value must be [nodes, heads > 0, d > 0], not {shapes}.")
    num_targets, heads, dtype = graph.num_targets, value.shape[1], get_compute_dtype(value)
    check_shape("value", value, (graph.num_nodes, *value.shape[1:]))
    per_head = () if score == "additive" else (key.shape[-1],)
    check_shape("query", query := select_target_rows(graph, query), (num_targets, heads, *per_head))
    check_shape("key", key, (graph.num_nodes, heads, *per_head))
    if (vector is None) == (score == "gatv2"):
        raise ValueError("`vector` must be passed if and only if score is 'gatv2'.")
    check_shape("vector", vector, (heads, *per_head))
    if (edges is None) != (key_projection is None and value_projection is None):
        raise ValueError("`edges` must be passed together with key_projection or value_projection.")
    check_dropout(dropout)
    backend, width = get_backend(value), max(key.shape[-1], value.shape[2])
    has_triton_kernel = not return_weights and width <= _MAX_TRITON_HEAD_WIDTH
    is_fused = backend == "numba" or (backend == "triton" and has_triton_kernel)
    qkv = [cast(x.flatten(1), get_compute_dtype(value, is_fused)) for x in (query, key, value)]

    has_edge_tensors = bias is not None or edges is not None or return_weights
    if graph.is_complete and score == "dot" and not has_edge_tensors:
        return _attend_dense(graph, query, key, value, dropout)
    bias = _build_edge_bias(graph, bias, heads, dtype, graph.get_edge_weight(value))
    if bias is not None and self_loops:
        bias = torch.cat([bias, bias.new_zeros(num_targets, heads)])
    if edges is not None:
        check_shape("edges", edges, (graph.num_edges, edges.shape[-1]))
        check_shape("key_projection", key_projection, (qkv[1].shape[1], edges.shape[1]))
        check_shape("value_projection", value_projection, (qkv[2].shape[1], edges.shape[1]))
        edges = cast(edges, dtype)
        if self_loops:
            edges = torch.cat([edges, average_edge_features(graph, edges)])
    vector = None if vector is None else cast(vector.reshape(1, -1), dtype)
    num_weights = graph.num_edges + (num_targets if self_loops else 0) if return_weights else 0
    tensors = [*qkv, vector, bias, edges]
    tensors += [None if p is None else cast(p.T, dtype) for p in (key_projection, value_projection)]
    settings = bool(self_loops), score, heads, float(slope), float(dropout)
    if is_fused:
        seed = draw_seed(dropout, value)
        out, _, weights = _attend_sparse(*tensors, graph._handle, seed, *settings, num_weights)
    else:
        out, weights = _attend_unfused(graph, tensors, *settings)
    out = cast(out.view(num_targets, *value.shape[1:]), value.dtype)
    return (out, cast(weights, value.dtype)) if return_weights else out


def _build_edge_bias(
    graph: Graph, bias: Tensor | None, heads: int, dtype: torch.dtype, weight: Tensor | None
) -> Tensor | None:
    """Return `bias` plus the logarithm of `weight`, as [edges, heads]."""
    check_shape("bias", bias, (graph.num_edges, heads), (graph.num_edges,))
    if bias is not None and bias.ndim == 1:
        bias = bias[:, None]
    if weight is not None:
        values = cast(weight, dtype)[:, None]
        if graph._has_learned_weight:
            check_non_negative(weight)
            is_zero = values == 0  # The inner `where` makes the gradient at 0 zero, not NaN.
            log_weight = torch.where(is_zero, -torch.inf, torch.where(is_zero, 1, values).log())
        else:
            if not torch.compiler.is_compiling():
                graph._adjacency.check_weights()
            log_weight = values.log()
        bias = log_weight if bias is None else bias + log_weight
    return None if bias is None else cast(bias, dtype).expand(-1, heads)


def _attend_dense(graph: Any, query: Tensor, key: Tensor, value: Tensor, dropout: float) -> Tensor:
    """Run `scaled_dot_product_attention`, padding the graphs of the batch to one size."""
    size, inputs = graph._max_size, [cast(x, value.dtype) for x in (query, key, value)]
    if graph.num_graphs * size == graph.num_nodes:
        is_node = None
        padded = [x.reshape(graph.num_graphs, size, *x.shape[1:]) for x in inputs]
    else:
        is_node = torch.arange(size) < graph._sizes[:, None]
        index = torch.nonzero_static(is_node, size=graph.num_nodes).to(value.device).unbind(1)
        padded = [x.new_zeros(*is_node.shape, *x.shape[1:]).index_put(index, x) for x in inputs]
    query, key, value = (x.transpose(1, 2) for x in padded)
    mask = None if is_node is None else is_node.to(value.device)[:, None, None]
    out = functional.scaled_dot_product_attention(query, key, value, mask, dropout).transpose(1, 2)
    return out.flatten(0, 1) if is_node is None else out[index]


def _attend_unfused(graph: Graph, tensors: list[Any], *settings: Any) -> tuple[Tensor, Tensor]:
    """Compute `_attend_sparse` from the sparse primitives, which store per-edge tensors."""
    query, key, value, vector, bias, edges, key_projection, value_projection = tensors
    self_loops, score, heads, slope, dropout = settings
    handle, num_edges = graph._handle, graph.num_edges + graph.num_targets * self_loops
    adjacency = MatrixSpec(self_loops=self_loops)
    sources = MatrixSpec(MatrixType.SOURCE_INCIDENCE, self_loops=self_loops)
    targets = MatrixSpec(MatrixType.TARGET_INCIDENCE, self_loops=self_loops)

    def gather(spec: MatrixSpec, h: Tensor, add: Tensor | None = None) -> Tensor:
        return spmm(handle, spec, False, num_edges, h, None, add)

    def scatter(rows: Tensor, reduce: str = "sum") -> Tensor:
        return segment_reduce(handle, targets, graph.num_targets, rows, reduce)

    def split_heads(rows: Tensor) -> Tensor:
        return rows.unflatten(1, (heads, rows.shape[1] // heads))

    edge_key = None if key_projection is None else edges @ key_projection
    if score == "dot":
        scores = sddmm(handle, adjacency, num_edges, heads, query, key)
        if edge_key is not None:
            scores = scores + split_heads(gather(targets, query) * edge_key).sum(2)
        scores = scores * (key.shape[1] // heads) ** -0.5
    else:
        sums = gather(targets, query, gather(sources, key, edge_key))
        scores = functional.leaky_relu(sums, slope)
        scores = scores if vector is None else split_heads(scores * vector).sum(2)
    scores = scores if bias is None else scores + bias
    maxima = scatter(scores.detach(), "max").nan_to_num(neginf=0)
    scores = gather(targets, -maxima, scores)
    # An unused self-loop row has no maximum subtracted, so `exp` could overflow. Unlike `clamp`,
    # `masked_fill` always preserves the gradient of a score of exactly 0.
    weights = scores.masked_fill(scores > 0, 0).exp()
    weights = weights * gather(targets, invert_degrees(scatter(weights), 1))
    weights = functional.dropout(weights, dropout)
    out = spmm(handle, adjacency, False, graph.num_targets, value, weights, None)
    if value_projection is not None:
        out = out + scatter((split_heads(edges @ value_projection) * weights[..., None]).flatten(1))
    return out, weights


def _get_edges(handle: Tensor, self_loops: bool, transposed: bool, needs_ids: bool) -> Any:
    adjacency = resolve_handle(handle)
    if not needs_ids and (implicit := adjacency.get_implicit_csr()):
        return kernels.AttentionEdges(implicit[0], NO_EDGE_IDS, implicit[1])
    pattern = adjacency.get_matrix(MatrixSpec(self_loops=self_loops)).pattern
    edge_ids = pattern.get_edge_ids(transposed) if needs_ids else NO_EDGE_IDS
    _, indptr, _ = csr = pattern.get_csr(transposed).arrays
    return kernels.AttentionEdges(csr, edge_ids, indptr)


def _build_inputs(tensors: Any, seed: Tensor | None, score: str, *settings: Any) -> Any:
    """`settings` holds the number of heads, the slope and the dropout probability."""
    query, code = to_numpy(tensors[0]), kernels.SCORES.index(score)
    seed_value = 0 if seed is None else int(seed)
    arrays = [query, *(to_numpy_or_empty(tensor, query) for tensor in tensors[1:])]
    return kernels.AttentionArrays._make([*arrays, code, *settings, seed_value])


def _allocate_fake_outputs(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Any:
    heads, num_weights = rest[-4], rest[-1]
    logsumexp = value.new_empty(query.shape[0], heads, dtype=get_compute_dtype(value))
    out = value.new_empty(query.shape[0], value.shape[1])
    return out, logsumexp, value.new_empty(num_weights, heads)


def _setup_context(ctx: Any, inputs: Any, output: tuple[Tensor, Tensor, Tensor]) -> None:
    ctx.settings = inputs[_NUM_DIFFERENTIABLE + 2 : -1]
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*inputs[: _NUM_DIFFERENTIABLE + 2], *output)


def _backward(ctx: Any, grad: Tensor, _: Tensor, grad_weights: Tensor) -> tuple[Tensor | None, ...]:
    *tensors, handle, seed, out, logsumexp, weights = ctx.saved_tensors
    outputs = [out, logsumexp, weights, grad, grad_weights]
    grads = _attend_backward(tensors, outputs, handle, seed, *ctx.settings)
    return tuple(grads[i] if needed else None for i, needed in enumerate(ctx.needs_input_grad))


@operator(_allocate_fake_outputs, _setup_context, _backward)
def _attend_sparse(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    vector: Tensor | None,
    bias: Tensor | None,
    edges: Tensor | None,
    key_projection: Tensor | None,
    value_projection: Tensor | None,
    handle: Tensor,
    seed: Tensor | None,
    self_loops: bool,
    score: str,
    heads: int,
    slope: float,
    dropout: float,
    num_weights: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the concatenated heads, the log-sum-exp per node and head, and the weights."""
    tensors = (query, key, value, vector, bias, edges, key_projection, value_projection)
    inputs = _build_inputs(tensors, seed, score, heads, slope, dropout)
    needs_ids = bool(inputs.bias.size or inputs.edge_attr.size or num_weights)
    by_target = _get_edges(handle, self_loops, False, needs_ids)
    out, logsumexp, weights = kernels.attend(by_target, inputs, num_weights)
    return torch.from_numpy(out), torch.from_numpy(logsumexp), torch.from_numpy(weights)


def _allocate_fake_gradients(tensors: list[Any], *_: Any) -> list[Tensor]:
    return [tensors[0].new_empty(0, 0) if x is None else x.new_empty(x.shape) for x in tensors]


@operator(_allocate_fake_gradients)
def _attend_backward(
    tensors: list[Tensor | None],
    outputs: list[Tensor],
    handle: Tensor,
    seed: Tensor | None,
    self_loops: bool,
    score: str,
    heads: int,
    slope: float,
    dropout: float,
) -> list[Tensor]:
    """`outputs` is [out, logsumexp, weights, grad_out, grad_weights] of `_attend_sparse`."""
    inputs = _build_inputs(tensors, seed, score, heads, slope, dropout)
    needs_ids = bool(inputs.bias.size or inputs.edge_attr.size or outputs[2].numel())
    by_target, by_source = (_get_edges(handle, self_loops, t, needs_ids) for t in (False, True))
    grads = kernels.attend_backward(by_target, by_source, inputs, *map(to_numpy, outputs))
    return [torch.from_numpy(x) for x in grads]
