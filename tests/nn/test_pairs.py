import pytest
import torch
from torch.testing import assert_close

import khop
from khop import nn
from khop.nn.pairs import TriangleMultiplication


def apply_to_pair_matrix(layer, h, z):
    h, z = layer(khop.complete(len(h)), h, z.flatten(0, 1))
    return h, z.view(len(h), len(h), layer.bias.in_features)


def test_pair_attention_is_permutation_equivariant():
    layer, h, z = nn.PairAttention(8, 5, heads=2), torch.randn(6, 8), torch.randn(6, 6, 5)
    order = torch.randperm(6)
    nodes, pairs = apply_to_pair_matrix(layer, h, z)
    assert_close(
        apply_to_pair_matrix(layer, h[order], z[order][:, order]),
        (nodes[order], pairs[order][:, order]),
    )


def test_batch_matches_individual_graphs():
    layer, sizes = nn.PairAttention(8, 6, heads=2), [3, 3, 1, 4, 0]
    hs, zs = [torch.randn(n, 8) for n in sizes], [torch.randn(n, n, 6) for n in sizes]
    nodes, pairs = zip(
        *(apply_to_pair_matrix(layer, *item) for item in zip(hs, zs, strict=True)), strict=True
    )

    def flatten_pairs(pair_matrices):
        return torch.cat([item.flatten(0, 1) for item in pair_matrices])

    batched = layer(khop.complete(sizes), torch.cat(hs), flatten_pairs(zs))
    assert_close(batched, (torch.cat(nodes), flatten_pairs(pairs)))


def test_triangle_multiplication_matches_einsum():
    layer, z = TriangleMultiplication(6), torch.randn(4, 4, 6)
    a, b, c, d = torch.nn.functional.glu(layer.sides(z)).chunk(4, 2)
    sums = torch.cat([torch.einsum("ikf,jkf->ijf", a, b), torch.einsum("kif,kjf->ijf", c, d)], 2)
    expected = layer.gate(z).sigmoid() * layer.output(layer.norm(sums))
    assert_close(layer(khop.complete(4), z.flatten(0, 1)), expected.flatten(0, 1))


def test_pair_features_only_bias_attention_without_update_pairs():
    layer = nn.PairAttention(8, 5, update_pairs=False)
    z = torch.randn(3, 3, 5, requires_grad=True)
    nodes, pairs = apply_to_pair_matrix(layer, torch.randn(3, 8), z)
    assert torch.equal(pairs, z)
    (gradient,) = torch.autograd.grad(nodes[1, 0], z)
    assert gradient.any(2).tolist() == [[False] * 3, [True] * 3, [False] * 3]


def test_an_incomplete_graph_is_rejected():
    with pytest.raises(ValueError, match="complete"):
        nn.PairAttention(4, 4)(khop.chain(2), torch.ones(2, 4), torch.ones(2, 4))
