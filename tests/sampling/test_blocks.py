"""With all neighbours, mini-batch and layer-wise inference match full-batch results."""

import sys
import weakref

import pytest
import torch
from torch.testing import assert_close

import khop
from khop import ops
from khop.graph import SparseMatrix
from khop.nn.registry import LayerSpec
from khop.sampling import NeighborLoader, adjacency, layerwise
from khop.utils import memmap

LOCAL_LAYERS = [name for name, spec in khop.nn.LAYERS.items() if spec.is_local]
VARIANTS = {
    "default": {},
    "residual": {"residual": True, "norm": True, "feed_forward": True},
    "directed": {"directed": True, "edge_features": 2},
}
SEEDS = [17, 3, 59, 3]


def make_case(layer_type, variant):
    torch.manual_seed(0)
    weight = torch.rand(110) if variant == "directed" else None
    edge_index = torch.cat([torch.randint(59, (2, 108)), torch.tensor([[3, 5], [3, 5]])], 1)
    graph = khop.Graph(*edge_index, weight, 60, relation=torch.randint(3, (110,)))
    network = khop.nn.GNN(layer_type, [5, 8, 8, 3], heads=2, relations=3, **VARIANTS[variant])
    return (
        graph,
        network,
        torch.randn(60, 5),
        torch.randn(110, 2) if variant == "directed" else None,
    )


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("layer_type", LOCAL_LAYERS)
def test_mini_batch_matches_full_batch(layer_type, variant):
    graph, network, x, edges = make_case(layer_type, variant)
    (batch,) = NeighborLoader(graph, SEEDS, [-1] * 3, directed=variant == "directed", shuffle=False)

    def append_gradients(result):
        return result, torch.autograd.grad(result.square().sum(), list(network.parameters()))

    expected, rows = append_gradients(network(graph, x, edges)[SEEDS]), x[batch.nodes]
    for graphs, inputs in (
        (batch.blocks, batch.take(x)),
        (batch.blocks, rows),
        (batch.blocks, SparseMatrix.from_dense(rows)),
        (batch.graph, rows),
    ):
        result = network(graphs, inputs, edges)
        assert len(result) == (len(rows) if graphs is batch.graph else 3)
        assert_close(append_gradients(result[batch.places]), expected, atol=1e-4, rtol=1e-4)
    hidden = network.hidden(batch.blocks, rows, edges)
    assert_close(hidden[batch.places], network.hidden(graph, x, edges)[SEEDS])


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("layer_type", LOCAL_LAYERS)
def test_layerwise_matches_full_batch(layer_type, variant, monkeypatch):
    monkeypatch.setattr(sys.modules[layerwise.__module__], "CHUNK_SIZE", 1500)
    monkeypatch.setattr(adjacency, "MIN_NODES_FOR_REORDERING", 0 if variant == "directed" else 100)
    monkeypatch.setattr(memmap, "MAX_IN_MEMORY_BYTES", 800)
    graph, network, x, edges = make_case(layer_type, variant)
    expected = network(graph, x, edges)
    assert_close(layerwise(network, graph, x, edges), expected)
    assert_close(layerwise(network, graph, x, edges, nodes=SEEDS), expected[SEEDS])
    assert_close(layerwise(network, graph, x, edges, hidden=True), network.hidden(graph, x, edges))
    assert layerwise(network, graph, x, edges, nodes=[]).shape == (0, 3)
    assert network.training


def test_a_custom_layer_runs_on_a_block():
    def layer(graph, h):
        weights = ops.edge_softmax(graph, ops.edge_dot(graph, h, h))
        differences = ops.to_nodes(graph, ops.to_edges(graph, h, -h), "max")
        neighbors = ops.aggregate(graph, h, "mean", weight=weights) + ops.aggregate(graph, h, "max")
        return graph.own(h) + neighbors + differences

    graph, _, x, _ = make_case("gcn", "default")
    (batch,) = NeighborLoader(graph, SEEDS[:3], [-1], shuffle=False)
    results = layer(batch.blocks[0], x.requires_grad_()[batch.nodes]), layer(graph, x)[SEEDS[:3]]
    assert_close(*[(out, torch.autograd.grad(out.square().sum(), x)) for out in results])


def test_target_rows_skip_the_slice_backward_and_are_freed():
    graph, _, x, _ = make_case("gcn", "directed")
    (batch,) = NeighborLoader(graph, SEEDS, [-1], directed=True)
    block = batch.blocks[0]
    h = block.split_target_rows(x[batch.nodes].requires_grad_())
    assert not vars(h)
    assert block.own(h) is block.reversed.own(h)
    assert block.own(h).grad_fn is h.grad_fn
    rows = weakref.ref(block.own(h))
    del h
    assert rows() is None


class OffsetSAGE(khop.nn.SAGE):
    def forward(self, graph, h):
        return super().forward(graph, h + self.offset) + graph.own(h)


def test_custom_layer_on_a_block_does_not_corrupt_a_shared_gradient(monkeypatch):
    """The backward pass of `h + offset` passes the same gradient tensor to both operands."""
    monkeypatch.setitem(khop.nn.LAYERS, "offset", LayerSpec(lambda config: OffsetSAGE(5, 5)))
    graph, _, x, _ = make_case("gcn", "default")
    (batch,) = NeighborLoader(graph, SEEDS, [-1])
    network, block = khop.nn.GNN("offset", [5, 5]), batch.blocks[0]
    h = x[batch.nodes].requires_grad_()
    parameter = torch.randn_like(h, requires_grad=True)

    def compute_gradients(module):
        network.layers[0].offset = 2 * parameter
        return torch.autograd.grad(module(block, h).square().sum(), [h, parameter])

    assert_close(compute_gradients(network), compute_gradients(network.layers[0]))


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("layer_type", LOCAL_LAYERS)
def test_builtin_layers_split_target_rows(layer_type, variant, monkeypatch):
    graph, network, x, edges = make_case(layer_type, variant)
    (batch,) = NeighborLoader(graph, SEEDS, [2] * 3, directed=variant == "directed")
    calls = []
    monkeypatch.setattr(type(batch.graph), "split_target_rows", lambda _, h: calls.append(h) or h)
    network(batch.blocks, x[batch.nodes], edges)
    assert len(calls) == (6 if variant == "residual" else 3)


def test_unsupported_uses_of_a_block_raise():
    graph, network, x, edges = make_case("gcn", "directed")
    (batch,) = NeighborLoader(graph, SEEDS, [2, 2, 2])
    with pytest.raises(ValueError, match="directed=True"):
        network(batch.blocks, x[batch.nodes], edges)
    with pytest.raises(ValueError, match="fanout"):
        network(batch.blocks[1:], x[batch.nodes], edges)
    with pytest.raises(ValueError, match="one row for each node"):
        khop.nn.GCN(5, 3)(batch.blocks[2], batch.take(x))
    with pytest.raises(ValueError, match="full graph"):
        khop.nn.GraphNetwork(5, 3)(batch.blocks[0], x[batch.nodes])


def test_layerwise_in_bfloat16_preserves_training_modes():
    network, graph = khop.nn.GNN("sage", [4, 8, 3], 0.5).bfloat16(), khop.chain(9)
    x = torch.randn(9, 4).bfloat16()
    network.layers[0].eval()
    actual = layerwise(network, graph, x)
    assert (network.training, network.layers[0].training, network.layers[1].training) == (
        True,
        False,
        True,
    )
    assert_close(actual, network.eval()(graph, x), atol=0.02, rtol=0.02)
