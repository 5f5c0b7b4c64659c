"""Neighbourhood aggregation, and PageRank, which is its power iteration."""

import math
from functools import partial

import torch
from torch import Tensor

from khop.graph import Graph, IndexedRows
from khop.graph.checks import check_non_negative
from khop.graph.matrix import ADJACENCY, MatrixSpec, MatrixType, Normalization
from khop.ops.arguments import cast, check_shape, flatten_rows, unflatten_rows
from khop.ops.input_cache import get_or_compute, is_cacheable
from khop.ops.linear import Features, linear, sparsify, to_dense
from khop.ops.sparse import invert_degrees, spmm, spmm_max

_REDUCTIONS = tuple(normalization.name.lower() for normalization in Normalization)
_SPECS = {
    (reduce, self_loops): MatrixSpec(MatrixType.ADJACENCY, normalization, self_loops)
    for reduce, normalization in zip(_REDUCTIONS, Normalization, strict=True)
    for self_loops in (False, True)
}
_GATHER_COST = 10  # The number of multiplications that take as long as gathering one value.


def aggregate(
    graph: Graph,
    h: Tensor,
    reduce: str = "sum",
    *,
    weight: Tensor | None = None,
    self_loops: bool = False,
    add: Tensor | None = None,
) -> Tensor:
    """Reduce the rows of `h` over each node's incoming edges; zeros if there are none.

    Args:
        h: [nodes, ...].
        reduce: "sum" is A H, "mean" D⁻¹ A H and "symmetric" D^-½ A D^-½ H, where D holds the
            weighted in-degrees. "max" is the elementwise maximum of weight × row.
        weight: Replaces the graph's. [edges], or [edges, heads] if `h` is [nodes, heads, d].
        self_loops: First add a self-loop of weight 1 to each node that has none.
        add: A bias, or a tensor of the output's shape, added in the same pass.
    """
    if reduce not in _REDUCTIONS:
        raise ValueError(f"reduce must be one of {_REDUCTIONS}, not {reduce!r}.")
    size, spec = graph.num_targets, _SPECS[reduce, bool(self_loops)]
    if weight is None and graph._has_learned_weight:
        weight = graph.get_edge_weight(h)
    has_cached_weights = reduce != "max" and weight is None
    rows = flatten_rows("h", h, graph.num_nodes, "node", allow_half=has_cached_weights)
    if add is not None:
        check_shape("add", add, h.shape[1:], (size, *h.shape[1:]))
        add = cast(add.reshape(size if add.ndim == h.ndim else 1, rows.shape[1]), rows.dtype)
    if weight is not None:
        per_head = [(graph.num_edges, h.shape[1])] if h.ndim > 1 and reduce != "max" else []
        check_shape("weight", weight, (graph.num_edges,), *per_head)
        weight = cast(weight[:, None] if weight.ndim == 1 else weight, rows.dtype)
        if self_loops:
            weight = torch.cat([weight, weight.new_ones(size, weight.shape[1])])

    if reduce == "sum" or has_cached_weights:
        return unflatten_rows(spmm(graph._handle, spec, False, size, rows, weight, add), h)
    if reduce == "max":
        out = spmm_max(graph._handle, spec, False, size, rows, weight)[0]
    else:
        assert weight is not None
        out = _normalize_and_sum(graph, rows, weight, reduce == "symmetric", bool(self_loops))
    return unflatten_rows(out if add is None else out + add, h)


def _normalize_and_sum(
    graph: Graph, h: Tensor, weight: Tensor, symmetric: bool, self_loops: bool
) -> Tensor:
    """Aggregate `h`, normalising by degrees that are computed from `weight`, not cached."""
    check_non_negative(weight)
    if symmetric and graph.num_targets != graph.num_nodes:
        raise ValueError("A sampled block cannot compute its sources' degrees for new weights.")
    multiply = partial(spmm, graph._handle, _SPECS["sum", self_loops], False, graph.num_targets)
    heads = weight.shape[1]
    degree = multiply(h.new_ones(h.shape[0], heads), weight, None)
    scale = invert_degrees(degree, 0.5 if symmetric else 1)
    scale = scale if heads == 1 else scale.repeat_interleave(h.shape[1] // heads, 1)
    return scale * multiply(scale * h if symmetric else h, weight, None)


def convolve(
    graph: Graph,
    h: Features,
    weight: Tensor,
    reduce: str = "sum",
    *,
    self_loops: bool = False,
    own: Tensor | float = 0.0,
    add: Tensor | None = None,
) -> Tensor:
    """Return (aggregate(h) + own × h) weightᵀ + add, in the cheaper order of the two products.

    `own` is the coefficient of the root node's features, like GIN's 1 + ε.
    """

    def propagate(h: Tensor | IndexedRows, add: Tensor | None = None) -> Tensor:
        if isinstance(own, Tensor) or own:
            root = to_dense(graph.own(h))
            root = root if not isinstance(own, Tensor) and own == 1 else own * root
            add = root if add is None else root + add
        if isinstance(h, IndexedRows):
            total = h.left_multiply(graph.get_matrix(_SPECS[reduce, bool(self_loops)]))
            return total if add is None else total + add
        return aggregate(graph, h, reduce, self_loops=self_loops, add=add)

    if isinstance(h, IndexedRows):
        # Other cases go through `aggregate`, which also validates the arguments.
        is_linear = reduce in _REDUCTIONS and reduce != "max"
        if is_linear and h.shape[0] == graph.num_nodes and not graph._has_learned_weight:
            return linear(propagate(h), weight, add)
        h = h.to_dense()
    h = to_dense(h) if reduce == "max" else sparsify(h)
    if isinstance(h, Tensor):
        # If `h` needs no gradient, aggregating before the matmul saves the backward SpMM.
        passes, (out_width, in_width) = 1 if h.requires_grad else 2, weight.shape
        matmul_saving = (graph.num_nodes - graph.num_targets) * out_width * in_width // _GATHER_COST
        extra_cost = (in_width - passes * out_width) * max(graph.num_edges, 1)
        if reduce == "max" or extra_cost < matmul_saving:
            if is_cacheable(h) and not (graph._has_learned_weight or isinstance(own, Tensor)):
                key = int(graph._handle), reduce, self_loops, own
                return linear(get_or_compute(h, key, partial(propagate, h)), weight, add)
            return linear(propagate(h), weight, add)
    return propagate(linear(h, weight), add)


@torch.no_grad()
def pagerank(
    graph: Graph,
    damping: float = 0.85,
    personalization: Tensor | None = None,
    *,
    tolerance: float = 1e-6,
) -> Tensor:
    """Return the stationary distribution of a random walk with restarts.

    Args:
        damping: The probability of following an edge, chosen by weight. Otherwise, or at a node
            with no outgoing edges, the walk restarts.
        personalization: The restart distribution; uniform by default. The result has its shape,
            [nodes] or [nodes, k], and its floating-point dtype.
        tolerance: Stop when the L1 norm of an iteration's change is below this.
    """
    if not (0 <= damping < 1 and 0 < tolerance < 1):
        raise ValueError(f"damping and tolerance must be from 0 to 1, not {damping}, {tolerance}.")
    if (size := graph.num_nodes) != graph.num_targets:
        raise ValueError("pagerank requires the full graph, not a sampled block.")
    check_non_negative(graph._get_weight_array())
    if personalization is None:
        personalization = torch.ones(size, device=graph.device)
    start = torch.as_tensor(personalization)
    start = start if start.is_floating_point() else start.float()
    restart = flatten_rows("personalization", start, size, "node")
    if not size:
        return start
    has_negative, restart = (restart < 0).any(), restart / restart.sum(0)
    if has_negative or not restart.isfinite().all():
        raise ValueError("personalization must be finite, not negative, and not all zero.")

    weight = None
    if graph._has_learned_weight:
        weight = cast(graph.get_edge_weight(restart), restart.dtype)[:, None]
    out_degree = spmm(graph._handle, ADJACENCY, True, size, restart.new_ones(size, 1), weight, None)
    scale, rank = damping * invert_degrees(out_degree, 1), restart
    for _ in range(math.ceil(math.log(tolerance / 2, max(damping, tolerance)))):
        previous, propagated = rank, aggregate(graph, scale * rank)
        rank = propagated + (1 - propagated.sum(0)) * restart
        if ((rank - previous).abs().sum(0) < tolerance).all():
            break
    return unflatten_rows(rank, start)
