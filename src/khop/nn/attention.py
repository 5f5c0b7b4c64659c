"""Attention layers. `out_features` is the total width of all heads."""

from functools import partial
from itertools import pairwise, starmap
from typing import Any

import torch
from torch import Tensor, nn

from khop.graph import Graph
from khop.nn.dense import MLP, Linear, build_block_diagonal, check_edge_features, init_glorot
from khop.nn.registry import LAYERS, LayerConfig, LayerSpec, adapt_to_edge_features
from khop.ops import activate, aggregate, attend, linear
from khop.ops.arguments import check_shape
from khop.ops.linear import Features, to_dense

_MIN_PROBABILITY = 1e-30  # Keeps 0 log 0, and its gradient, finite.


class _MultiHeadAttention(nn.Module):
    """Holds the shape [heads, head width], the attention dropout and the edge projection U."""

    def __init__(self, out_features: int, heads: int, edge_features: int, dropout: float) -> None:
        super().__init__()
        if heads < 1 or out_features % heads:
            raise ValueError(f"out_features={out_features} is not divisible by heads={heads}.")
        self.shape, self.dropout = (heads, out_features // heads), dropout
        self.edge = init_glorot(out_features, edge_features) if edge_features else None

    def split_heads(self, h: Tensor) -> Tensor:
        return h.unflatten(1, self.shape)

    def attend(self, graph: Graph, edges: Tensor | None, *inputs: Any, **options: Any) -> Tensor:
        check_edge_features(self, self.edge is not None, edges)
        dropout = self.dropout * self.training
        return attend(graph, *inputs, edges=edges, dropout=dropout, **options).flatten(1)


class GAT(_MultiHeadAttention):
    """h'ᵥ = Σᵤ αᵥᵤ W hᵤ + b, αᵥ = softmax(LeakyReLU(a · W hᵥ + a' · W hᵤ + a'' · U e)).

    The softmax is over the neighbours of v and v itself (Veličković et al., 2018).
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        heads: int = 1,
        edge_features: int = 0,
        dropout: float = 0.0,
        self_loops: bool = True,
    ) -> None:
        super().__init__(out_features, heads, edge_features, dropout)
        self.self_loops = self_loops
        self.weight = init_glorot(out_features, in_features)
        self.at_target, self.at_source = init_glorot(*self.shape), init_glorot(*self.shape)
        self.at_edge: Any = init_glorot(*self.shape) if edge_features else None
        self.bias = nn.Parameter(torch.zeros(out_features))

    def forward(self, graph: Graph, h: Features, edges: Tensor | None = None) -> Tensor:
        z = linear(h, self.weight)
        # One row per head and endpoint, so that one matmul computes every term a · z.
        vectors = torch.cat([build_block_diagonal(x) for x in (self.at_target, self.at_source)])
        query, key = linear(z, vectors).chunk(2, dim=1)
        projection = None if self.edge is None else build_block_diagonal(self.at_edge) @ self.edge
        options = {"key_projection": projection, "self_loops": self.self_loops}
        out = self.attend(graph, edges, query, key, self.split_heads(z), "additive", **options)
        return activate(out, None, bias=self.bias)


class GATv2(_MultiHeadAttention):
    """h'ᵥ = Σᵤ αᵥᵤ W hᵤ + b, αᵥ = softmax(a · LeakyReLU(W' hᵥ + W hᵤ + U e)).

    Unlike in GAT, the ranking of the neighbours can depend on v (Brody et al., 2022).
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        heads: int = 1,
        edge_features: int = 0,
        dropout: float = 0.0,
        self_loops: bool = True,
    ) -> None:
        super().__init__(out_features, heads, edge_features, dropout)
        self.self_loops = self_loops
        self.query, self.key = Linear(in_features, out_features), Linear(in_features, out_features)
        self.vector = init_glorot(*self.shape)
        self.bias = nn.Parameter(torch.zeros(out_features))

    def forward(self, graph: Graph, h: Features, edges: Tensor | None = None) -> Tensor:
        query, key = self.split_heads(self.query(graph.own(h))), self.split_heads(self.key(h))
        options = {"key_projection": self.edge, "self_loops": self.self_loops}
        out = self.attend(graph, edges, query, key, key, "gatv2", vector=self.vector, **options)
        return activate(out, None, bias=self.bias)


class DotAttention(_MultiHeadAttention):
    """h'ᵥ = Σᵤ αᵥᵤ (V hᵤ + U e), αᵥ = softmax(Q hᵥ · (K hᵤ + U e) / √d) (Shi et al., 2021)."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        heads: int = 1,
        edge_features: int = 0,
        dropout: float = 0.0,
    ) -> None:
        super().__init__(out_features, heads, edge_features, dropout)
        self.query, self.key, self.value = (Linear(in_features, out_features) for _ in range(3))

    def forward(self, graph: Graph, h: Features, edges: Tensor | None = None) -> Tensor:
        options = {"key_projection": self.edge, "value_projection": self.edge}
        return self.attend(graph, edges, *self.project_qkv(graph, h), "dot", **options)

    def forward_with_attention_weights(self, graph: Graph, h: Tensor) -> tuple[Tensor, Tensor]:
        """Return the output without attention dropout, and α as [edges, heads]."""
        check_edge_features(self, self.edge is not None, None)
        query, key, value = self.project_qkv(graph, h)
        out, weights = attend(graph, query, key, value, return_weights=True)
        return out.flatten(1), weights

    def project_qkv(self, graph: Graph, h: Features) -> list[Tensor]:
        projections = self.query(graph.own(h)), self.key(h), self.value(h)
        return [self.split_heads(projection) for projection in projections]


class GraphTransformer(nn.Module):
    """Z = norm(H + O · DotAttention(H)), H' = norm(Z + MLP(Z)) (Dwivedi & Bresson, 2021).

    On `khop.complete` this is `torch.nn.TransformerEncoderLayer`. If the widths differ, H is first
    projected to `out_features`. The MLP's hidden width is `feed_forward`, by default twice that.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        heads: int = 1,
        edge_features: int = 0,
        dropout: float = 0.0,
        feed_forward: int | None = None,
    ) -> None:
        super().__init__()
        width, self.dropout = out_features, dropout
        self.resize = Linear(in_features, width) if in_features != width else None
        self.attention = DotAttention(width, width, heads, edge_features, dropout)
        self.output = Linear(width, width)
        self.mlp = MLP(width, feed_forward or 2 * width, width, dropout)
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, graph: Graph, h: Features, edges: Tensor | None = None) -> Tensor:
        z = to_dense(h) if self.resize is None else self.resize(h)
        return self.update_nodes(graph.own(z), self.attention(graph, z, edges))

    def update_nodes(self, h: Tensor, attended: Tensor) -> Tensor:
        """Apply the output projection and the MLP to `attended`, the result of attention on `h`."""
        z = self._add_and_norm(h, self.output(attended), self.first_norm)
        return self._add_and_norm(z, self.mlp(z), self.second_norm)

    def _add_and_norm(self, h: Tensor, update: Tensor, norm: nn.LayerNorm) -> Tensor:
        total = activate(update, None, dropout=self.dropout * self.training, residual=h)
        return activate(total, None, norm=norm)


class GCT(nn.Module):
    """The Graph Convolutional Transformer (Choi et al., 2020): `depth` Transformer layers, of which
    the first uses a prior P as its attention weights.

    The edges are the attention mask: a node attends to its in-neighbours, so give each a self-loop.
    Returns the node embeddings, the attention weights as [depth, edges, heads], and a loss term:
    the mean over nodes, heads and later layers of KL(previous attention ‖ attention).
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        depth: int = 3,
        heads: int = 1,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        if depth < 1:
            raise ValueError(f"depth must be at least 1, not {depth}.")
        self.lead_in = Linear(in_features, out_features)
        width = out_features
        layers = [GraphTransformer(width, width, heads, dropout=dropout) for _ in range(depth)]
        del layers[0].attention.query, layers[0].attention.key
        self.layers: Any = nn.ModuleList(layers)
        self.heads = heads

    def forward(self, graph: Graph, h: Features, prior: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """`prior` has shape [edges], and should sum to 1 over the incoming edges of each node."""
        check_shape("prior", prior, (graph.num_edges,))
        first, *later = self.layers
        z = self.lead_in(h)
        z = first.update_nodes(z, aggregate(graph, first.attention.value(z), weight=prior))
        attention = [prior[:, None].expand(-1, self.heads)]
        for layer in later:
            attended, weights = layer.attention.forward_with_attention_weights(graph, z)
            z = layer.update_nodes(z, attended)
            attention.append(weights)
        divergence = sum(starmap(_compute_kl_divergence, pairwise(attention)), z.new_zeros(()))
        term_count = max(graph.num_nodes * self.heads * len(later), 1)
        return z, torch.stack(attention), divergence / term_count


def _compute_kl_divergence(p: Tensor, q: Tensor) -> Tensor:
    return (p * (p.clamp(min=_MIN_PROBABILITY).log() - q.clamp(min=_MIN_PROBABILITY).log())).sum()


class LinearReadoutAdapter(nn.Module):
    """Adds a linear map after a layer that ends in LayerNorm and so cannot output logits."""

    def __init__(self, layer: nn.Module, config: LayerConfig) -> None:
        super().__init__()
        self.layer, self.readout = layer, Linear(config.hidden, config.out_features)

    def forward(self, graph: Graph, h: Features, edges: Tensor | None = None) -> Tensor:
        return self.readout(self.layer(graph, h, edges))


def _build_attention(layer_class: type[nn.Module], config: LayerConfig) -> nn.Module:
    widths = config.in_features, config.out_features
    layer = layer_class(*widths, config.heads, config.edge_features, config.attention_dropout)
    if layer_class is DotAttention:  # Its messages include the edge features.
        return layer
    return adapt_to_edge_features(layer, config, passes_edges=True)


def _build_transformer(config: LayerConfig) -> nn.Module:
    widths = config.in_features, config.hidden
    layer = GraphTransformer(*widths, config.heads, config.edge_features, config.attention_dropout)
    return LinearReadoutAdapter(layer, config) if config.is_output_layer else layer


LAYERS["gat"] = LayerSpec(partial(_build_attention, GAT), 1, 5, has_heads=True)
LAYERS["gatv2"] = LayerSpec(partial(_build_attention, GATv2), 2, 7, has_heads=True)
LAYERS["dot"] = LayerSpec(partial(_build_attention, DotAttention), 3, 7, has_heads=True)
LAYERS["transformer"] = LayerSpec(_build_transformer, 8, 7, has_heads=True, is_residual=True)
