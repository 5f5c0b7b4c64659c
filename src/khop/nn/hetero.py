"""Layers for a `HeteroGraph`. They take and return a dictionary from node type to features.

A sampled batch has few edges of each type, so a layer runs one sparse operator for all edge types
whose sources have the same width, and its matmuls only on target nodes.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from khop.graph import Graph
from khop.graph.hetero import EdgeType, HeteroGraph, StackLayout, check_edge_type
from khop.nn.dense import Linear
from khop.ops import aggregate, attend, convolve, linear
from khop.ops.arguments import check_shape
from khop.ops.linear import Features, linear_small

Widths = int | Mapping[str, int]
# With more edges per edge type, copying the features costs more than an operator call per type.
_MAX_STACKED_EDGES_PER_TYPE = 8192


class HeteroLinear(nn.Module):
    """A linear map for each node type. `out_features` is one width, or one for each type."""

    def __init__(self, in_features: Mapping[str, int], out_features: Widths) -> None:
        super().__init__()
        # Not a ModuleDict, whose keys cannot contain dots or be names such as "items".
        self.type_index = {name: index for index, name in enumerate(in_features)}
        widths = _expand_widths(out_features, in_features)
        self.linears = nn.ModuleList(Linear(in_features[name], widths[name]) for name in widths)

    def forward(self, h: Mapping[str, Features]) -> dict[str, Tensor]:
        if unknown := [name for name in h if name not in self.type_index]:
            raise ValueError(f"h has the node type {unknown[0]!r}, which is not in in_features.")
        return {name: linear_small(rows, *self.get_parameters(name)) for name, rows in h.items()}

    def get_parameters(self, node_type: str) -> tuple[Tensor, Tensor]:
        """Return the weight and the bias of `node_type`."""
        layer: Any = self.linears[self.type_index[node_type]]
        return layer.weight, layer.bias


class _HeteroLayer(nn.Module):
    """Concatenates a node's aggregate of each incoming edge type and its own features, and
    multiplies them by its type's matrix [W₁ … W_R B]. The blocks are stably sorted by width.
    """

    def __init__(
        self,
        in_widths: Widths,
        out_widths: Widths,
        node_types: Iterable[str],
        edge_types: Iterable[EdgeType],
    ) -> None:
        super().__init__()
        names, keys = list(node_types), list(dict.fromkeys(map(check_edge_type, edge_types)))
        self.incoming = {name: [key for key in keys if key[2] == name] for name in names}
        sources = [key[0] for key in keys if key[2] in self.incoming]
        self.in_widths = _expand_widths(in_widths, [*names, *sources])
        self.layouts: dict[int, StackLayout] = {}
        self.block_widths: dict[str, dict[int, int]] = {name: {} for name in names}
        for width in sorted(set(self.in_widths.values())):
            layout = []
            for name, incoming in self.incoming.items():
                slots: list[EdgeType | None] = [
                    k for k in incoming if self.in_widths[k[0]] == width
                ]
                if slots := slots + [None] * (self.in_widths[name] == width):
                    layout.append((name, tuple(slots)))
                    self.block_widths[name][width] = len(slots) * width
            self.layouts[width] = tuple(layout)
        self.total_widths = {name: sum(x.values()) for name, x in self.block_widths.items()}
        self.output = HeteroLinear(self.total_widths, out_widths)

    def forward(self, graph: HeteroGraph, h: Mapping[str, Tensor]) -> dict[str, Tensor]:
        graph.check_incoming_types(self.incoming)
        return self.update_nodes(graph, h, [x for x in self.incoming if x in graph.num_targets])

    def update_nodes(
        self, graph: HeteroGraph, h: Mapping[str, Tensor], names: list[str]
    ) -> dict[str, Tensor]:
        queries = self.project_queries(graph, h, names)
        blocks: dict[str, list[Tensor]] = {name: [] for name in names}
        for width, layout in self.layouts.items():
            stacked, source_types, row_counts = graph.stack_edge_types(layout)
            if not row_counts:
                continue
            sources = _concatenate([self.get_features(graph, h, name) for name in source_types], 0)
            query = [queries[name][width] for name in row_counts if queries]
            rows = self.aggregate_rows(stacked, sources, query).split([*row_counts.values()])
            for name, chunk in zip(row_counts, rows, strict=True):
                blocks[name].append(chunk.view(-1, self.block_widths[name][width]))
        return self.output({name: _concatenate(chunks, 1) for name, chunks in blocks.items()})

    def get_features(self, graph: HeteroGraph, h: Mapping[str, Tensor], name: str) -> Tensor:
        shape = graph.num_nodes.get(name, 0), self.in_widths[name]
        if name in h:
            check_shape(f"h[{name!r}]", h[name], shape)
            return h[name]
        if shape[0]:
            raise ValueError(f"h has no features for the node type {name!r}.")
        return next(self.parameters()).new_empty(shape)

    def get_target_features(self, graph: HeteroGraph, h: Mapping[str, Tensor], name: str) -> Tensor:
        rows, count = self.get_features(graph, h, name), graph.num_targets[name]
        return rows if count == graph.num_nodes[name] else rows[:count]

    def project_queries(
        self, graph: HeteroGraph, h: Mapping[str, Tensor], names: list[str]
    ) -> dict[str, dict[int, Tensor]]:
        """Return any attention queries, as rows of the stacked graphs, by target type and width."""
        return {}

    def aggregate_rows(self, stacked: Graph, sources: Tensor, queries: list[Tensor]) -> Tensor:
        raise NotImplementedError


class HeteroSAGE(_HeteroLayer):
    """h'ᵥ = Σᵣ Wᵣ mean(hᵤ over the neighbours u by edge type r) + B hᵥ + b.

    B and b depend on the type of v. The layer has outputs and parameters only for `node_types`.
    A width is one number, or one for each node type. `reduce` is "mean", "sum" or "max".
    """

    def __init__(
        self,
        in_features: Widths,
        out_features: Widths,
        node_types: Iterable[str],
        edge_types: Iterable[EdgeType],
        reduce: str = "mean",
    ) -> None:
        if reduce not in ("mean", "sum", "max"):
            raise ValueError(f"reduce must be 'mean', 'sum' or 'max', not {reduce!r}.")
        super().__init__(in_features, out_features, node_types, edge_types)
        self.reduce = reduce

    def aggregate_rows(self, stacked: Graph, sources: Tensor, queries: list[Tensor]) -> Tensor:
        return aggregate(stacked, sources, self.reduce)

    def update_nodes(
        self, graph: HeteroGraph, h: Mapping[str, Tensor], names: list[str]
    ) -> dict[str, Tensor]:
        counts = graph.num_edges
        sizes = [counts.get(key, 0) for name in names for key in self.incoming[name]]
        if sum(sizes) <= _MAX_STACKED_EDGES_PER_TYPE * len(sizes):
            return super().update_nodes(graph, h, names)
        return {name: self._convolve_each_type(graph, h, name) for name in names}

    def _convolve_each_type(self, graph: HeteroGraph, h: Mapping[str, Tensor], name: str) -> Tensor:
        layouts = {n: dict(layout).get(name, ()) for n, layout in self.layouts.items()}
        widths = {slot: width for width, slots in layouts.items() for slot in slots}
        weight, bias = self.output.get_parameters(name)
        weights = dict(zip(widths, weight.split([*widths.values()], 1), strict=True))
        out = linear(self.get_target_features(graph, h, name), weights[None], bias)
        for key in filter(graph.num_edges.get, self.incoming[name]):
            sources = self.get_features(graph, h, key[0])
            out = convolve(graph[key], sources, weights[key], self.reduce, add=out)
        return out


class HeteroAttention(_HeteroLayer):
    """h'ᵥ = Σᵣ Wᵣ Σᵤ αᵥᵣᵤ hᵤ + B hᵥ + b, αᵥᵣ = softmax((Qᵣ hᵥ + qᵣ) · hᵤ / √d).

    Each edge type r has its own softmax, and each head reads d = in_features / heads columns of
    hᵤ. Qᵣ and Wᵣ include the usual key and value projections, so no matmul runs on the neighbours.
    Q and q start at zero, where the layer equals `HeteroSAGE`.
    """

    def __init__(
        self,
        in_features: Widths,
        out_features: Widths,
        node_types: Iterable[str],
        edge_types: Iterable[EdgeType],
        heads: int = 1,
    ) -> None:
        super().__init__(in_features, out_features, node_types, edge_types)
        if heads < 1 or any(width % heads for width in self.layouts):
            raise ValueError(f"in_features={in_features} is not divisible by heads={heads}.")
        self.heads = heads
        # The query of a node's own features has no effect, since its softmax has one term.
        widths = {name: self.in_widths[name] for name in self.incoming}
        self.query = HeteroLinear(widths, self.total_widths)
        for parameter in self.query.parameters():
            nn.init.zeros_(parameter)

    def project_queries(
        self, graph: HeteroGraph, h: Mapping[str, Tensor], names: list[str]
    ) -> dict[str, dict[int, Tensor]]:
        targets = {name: self.get_target_features(graph, h, name) for name in names}
        queries = {}
        for name, query in self.query(targets).items():
            widths = self.block_widths[name]
            blocks = query.split([*widths.values()], 1) if len(widths) > 1 else [query]
            queries[name] = {n: x.reshape(-1, n) for n, x in zip(widths, blocks, strict=True)}
        return queries

    def aggregate_rows(self, stacked: Graph, sources: Tensor, queries: list[Tensor]) -> Tensor:
        query, key = (x.unflatten(1, (self.heads, -1)) for x in (_concatenate(queries, 0), sources))
        return attend(stacked, query, key, key).flatten(1)


def _expand_widths(widths: Widths, node_types: Iterable[str]) -> dict[str, int]:
    if not isinstance(widths, Mapping):
        return dict.fromkeys(node_types, widths)
    if missing := [name for name in node_types if name not in widths]:
        raise ValueError(
            f"The widths {dict(widths)} have no entry for the node type {missing[0]!r}."
        )
    return {name: widths[name] for name in node_types}


def _concatenate(tensors: list[Tensor], dim: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, dim)
