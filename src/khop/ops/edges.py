"""Gather and scatter between nodes, edges and graphs. Edges are in their input order."""

from functools import partial

from torch import Tensor

from khop.graph import Graph
from khop.graph.checks import check_non_negative
from khop.graph.matrix import ADJACENCY, MatrixSpec, MatrixType
from khop.ops.arguments import cast, check_shape, flatten_rows, select_target_rows, unflatten_rows
from khop.ops.input_cache import get_or_compute, is_cacheable
from khop.ops.sparse import invert_degrees, sddmm, segment_reduce, spmm

_SOURCES = MatrixSpec(MatrixType.SOURCE_INCIDENCE)
_TARGETS = MatrixSpec(MatrixType.TARGET_INCIDENCE)
_GRAPHS = MatrixSpec(MatrixType.GRAPH_MEMBERSHIP)


def edge_dot(graph: Graph, at_source: Tensor, at_target: Tensor) -> Tensor:
    """Return at_source[u] · at_target[v] per edge u → v, with no [edges, width] intermediate.

    [nodes, d] gives [edges], and [nodes, heads, d] gives [edges, heads].
    """
    if at_source.ndim not in (2, 3):
        raise ValueError(f"Expected [nodes, d] or [nodes, heads, d], not {list(at_source.shape)}.")
    at_target = select_target_rows(graph, at_target)
    check_shape("at_target", at_target, (graph.num_targets, *at_source.shape[1:]))
    source = flatten_rows("at_source", at_source, graph.num_nodes, "node")
    target = cast(at_target.flatten(1), source.dtype)
    heads = at_source.shape[1] if at_source.ndim == 3 else 1
    out = sddmm(graph._handle, ADJACENCY, graph.num_edges, heads, target, source)
    return cast(out if at_source.ndim == 3 else out[:, 0], at_source.dtype)


def to_edges(
    graph: Graph,
    at_source: Tensor | None = None,
    at_target: Tensor | None = None,
    add: Tensor | None = None,
) -> Tensor:
    """Return at_source[u] + at_target[v] + add[e] per edge e = u → v. Omitted terms are 0."""
    like = at_target if at_source is None else at_source
    if like is None:
        raise ValueError("to_edges requires at_source, at_target or both.")
    at_target = None if at_target is None else select_target_rows(graph, at_target)
    check_shape("at_target", at_target, (graph.num_targets, *like.shape[1:]))
    check_shape("add", add, (graph.num_edges, *like.shape[1:]))
    out = None if add is None else flatten_rows("add", add, graph.num_edges, "edge")
    for name, h, spec, num_nodes in (
        ("at_source", at_source, _SOURCES, graph.num_nodes),
        ("at_target", at_target, _TARGETS, graph.num_targets),
    ):
        if h is not None:
            h = flatten_rows(name, h, num_nodes, "node")
            out = spmm(graph._handle, spec, False, graph.num_edges, h, None, cast(out, h.dtype))
    assert out is not None
    return unflatten_rows(out, like)


def to_nodes(
    graph: Graph, messages: Tensor, reduce: str = "sum", *, weight: Tensor | None = None
) -> Tensor:
    """Return the sum, mean or max of `messages`, [edges, ...], over each node's incoming edges.

    The graph's edge weights apply only if passed as `weight`.
    """
    rows = flatten_rows("messages", messages, graph.num_edges, "edge")
    check_shape("weight", weight, (graph.num_edges,))
    if reduce == "mean":
        check_non_negative(weight)
    weight = None if weight is None else cast(weight[:, None], rows.dtype)
    out = segment_reduce(graph._handle, _TARGETS, graph.num_targets, rows, reduce, weight)
    return unflatten_rows(out, messages)


def average_edge_features(graph: Graph, edge_attr: Tensor) -> Tensor:
    """Return the weighted mean of `edge_attr` per target. It is cached: do not modify it."""
    compute = partial(to_nodes, graph, edge_attr, "mean", weight=graph.get_edge_weight(edge_attr))
    if graph._has_learned_weight or not is_cacheable(edge_attr):
        return compute()
    return get_or_compute(edge_attr, int(graph._handle), compute)


def edge_softmax(graph: Graph, scores: Tensor) -> Tensor:
    """Return the softmax of `scores`, [edges] or [edges, heads], grouped by target node."""
    rows = flatten_rows("scores", scores, graph.num_edges, "edge")
    maxima = to_nodes(graph, rows.detach(), "max").nan_to_num(neginf=0)
    weights = to_edges(graph, at_target=-maxima, add=rows).exp()
    scale = invert_degrees(to_nodes(graph, weights), 1)
    return unflatten_rows(weights * to_edges(graph, at_target=scale), scores)


def pool(graph: Graph, h: Tensor, reduce: str = "sum") -> Tensor:
    """Return the sum, mean or max of `h` per graph. An empty graph gets zeros."""
    rows = flatten_rows("h", h, graph.num_nodes, "node")
    return unflatten_rows(segment_reduce(graph._handle, _GRAPHS, graph.num_graphs, rows, reduce), h)


def broadcast(graph: Graph, vectors: Tensor) -> Tensor:
    """Return, for each node, its graph's row of `vectors`."""
    rows = flatten_rows("vectors", vectors, graph.num_graphs, "graph")
    out = spmm(graph._handle, _GRAPHS, False, graph.num_nodes, rows, None, None)
    return unflatten_rows(out, vectors)
