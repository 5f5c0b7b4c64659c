"""The layer registry and layer adapters. `GNN` and `--model` accept every key of `LAYERS`."""

from collections.abc import Callable
from dataclasses import dataclass
from inspect import signature
from typing import Any

from torch import Tensor, nn

from khop.graph import Graph
from khop.graph.devices import to_device
from khop.nn.dense import Linear
from khop.ops import linear
from khop.ops.edges import average_edge_features
from khop.ops.linear import Features


@dataclass(frozen=True)
class LayerConfig:
    """The sizes of one layer. `hidden` differs from `out_features` only in the output layer."""

    in_features: int
    out_features: int
    hidden: int
    heads: int
    is_output_layer: bool
    edge_features: int
    graph_features: int
    attention_dropout: float
    relations: int
    bases: int | None


@dataclass(frozen=True)
class LayerSpec:
    """A layer's factory, and the properties that model selection and training depend on."""

    build: Callable[[LayerConfig], nn.Module]
    node_cost: int = 1  # Dense matrix products per node, relative to GCN.
    edge_cost: int = 1  # Cost per edge, relative to GCN.
    has_heads: bool = False
    is_residual: bool = False  # Whether the published architecture has residual connections.
    accepts_sparse_input: bool = True  # Whether wide sparse features need no input projection.
    is_local: bool = True
    """If False, it pools over all nodes and also returns edge and graph features."""

    def create_layer(self, config: LayerConfig) -> nn.Module:
        """Call `build`, and add an adapter if the layer's `forward` takes no edge features."""
        layer = self.build(config)
        parameters = signature(layer.forward).parameters.values()
        takes_edges = len(parameters) > 2 or any(x.kind is x.VAR_POSITIONAL for x in parameters)
        return layer if takes_edges else adapt_to_edge_features(layer, config, passes_edges=False)


LAYERS: dict[str, LayerSpec] = {}


class EdgeFeatureAdapter(nn.Module):
    """Adds U × the mean incoming edge feature to a layer whose messages omit edge features."""

    def __init__(self, layer: nn.Module, config: LayerConfig, passes_edges: bool) -> None:
        super().__init__()
        self.layer, self.passes_edges = layer, passes_edges
        self.edge = Linear(config.edge_features, config.out_features, bias=False)

    def forward(self, graph: Graph, h: Features, edges: Tensor) -> Tensor:
        mean = average_edge_features(graph, edges)
        out = self.layer(graph, h, edges) if self.passes_edges else self.layer(graph, h)
        return linear(mean, self.edge.weight, out)


class DirectedConv(nn.Module):
    """The sum of one layer over incoming edges and another over outgoing edges."""

    def __init__(self, incoming: nn.Module, outgoing: nn.Module) -> None:
        super().__init__()
        self.incoming, self.outgoing = incoming, outgoing

    def forward(self, graph: Graph, *inputs: Any) -> Any:
        incoming = call_layer(self.incoming, graph, *inputs)
        outgoing = call_layer(self.outgoing, graph.reversed, *inputs)
        if isinstance(incoming, tuple):
            return tuple(a + b for a, b in zip(incoming, outgoing, strict=True))
        return incoming + outgoing


def call_layer(layer: nn.Module, graph: Graph, h: Features, *extras: Tensor) -> Any:
    """Call `layer`. `extras[0]` has the full graph's edge features, even if `graph` is a block."""
    if extras and not isinstance(layer, DirectedConv):
        device = (h if isinstance(h, Tensor) else next(layer.parameters())).device
        extras = to_device(graph.select_edge_features(extras[0]), device), *extras[1:]
    return layer(graph, h, *extras)


def adapt_to_edge_features(layer: nn.Module, config: LayerConfig, passes_edges: bool) -> nn.Module:
    return EdgeFeatureAdapter(layer, config, passes_edges) if config.edge_features else layer
