"""Modules for both DGL and PyG: a layer stack, and layers faster than the built-in ones."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout

from benchmarks.graphs import DROPOUT, HEADS, NUM_RELATIONS

MODELS_WITH_SELF_LOOPS = {"gcn", "gat", "gatv2"}


class LayerShape(NamedTuple):
    in_features: int
    out_features: int
    hidden: int  # The hidden size of the layer's MLPs.
    heads: int
    is_first: bool

    @property
    def attention_sizes(self) -> tuple[int, int, int]:
        return self.in_features, self.out_features // self.heads, self.heads


def get_layer_shapes(widths: Sequence[int]) -> list[LayerShape]:
    """Return the shape of each layer for `widths`.

    As in `khop.nn.GNN`, the last layer has one head, and its hidden size equals its input size.
    """
    *inner_pairs, (last_in, last_out) = pairwise(widths)
    layers = [LayerShape(i, o, o, HEADS, index == 0) for index, (i, o) in enumerate(inner_pairs)]
    return [*layers, LayerShape(last_in, last_out, last_in, 1, not inner_pairs)]


class LayerStack(nn.Module):
    """Layers with ReLU and dropout between them. Extra outputs go to the next layer."""

    def __init__(self, create_layer: Callable, call_layer: Callable, widths: Sequence[int]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(map(create_layer, get_layer_shapes(widths)))
        self.call_layer = call_layer

    def forward(self, graph: object, h: Tensor) -> Tensor:
        extra_outputs: list[Tensor] = []
        for layer in self.layers:
            result = self.call_layer(layer, graph, h, *extra_outputs)
            h, *extra_outputs = result if isinstance(result, tuple) else [result.flatten(1)]
            if layer is not self.layers[-1]:
                h = dropout(h.relu_(), DROPOUT, self.training)
        return h


def create_mlp(in_features: int, hidden: int, out_features: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(in_features, hidden), nn.ReLU(True), nn.Linear(hidden, out_features)
    )


class Relational(nn.Module):
    """An R-GCN layer with one SpMM per relation. The built-in layers compute per-edge messages."""

    def __init__(self, shape: LayerShape, mean: Callable) -> None:
        super().__init__()
        sizes = shape.in_features, shape.out_features
        self.mean, self.root = mean, nn.Linear(*sizes)
        self.is_narrowing = shape.out_features < shape.in_features
        self.linears = nn.ModuleList(nn.Linear(*sizes, bias=False) for _ in range(NUM_RELATIONS))

    def forward(self, graphs: Sequence[object], h: Tensor) -> Tensor:
        out = self.root(h)
        for graph, linear in zip(graphs, self.linears, strict=True):
            out += self.mean(graph, linear(h)) if self.is_narrowing else linear(self.mean(graph, h))
        return out


class GraphNetwork(nn.Module):
    """A graph network block that projects node features before it gathers them per edge."""

    def __init__(self, shape: LayerShape, to_edges: Callable, to_nodes: Callable) -> None:
        super().__init__()
        in_features, out_features, hidden, _, is_first = shape
        extra_features = 0 if is_first else in_features
        self.to_edges, self.to_nodes = to_edges, to_nodes
        self.lin_source = nn.Linear(in_features, hidden, bias=False)
        self.lin_target = nn.Linear(in_features, hidden)
        self.edge_weight = nn.Parameter(torch.randn(extra_features, hidden) / in_features**0.5)
        self.edge_output = nn.Linear(hidden, out_features)
        self.lin_node = nn.Linear(in_features, hidden)
        self.lin_incoming = nn.Linear(out_features, hidden, bias=False)
        self.node_output = nn.Linear(hidden, out_features)
        self.graph_weight = nn.Parameter(torch.randn(2, hidden, extra_features) / in_features**0.5)
        self.graph = create_mlp(2 * out_features + extra_features, hidden, out_features)

    def forward(
        self,
        graph: object,
        h: Tensor,
        edges: Tensor | None = None,
        graph_features: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        graph_features = h.new_empty(0) if graph_features is None else graph_features
        edge_bias, node_bias = self.graph_weight @ graph_features
        hidden = self.to_edges(graph, self.lin_source(h), self.lin_target(h).add_(edge_bias))
        if edges is not None:
            hidden.addmm_(edges, self.edge_weight)
        edges = self.edge_output(hidden.relu_())
        incoming = self.to_nodes(graph, edges)
        hidden = self.lin_node(h).add_(self.lin_incoming(incoming)).add_(node_bias)
        nodes = self.node_output(hidden.relu_())
        pooled = torch.cat([nodes.mean(0), incoming.sum(0) / len(edges), graph_features])
        return nodes, edges, self.graph(pooled)
