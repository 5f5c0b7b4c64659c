"""Attention with a pair representation, which is updated together with the node features."""

import torch
from torch import Tensor, nn

from khop.graph import Graph
from khop.nn.attention import DotAttention
from khop.nn.dense import MLP, Linear
from khop.ops import activate, attend, to_edges
from khop.ops.arguments import check_shape


class PairAttention(nn.Module):
    """One block modelled on AlphaFold's Evoformer (Jumper et al., 2021).

        hᵢ  += O Σⱼ softmaxⱼ(qᵢ · kⱼ / √d + B zᵢⱼ) vⱼ,   then hᵢ += MLP(hᵢ)
        zᵢⱼ += L hᵢ ⊙ R hⱼ
        zᵢⱼ += TriangleMultiplication(z)ᵢⱼ,              then zᵢⱼ += MLP(zᵢⱼ)

    Each term reads normalised inputs. The graph is a `khop.complete`, and `pairs` has a row for
    each of its edges j → i. Returns (h', z'). Without `update_pairs`, z only biases attention.
    Time is cubic in the number of nodes of a graph.
    """

    def __init__(
        self, features: int, pair_features: int, heads: int = 1, *, update_pairs: bool = True
    ) -> None:
        super().__init__()
        self.attention = DotAttention(features, features, heads)
        self.bias = Linear(pair_features, heads, bias=False)
        self.output, self.mlp = Linear(features, features), MLP(features, 2 * features, features)
        self.norms = nn.ModuleList(map(nn.LayerNorm, (features, features, pair_features)))
        self.update = _PairUpdate(features, pair_features) if update_pairs else None

    def forward(self, graph: Graph, h: Tensor, pairs: Tensor) -> tuple[Tensor, Tensor]:
        if not graph.is_complete:
            raise ValueError("PairAttention requires a complete graph. Pass khop.complete(sizes).")
        check_shape("pairs", pairs, (graph.num_edges, self.bias.in_features))
        query, key, value = self.attention.project_qkv(graph, _apply_norm(h, self.norms[0]))
        bias = self.bias(_apply_norm(pairs, self.norms[2]))
        h = h + self.output(attend(graph, query, key, value, bias=bias).flatten(1))
        h = h + self.mlp(_apply_norm(h, self.norms[1]))
        return h, pairs if self.update is None else self.update(graph, h, pairs)


class _PairUpdate(nn.Module):
    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.left, self.right = Linear(features, width), Linear(features, width)
        self.triangles, self.mlp = TriangleMultiplication(width), MLP(width, 2 * width, width)
        self.norms = nn.ModuleList(map(nn.LayerNorm, (features, width, width)))

    def forward(self, graph: Graph, h: Tensor, z: Tensor) -> Tensor:
        h = _apply_norm(h, self.norms[0])
        z = z + to_edges(graph, at_target=self.left(h)) * to_edges(graph, self.right(h))
        z = z + self.triangles(graph, _apply_norm(z, self.norms[1]))
        return z + self.mlp(_apply_norm(z, self.norms[2]))


class TriangleMultiplication(nn.Module):
    """σ(G zᵢⱼ) ⊙ W norm(Σₖ aᵢₖ ⊙ bⱼₖ, Σₖ cₖᵢ ⊙ dₖⱼ), where a to d are gated linear maps of z.

    These are AlphaFold's triangular multiplicative updates, for outgoing and for incoming edges.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        hidden = 2 * -(-width // 2)
        self.sides, self.gate = Linear(width, 4 * hidden), Linear(width, width)
        self.norm, self.output = nn.LayerNorm(hidden), Linear(hidden, width)

    def forward(self, graph: Graph, z: Tensor) -> Tensor:
        projected, sums = nn.functional.glu(self.sides(z)), []
        # Consecutive graphs of equal size share one batched matmul, so no padding is needed.
        sizes, counts = graph._sizes.unique_consecutive(return_counts=True)
        groups = projected.split((counts * sizes**2).tolist())
        for group, size, count in zip(groups, sizes.tolist(), counts.tolist(), strict=True):
            a, b, c, d = group.T.reshape(4, group.shape[1] // 4, count, size, size).contiguous()
            sums.append(torch.cat([a @ b.mT, c.mT @ d]).flatten(1).T)
        total = torch.cat(sums) if sums else z.new_zeros(0, self.output.in_features)
        return self.gate(z).sigmoid() * self.output(_apply_norm(total, self.norm))


def _apply_norm(h: Tensor, norm: nn.Module) -> Tensor:
    assert isinstance(norm, nn.LayerNorm)
    return activate(h, None, norm=norm)
