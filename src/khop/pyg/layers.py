"""Subclasses of PyG's layers that override `forward`. Unsupported calls fall back to PyG."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize
from torch_geometric import nn as pyg
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import add_self_loops, remove_self_loops

from khop import ops
from khop.graph import Graph
from khop.nn.dense import build_block_diagonal
from khop.ops.arguments import cast
from khop.ops.linear import MAX_SMALL_SIZE, linear_small
from khop.pyg.attention import attend
from khop.pyg.base import AcceleratedLayer, get_reduction, initialize_lazy, is_dense_float, is_lazy


def _apply_linear(layer: Any, x: Tensor) -> Tensor:
    initialize_lazy((layer, x))
    return linear_small(x, layer.weight, layer.bias)


def _promote_dtype(out: Tensor, *operands: Tensor | None) -> Tensor:
    """Promote `out` to the dtypes of `operands`, to match PyG's dtype under autocast."""
    dtypes = (operand.dtype for operand in operands if operand is not None)
    return cast(out, functools.reduce(torch.promote_types, dtypes, out.dtype))


def _is_edge_data(values: Any, edge_index: Tensor, x: Tensor, width: int) -> bool:
    """Return whether `values` is [edges, width], and float64 if and only if `x` is."""
    if not is_dense_float(values) or (values.dtype == torch.float64) != (x.dtype == torch.float64):
        return False
    num_edges = edge_index.shape[1]
    return values.shape == (num_edges, width) or (width == 1 and values.shape == (num_edges,))


class GCNConv(AcceleratedLayer, pyg.GCNConv):
    INLINED_MODULES = ("lin",)

    def forward(self, x: Tensor, edge_index: Tensor, edge_weight: Tensor | None = None) -> Tensor:
        self_loops = self.normalize and self.add_self_loops
        inputs = isinstance(x, Tensor) and self.match_inputs(x, edge_index, None, self_loops)
        if not inputs or not (edge_weight is None or _is_edge_data(edge_weight, edge_index, x, 1)):
            self.clear_gcn_cache()  # The edges may have changed.
            return super().forward(x, edge_index, edge_weight)
        initialize_lazy((self.lin, x))
        settings = len(x), self.improved, self.add_self_loops, self.flow, x.dtype
        self.fill_gcn_cache(edge_index, edge_weight, *settings)
        if edge_weight is None:
            reduce = "symmetric" if self.normalize else "sum"
            out = ops.convolve(inputs[0], x, self.lin.weight, reduce, add=self.bias)
            return _promote_dtype(out, x if self.normalize else None, self.bias)
        if self.normalize:
            edge_weight = gcn_norm(edge_index, edge_weight, *settings)[1]
        weight = edge_weight.reshape(-1)
        out = ops.aggregate(inputs[0], _apply_linear(self.lin, x), weight=weight, add=self.bias)
        return _promote_dtype(out, edge_weight, self.bias)


class SAGEConv(AcceleratedLayer, pyg.SAGEConv):
    SUPPORTED_REDUCTIONS = ("sum", "mean")
    INLINED_MODULES = ("lin", "lin_l", "lin_r")

    def forward(self, x: Any, edge_index: Tensor, size: Any = None) -> Tensor:
        if (inputs := self.match_inputs(x, edge_index, size)) is None:
            return super().forward(x, edge_index, size)
        graph, source, target = inputs
        if self.project and hasattr(self, "lin"):
            source = _apply_linear(self.lin, source).relu()
        initialize_lazy((self.lin_l, source))
        add = self.lin_l.bias
        if self.root_weight and target is not None:
            initialize_lazy((self.lin_r, target))
            if (root_bias := self.lin_r.bias) is not None:
                add = root_bias if add is None else add + root_bias
            add = linear_small(target, self.lin_r.weight, add)
        weight, reduce = self.lin_l.weight, str(get_reduction(self))
        if graph.num_targets * source.shape[1] <= MAX_SMALL_SIZE:
            out = linear_small(ops.aggregate(graph, source, reduce), weight)
            out = out if add is None else out + cast(add, out.dtype)
        else:
            out = ops.convolve(graph, source, weight, reduce, add=add)
        return normalize(out) if self.normalize else out


class GINConv(AcceleratedLayer, pyg.GINConv):
    def forward(self, x: Any, edge_index: Tensor, size: Any = None) -> Tensor:
        inputs = self.match_inputs(x, edge_index, size)
        if inputs is None or (inputs[2] is not None and inputs[1].shape[1] != inputs[2].shape[1]):
            return super().forward(x, edge_index, size)
        graph, source, target = inputs
        root_term = None if target is None else (1 + self.eps) * target
        return self.nn(_promote_dtype(ops.aggregate(graph, source, add=root_term), root_term))


class _AcceleratedAttention(AcceleratedLayer):
    def match_attention_inputs(
        self, x: Any, edge_index: Any, edge_attr: Any, return_weights: Any, size: Any = None
    ) -> tuple[Graph, Tensor, Any, Tensor | None] | None:
        """Return the result of `match_inputs`, and `edge_attr` extended to added self-loops."""
        if return_weights is not None:
            return None
        self_loops = getattr(self, "add_self_loops", False)
        if (inputs := self.match_inputs(x, edge_index, size, self_loops)) is None:
            return None
        if edge_attr is None:
            return *inputs, None
        graph, source, _ = inputs
        if self.lin_edge is None or self.lin_edge.bias is not None or is_lazy(self.lin_edge):
            return None
        if not _is_edge_data(edge_attr, edge_index, source, self.lin_edge.weight.shape[1]):
            return None
        edge_attr = edge_attr[:, None] if edge_attr.ndim == 1 else edge_attr
        if self_loops:
            num_loops = min(graph.num_nodes, graph.num_targets)
            without_loops = remove_self_loops(edge_index, edge_attr)
            edge_attr = add_self_loops(*without_loops, self.fill_value, num_loops)[1]
        return *inputs, edge_attr

    def split_heads(self, layer: Any, x: Tensor) -> Tensor:
        return _apply_linear(layer, x).view(len(x), self.heads, self.out_channels)

    def attend(
        self, graph: Graph, score: str, query: Tensor, key: Tensor, value: Tensor, edges: Any
    ) -> Tensor:
        tensors = {"query": query, "key": key, "value": value}
        if score == "gatv2":
            tensors["vector"] = self.att[0]
        if edges is not None:
            weight = self.lin_edge.weight
            if score == "additive":
                weight = build_block_diagonal(self.att_edge[0]) @ weight
            tensors |= {"edges": edges, "key_projection": weight}
            if score == "dot":
                tensors["value_projection"] = weight
        slope = getattr(self, "negative_slope", 0.0)
        out = attend(graph, tensors, score, slope, self.dropout * self.training)
        return out.flatten(1) if self.concat else out.mean(1)

    def add_residual_and_bias(self, target: Tensor | None, out: Tensor) -> Tensor:
        out = _promote_dtype(out, self.att if isinstance(self, pyg.GATv2Conv) else self.att_src)
        out = out if self.res is None or target is None else out + _apply_linear(self.res, target)
        return out.clone() if self.bias is None else out + self.bias


class GATConv(_AcceleratedAttention, pyg.GATConv):
    INLINED_MODULES = ("lin", "lin_src", "lin_dst", "lin_edge", "res")

    def forward(
        self,
        x: Any,
        edge_index: Tensor,
        edge_attr: Tensor | None = None,
        size: Any = None,
        return_attention_weights: Any = None,
    ) -> Any:
        edges = None if self.lin_edge is None else edge_attr
        inputs = self.match_attention_inputs(x, edge_index, edges, return_attention_weights, size)
        if inputs is None:
            return super().forward(x, edge_index, edge_attr, size, return_attention_weights)
        graph, source, target, edges = inputs
        initialize_lazy((self.res, target))
        value = self.split_heads(self.lin or self.lin_src, source)
        key = linear_small(value.flatten(1), build_block_diagonal(self.att_src[0]))
        if target is None:
            query = key.new_zeros(graph.num_targets, self.heads)
        else:
            is_shared = target is source and self.lin is not None
            projected = value if is_shared else self.split_heads(self.lin or self.lin_dst, target)
            query = linear_small(projected.flatten(1), build_block_diagonal(self.att_dst[0]))
        out = self.attend(graph, "additive", query, key, value, edges)
        return self.add_residual_and_bias(target, out)


class GATv2Conv(_AcceleratedAttention, pyg.GATv2Conv):
    INLINED_MODULES = ("lin_l", "lin_r", "lin_edge", "res")
    ACCEPTS_MISSING_TARGET = False

    def forward(
        self, x: Any, edge_index: Any, edge_attr: Any = None, return_attention_weights: Any = None
    ) -> Any:
        inputs = self.match_attention_inputs(x, edge_index, edge_attr, return_attention_weights)
        if inputs is None:
            return super().forward(x, edge_index, edge_attr, return_attention_weights)
        graph, source, target, edges = inputs
        initialize_lazy((self.res, target))
        key = self.split_heads(self.lin_l, source)
        is_shared = self.share_weights and isinstance(x, Tensor)
        query = key if is_shared else self.split_heads(self.lin_r, target)
        out = self.attend(graph, "gatv2", query, key, key, edges)
        return self.add_residual_and_bias(target, out)


class TransformerConv(_AcceleratedAttention, pyg.TransformerConv):
    INLINED_MODULES = ("lin_query", "lin_key", "lin_value", "lin_edge", "lin_skip")
    ACCEPTS_MISSING_TARGET = False

    def forward(
        self, x: Any, edge_index: Any, edge_attr: Any = None, return_attention_weights: Any = None
    ) -> Any:
        inputs = self.match_attention_inputs(x, edge_index, edge_attr, return_attention_weights)
        if inputs is None or (edge_attr is None and self.lin_edge is not None):
            return super().forward(x, edge_index, edge_attr, return_attention_weights)
        graph, source, target, edges = inputs
        query = self.split_heads(self.lin_query, target)
        key, value = (self.split_heads(layer, source) for layer in (self.lin_key, self.lin_value))
        out = self.attend(graph, "dot", query, key, value, edges)
        if not self.root_weight:
            return out.clone()  # The caller may change it in place, and the backward pass reads it.
        root_term = _apply_linear(self.lin_skip, target)
        if self.lin_beta is None:
            return out + root_term
        beta = self.lin_beta(torch.cat([out, root_term, out - root_term], 1)).sigmoid()
        return beta * root_term + (1 - beta) * out


ACCELERATED_CLASSES: dict[type, type[AcceleratedLayer]] = {
    cls.__bases__[-1]: cls
    for cls in (GCNConv, SAGEConv, GINConv, GATConv, GATv2Conv, TransformerConv)
}
