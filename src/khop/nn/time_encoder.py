"""The encoding of relative times."""

import torch
from torch import Tensor, nn

from khop.ops import linear

_RESOLUTION_SECONDS = 60
_NUM_OCTAVES = 26  # 2²⁶ minutes are 128 years.


class TimeEncoder(nn.Module):
    """Maps ages in seconds to vectors, by a learned piecewise linear function of the log age.

    Basis function k rises from 0 to 1 as log₂(1 + age / 1 minute) goes from k to k + 1 (Gorishniy
    et al., 2022). The weights start at zero, so the output is constant beyond the octaves seen in
    training. NaN, for a node with no time, gives zeros. A negative age counts as 0, unless `signed`
    adds basis functions for negative ages.
    """

    def __init__(self, out_features: int, signed: bool = False) -> None:
        super().__init__()
        self.signed, self.num_basis = signed, 1 + (1 + signed) * _NUM_OCTAVES
        self.weight = nn.Parameter(torch.zeros(out_features, self.num_basis))

    def forward(self, age: Tensor, add: Tensor | None = None) -> Tensor:
        """Return [..., out_features] for `age` of shape [...], plus `add` in the same pass."""
        return linear(self.expand_basis(age), self.weight, add)

    def expand_basis(self, age: Tensor) -> Tensor:
        """Return [..., num_basis] values from 0 to 1. The first is 1 unless the age is NaN."""
        minutes = (age / _RESOLUTION_SECONDS)[..., None]
        knots = torch.arange(-1, _NUM_OCTAVES, device=age.device)

        def compute_ramps(minutes: Tensor, knots: Tensor) -> Tensor:
            octave = (1 + minutes.clamp(min=0)).log2().nan_to_num(-1, _NUM_OCTAVES)
            return (octave.to(self.weight.dtype) - knots).clamp_(0, 1)

        past = compute_ramps(minutes, knots)
        return torch.cat([past, compute_ramps(-minutes, knots[1:])], -1) if self.signed else past
