import pytest
import torch
from torch.testing import assert_close

from khop import Graph, nn

MASK = torch.tensor([[1, 1, 1, 0], [1, 1, 0, 0], [0, 1, 1, 1], [0, 0, 0, 1]]).bool()
PRIOR = torch.tensor([[0.5, 0.5, 0, 0], [0.2, 0.8, 0, 0], [0, 0.1, 0.6, 0.3], [0, 0, 0, 1]])


def compute_dense_reference(gct, h):
    """Compute the GCT outputs with dense [heads, nodes, nodes] attention matrices."""
    z, attention, divergences = gct.lead_in(h), [PRIOR.double().expand(gct.heads, 4, 4)], []
    for layer in gct.layers:

        def split_heads(projection, z=z):
            return projection(z).view(4, gct.heads, -1).transpose(0, 1)

        projections = layer.attention
        if layer is not gct.layers[0]:
            scores = (
                split_heads(projections.query)
                @ split_heads(projections.key).mT
                / projections.shape[1] ** 0.5
            )
            p, logarithms = attention[-1], scores.masked_fill(~MASK, -1e9).log_softmax(2)
            divergences.append((p * (p.where(p > 0, 1).log() - logarithms)).sum(2).mean())
            attention.append(logarithms.exp())
        attended = (attention[-1] @ split_heads(projections.value)).transpose(0, 1).flatten(1)
        z = layer.first_norm(z + layer.output(attended))
        z = layer.second_norm(z + layer.mlp(z))
    return z, torch.stack(attention)[..., MASK].mT, torch.stack(divergences).mean()


@pytest.mark.parametrize("heads", [1, 2])
def test_values_and_gradients_match_dense_reference(heads):
    gct, h = nn.GCT(5, 8, depth=3, heads=heads).double(), torch.randn(4, 5).double()
    target, source = MASK.nonzero().T
    actual, expected = (
        gct(Graph(source, target), h, PRIOR.double()[MASK]),
        compute_dense_reference(gct, h),
    )
    assert_close(actual, expected)
    for select in lambda result: result[0][:, 0].sum(), lambda result: result[2]:
        options = {"retain_graph": True, "materialize_grads": True}
        gradients = (
            torch.autograd.grad(select(result), list(gct.parameters()), **options)
            for result in (actual, expected)
        )
        assert_close(*gradients)


def test_one_layer_returns_the_prior_and_zero_divergence():
    _, attention, divergence = nn.GCT(3, 4, depth=1)(
        Graph([0], [0]), torch.ones(1, 3), torch.ones(1)
    )
    assert (attention.tolist(), divergence) == ([[[1.0]]], 0)
