"""Link decoders. A link's score is query(zᵤ, relation) · zᵥ, so one matmul scores every v."""

import torch
from torch import Tensor, nn

from khop.ops.arguments import cast, get_compute_dtype
from khop.ops.index_select import select_rows


class Dot(nn.Module):
    """zᵤ · zᵥ, independent of the relation."""

    def __init__(self, dim: int = 0, relations: int = 0) -> None:
        super().__init__()

    def forward(self, source: Tensor, relation: Tensor) -> Tensor:
        """Map source embeddings [links, dim] and relations [links] to queries [links, dim]."""
        return source

    def compute_n3_penalty(self, z: Tensor) -> Tensor:
        """Return Σ |z|³, the N3 regulariser (Lacroix et al., 2018)."""
        return z.abs().pow(3).sum()


class DistMult(Dot):
    """Σ zᵤ wᵣ zᵥ (Yang et al., 2015)."""

    def __init__(self, dim: int, relations: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(relations, dim) / 2)

    def forward(self, source: Tensor, relation: Tensor) -> Tensor:
        return source * select_rows(self.weight, relation)


class ComplEx(DistMult):
    """Re Σ zᵤ wᵣ conj(zᵥ) (Trouillon et al., 2016). Real and imaginary parts alternate."""

    def forward(self, source: Tensor, relation: Tensor) -> Tensor:
        product = _to_complex(source) * select_rows(_to_complex(self.weight), relation)
        return cast(torch.view_as_real(product).flatten(1), torch.result_type(source, self.weight))

    def compute_n3_penalty(self, z: Tensor) -> Tensor:
        squares = z[:, ::2].square() + z[:, 1::2].square()
        return (squares * (squares + 1e-12).sqrt()).sum()


def _to_complex(z: Tensor) -> Tensor:
    """View `z` as complex, upcasting 16-bit input, for which PyTorch has few operators."""
    return torch.view_as_complex(cast(z, get_compute_dtype(z)).contiguous().unflatten(1, (-1, 2)))


DECODERS: dict[str, type[Dot]] = {"dot": Dot, "distmult": DistMult, "complex": ComplEx}
