"""Graph convolutions. Row v of the adjacency matrix A holds the edges into node v."""

import torch
from torch import Tensor, nn

from khop.graph import Graph
from khop.nn.dense import MLP, Linear, check_edge_features, init_glorot
from khop.nn.registry import LAYERS, LayerConfig, LayerSpec
from khop.ops import convolve, relate, sum_rectified
from khop.ops.linear import Features, to_dense

_GCN_NORMS = {"symmetric": "symmetric", "mean": "mean", "none": "sum"}


class GCN(nn.Module):
    """H' = D^-½ (A + I) D^-½ H Wᵀ + b (Kipf & Welling, 2017).

    `norm="mean"` uses D⁻¹ (A + I) instead, and `norm="none"` A + I. `self_loops=False` drops I.
    """

    def __init__(
        self, in_features: int, out_features: int, norm: str = "symmetric", self_loops: bool = True
    ) -> None:
        super().__init__()
        if norm not in _GCN_NORMS:
            raise ValueError(f"norm must be one of {tuple(_GCN_NORMS)}, not {norm!r}.")
        self.reduce, self.self_loops = _GCN_NORMS[norm], self_loops
        self.weight = init_glorot(out_features, in_features)
        self.bias = nn.Parameter(torch.zeros(out_features))

    def forward(self, graph: Graph, h: Features) -> Tensor:
        weight, bias = self.weight, self.bias
        return convolve(graph, h, weight, self.reduce, self_loops=self.self_loops, add=bias)


class SAGE(nn.Module):
    """H' = D⁻¹ A H Wᵀ + H Bᵀ + b (Hamilton et al., 2017). `reduce` is "mean", "sum" or "max"."""

    def __init__(self, in_features: int, out_features: int, reduce: str = "mean") -> None:
        super().__init__()
        self.reduce = reduce
        self.neighbours = Linear(in_features, out_features, bias=False)
        self.own = Linear(in_features, out_features)

    def forward(self, graph: Graph, h: Features) -> Tensor:
        return convolve(graph, h, self.neighbours.weight, self.reduce, add=self.own(graph.own(h)))


class GIN(nn.Module):
    """H' = MLP((1 + ε) H + A H) (Xu et al., 2019).

    With edge features, the message of u is ReLU(hᵤ + U e) (Hu et al., 2020). ε is 0 unless
    `learn_epsilon` is set. The MLP's hidden width is `hidden`, by default `out_features`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        edge_features: int = 0,
        *,
        hidden: int | None = None,
        learn_epsilon: bool = False,
    ) -> None:
        super().__init__()
        self.mlp = MLP(in_features, hidden or out_features, out_features)
        self.edge = Linear(edge_features, in_features) if edge_features else None
        self.epsilon = nn.Parameter(torch.zeros(())) if learn_epsilon else None

    def forward(self, graph: Graph, h: Features, edges: Tensor | None = None) -> Tensor:
        mlp, edge = self.mlp, self.edge
        check_edge_features(self, edge is not None, edges)
        root_scale = 1.0 if self.epsilon is None else 1 + self.epsilon
        if edge is None or edges is None:
            hidden = convolve(graph, h, mlp.first.weight, own=root_scale, add=mlp.first.bias)
            return mlp.forward_from_hidden(hidden)
        return mlp(sum_rectified(graph, to_dense(h), edges, edge.weight, edge.bias, root_scale))


class Relational(nn.Module):
    """h'ᵥ = Σᵣ Σ over neighbours u by relation r of Wᵣ hᵤ, + B hᵥ + b (Schlichtkrull et al., 2018).

    `reduce="mean"` averages within each relation. With `bases`, each Wᵣ is a learned linear
    combination of that many basis matrices. On `khop.grid` this is a convolution.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        relations: int,
        bases: int | None = None,
        reduce: str = "sum",
    ) -> None:
        super().__init__()
        self.reduce = reduce
        self.weight = init_glorot(bases or relations, in_features, out_features)
        self.mixture = init_glorot(relations, bases) if bases else None
        self.own = Linear(in_features, out_features)

    def forward(self, graph: Graph, h: Features) -> Tensor:
        weight = self.weight
        if self.mixture is not None:
            weight = torch.tensordot(self.mixture, weight, 1)
        return relate(graph, to_dense(h), weight, self.reduce, add=self.own(graph.own(h)))


def _build_gin(config: LayerConfig) -> nn.Module:
    return GIN(config.in_features, config.out_features, config.edge_features, hidden=config.hidden)


def _build_relational(config: LayerConfig) -> nn.Module:
    widths = config.in_features, config.out_features
    return Relational(*widths, config.relations, config.bases, "mean")


LAYERS["gcn"] = LayerSpec(lambda config: GCN(config.in_features, config.out_features))
LAYERS["sage"] = LayerSpec(lambda config: SAGE(config.in_features, config.out_features), 2)
LAYERS["gin"] = LayerSpec(_build_gin, 2, is_residual=True, accepts_sparse_input=False)
LAYERS["relational"] = LayerSpec(_build_relational, 4, 2, accepts_sparse_input=False)
