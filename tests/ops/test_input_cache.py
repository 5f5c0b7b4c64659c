"""Results for an unchanged input are cached, and invalidated by any write to it."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import khop
from khop.graph import SparseMatrix
from khop.kernels.cpu.checksum import compute_checksum
from khop.ops.edges import average_edge_features
from khop.ops.input_cache import get_or_compute
from khop.ops.linear import sparsify

NUM_NODES = 41


def make_features(width, density):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(NUM_NODES, width, generator=generator)
    return x * (torch.rand(x.shape, generator=generator) < density)


def make_graph(seed, **options):
    edge_index = torch.randint(NUM_NODES, (2, 200), generator=torch.Generator().manual_seed(seed))
    return khop.Graph(*edge_index, num_nodes=NUM_NODES, **options)


WRITES = {
    "torch": lambda x: x[3].add_(1),
    "data": lambda x: x.data[3].add_(1),
    "numpy": lambda x: x.numpy()[3].fill(1),
    "last value": lambda x: x.numpy()[-1, -1:].fill(9),
    "swap": lambda x: np.copyto(x.numpy(), x.numpy()[::-1].copy()),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize(("width", "density"), [(5, 1), (301, 0.01)])
def test_any_write_invalidates_the_cache(write, width, density):
    graph, x, layer = make_graph(0), make_features(width, density), khop.nn.SAGE(width, 8)
    results = [layer(graph, x) for _ in range(3)]
    assert torch.equal(results[0], results[2])
    WRITES[write](x)
    assert_close(layer(graph, x), layer(graph, x.clone().requires_grad_()))


def test_results_are_cached_per_graph():
    x, layer = make_features(5, 1), khop.nn.GCN(5, 8)
    graphs = [make_graph(seed) for seed in range(7)]
    for graph in graphs[:2] * 3 + graphs * 2:
        assert torch.equal(layer(graph, x), layer(graph, x.clone()))


def test_learned_edge_weights_keep_their_gradient():
    weight = torch.ones(200, requires_grad=True)
    graph, x, layer = make_graph(0, weight=weight), make_features(5, 1), khop.nn.GCN(5, 8)
    first, *later = (torch.autograd.grad(layer(graph, x).sum(), weight)[0] for _ in range(3))
    assert first.any() and all(torch.equal(first, grad) for grad in later)


def test_mean_edge_features_are_invalidated_by_writes_and_other_graphs():
    edge_attr = torch.randn(200, 3)
    for graph in make_graph(0), make_graph(1, weight=torch.rand(200)):
        for step in range(5):
            edge_attr.numpy()[0] += step == 3
            expected = khop.ops.to_nodes(graph, edge_attr, "mean", weight=graph.weight)
            assert torch.equal(average_edge_features(graph, edge_attr), expected)


def test_result_is_cached_from_the_second_request():
    x, calls = make_features(5, 1), []
    for _ in range(5):
        get_or_compute(x, "key", lambda: calls.append(1))
    assert len(calls) == 2


def test_only_wide_and_mostly_zero_inputs_are_sparsified():
    bag_of_words = make_features(301, 0.01)
    assert torch.equal(sparsify(bag_of_words).to_dense(), bag_of_words)
    for x in (
        make_features(301, 0.5),
        make_features(20, 0.01),
        bag_of_words.clone().requires_grad_(),
    ):
        assert not isinstance(sparsify(x), SparseMatrix)


def test_nan_in_a_sparsified_input_propagates():
    x = make_features(301, 0.01)
    x[7, 7] = torch.nan
    assert khop.ops.linear(x, torch.ones(2, 301)).isnan().any(1).nonzero().tolist() == [[7]]


def test_checksum_depends_on_every_bit():
    bits = np.zeros(8 * 36, np.uint8)
    sums = {
        compute_checksum(np.packbits(flipped))
        for flipped in [bits, *np.eye(len(bits), dtype=np.uint8)]
    }
    assert len(sums) == len(bits) + 1
