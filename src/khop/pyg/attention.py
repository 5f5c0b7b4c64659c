"""`ops.attend` with derivatives of any order, as PyG's attention layers have.

An ordinary backward pass runs the fused kernel. One that is itself differentiated
(`create_graph=True`) or batched recomputes the attention from PyTorch's operators instead.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.nn.functional import leaky_relu
from torch_geometric.utils import scatter, softmax

from khop import ops
from khop.graph import Graph
from khop.ops.arguments import cast, get_compute_dtype
from khop.ops.registry import is_eager


def attend(
    graph: Graph, tensors: dict[str, Any], score: str, slope: float, dropout: float
) -> Tensor:
    """Call `ops.attend` with the keyword arguments `tensors`. Do not modify the result."""
    options: dict[str, Any] = {"score": score, "slope": slope, "dropout": dropout}
    is_mask_reproducible = not dropout or tensors["value"].is_cpu
    if torch.compiler.is_compiling() or not (torch.is_grad_enabled() and is_mask_reproducible):
        return ops.attend(graph, **tensors, **options)
    arguments = graph, list(tensors), options, torch.get_rng_state() if dropout else None
    out = ops.attend(graph, **tensors, **options)
    return _HigherOrderGradient.apply(out, arguments, *tensors.values())


class _HigherOrderGradient(torch.autograd.Function):
    """The identity on `out`. Backward selects the fused kernel or the unfused recomputation."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, arguments: Any, *tensors: Tensor) -> Tensor:
        ctx.arguments = arguments
        ctx.save_for_backward(*tensors)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        graph, names, options, rng_state = ctx.arguments
        create_graph = torch.is_grad_enabled()
        if not create_graph and is_eager(grad):
            return grad, None, *[None] * len(names)
        _discard_fused_gradients(ctx)
        with torch.enable_grad():
            # Views separate the partial derivatives of a tensor that is passed as two arguments.
            inputs = [tensor.view_as(tensor) for tensor in ctx.saved_tensors]
            tensors = dict(zip(names, inputs, strict=True))
            mask = _recompute_dropout_mask(graph, tensors, options, rng_state)
            out = _attend_unfused(graph, tensors, options["score"], options["slope"], mask)
        trainable = [tensor for tensor in inputs if tensor.requires_grad]
        grads = iter(torch.autograd.grad(out, trainable, grad, create_graph=create_graph))
        return None, None, *(next(grads) if tensor.requires_grad else None for tensor in inputs)


def _discard_fused_gradients(ctx: Any) -> None:
    """Drop the non-differentiable gradients of the fused node, which autograd runs on zeros."""
    node = ctx.next_functions[0][0]
    while not isinstance(node, BackwardCFunction):  # Views and casts of the operator's result.
        node = node.next_functions[0][0]

    def discard_once(grads: tuple[Any, ...], _: Any) -> tuple[None, ...]:
        handle.remove()
        return (None,) * len(grads)

    handle = node.register_hook(discard_once)


@torch.no_grad()
def _recompute_dropout_mask(
    graph: Graph, tensors: dict[str, Any], options: dict[str, Any], rng_state: Tensor | None
) -> Tensor | float:
    """Return the dropout scale of each attention weight in the forward pass, [edges, heads]."""
    if rng_state is None:
        return 1.0
    tensors = tensors | {"value": cast(tensors["value"], get_compute_dtype(tensors["value"]))}
    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(rng_state)
        weights = ops.attend(graph, **tensors, **options, return_weights=True)[1]
    return (weights != 0).to(weights.dtype) / ((1 - options["dropout"]) or 1)


def _attend_unfused(
    graph: Graph, tensors: dict[str, Tensor], score: str, slope: float, mask: Tensor | float
) -> Tensor:
    dtype, device = tensors["value"].dtype, tensors["value"].device
    tensors = {name: cast(x, get_compute_dtype(tensors["value"])) for name, x in tensors.items()}
    source, target = graph.source.to(device), graph.target.to(device)

    def gather_sources(name: str) -> Tensor:
        rows, projection = tensors[name][source], tensors.get(f"{name}_projection")
        if projection is None:
            return rows
        return rows + (tensors["edges"] @ projection.T).view_as(rows)

    query, key = tensors["query"][target], gather_sources("key")
    if score == "dot":
        scores = (query * key).sum(2) * key.shape[2] ** -0.5
    else:
        scores = leaky_relu(query + key, slope)
        scores = (scores * tensors["vector"]).sum(2) if score == "gatv2" else scores
    weights = softmax(scores, target, num_nodes=graph.num_targets) * mask
    messages = gather_sources("value") * weights[..., None]
    return cast(scatter(messages, target, dim_size=graph.num_targets), dtype)
