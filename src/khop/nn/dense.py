"""Row-wise layers, weight initialisation and argument checks."""

import torch
from torch import Tensor, nn

from khop.ops import activate, linear
from khop.ops.linear import Features


def init_glorot(*shape: int) -> nn.Parameter:
    """Return a Glorot uniform parameter. The last two entries of `shape` are the fans."""
    bound = (6 / (shape[-1] + shape[-2])) ** 0.5
    return nn.Parameter(torch.empty(shape).uniform_(-bound, bound))


def build_block_diagonal(vectors: Tensor) -> Tensor:
    """Return `torch.block_diag(*vectors)` for [heads, d] `vectors`, in a single copy."""
    return torch.diag_embed(vectors.T, dim1=0, dim2=1).flatten(1)


class Linear(nn.Linear):
    """`torch.nn.Linear` implemented with `ops.linear`, which also accepts a `SparseMatrix`."""

    def forward(self, h: Features) -> Tensor:
        return linear(h, self.weight, self.bias)


class MLP(nn.Module):
    """A two-layer perceptron: Linear, ReLU, dropout, Linear."""

    def __init__(
        self, in_features: int, hidden: int, out_features: int, dropout: float = 0.0
    ) -> None:
        super().__init__()
        self.first, self.second = Linear(in_features, hidden), Linear(hidden, out_features)
        self.dropout = dropout

    def forward(self, h: Features) -> Tensor:
        return self.forward_from_hidden(self.first(h))

    def forward_from_hidden(self, hidden: Tensor) -> Tensor:
        """Return the output for `hidden = first(h)`, which some layers compute themselves."""
        return self.second(activate(hidden, dropout=self.dropout * self.training))


def check_edge_features(layer: nn.Module, expected: bool, edges: Tensor | None) -> None:
    """Raise unless `edges` is passed exactly when the layer was built with edge features."""
    if expected != (edges is not None):
        built, called = ("with", "without") if expected else ("without", "with")
        name = type(layer).__name__
        raise ValueError(f"This {name} was built {built} edge_features but called {called} edges.")
