"""Batches sampled on a device match those sampled on the CPU."""

import pytest
import torch
from torch.testing import assert_close

from khop import DataError, Graph, nn
from khop.ops.backends import selection
from khop.sampling import FeatureCache, NeighborLoader

NUM_NODES, NUM_EDGES = 40, 300
SEEDS, LINKS = [0, 5, 7, 39, 5], [[0, 1, 2], [1, 0, 9]]
TIMES = {"edge_time": torch.arange(NUM_EDGES) % 17, "seed_time": [3, 16, 0, 9, 12]}
OPTIONS = {
    "uniform": {},
    "every edge": {"fanout": [-1, 0]},
    "no hop": {"fanout": []},
    "large fanout": {"fanout": [70]},
    "weighted": {"weighted": True},
    "temporal": TIMES,
    "temporal and weighted": TIMES | {"weighted": True},
    "links": {"seeds": LINKS},
    "excluded": {"exclude": LINKS, "directed": True},
    "induced": {"induced": True, "fanout": [2]},
}


def build_graph(has_weights=True):
    """Node 0 is a hub, node 1 has a self-loop, and node 39 has no edge."""
    source, target = torch.randint(NUM_NODES - 1, (2, NUM_EDGES))
    target[:90], source[:5], source[-1], target[-1] = 0, 1, 1, 1
    weight = torch.rand(NUM_EDGES) + 0.1 if has_weights else None
    return Graph(source, target, weight, NUM_NODES, relation=torch.arange(NUM_EDGES) % 2)


def sample_batch(graph, device, **options):
    (batch,) = NeighborLoader(
        graph, **{"seeds": SEEDS, "fanout": [4, 3], "seed": 1, "device": device} | options
    )
    return batch


def list_edges(batch, block):
    """Return sorted [edge id, source, target, relation, weight] rows, with global ids."""
    endpoints = batch.nodes[block.source], batch.nodes[block.target]
    return sorted(torch.stack([block.edges, *endpoints, block.relation, block.weight], 1).tolist())


@pytest.mark.parametrize("name", OPTIONS)
def test_sampled_edges_match_the_cpu(device, name, monkeypatch):
    graph = build_graph()
    actual = sample_batch(graph, device, **OPTIONS[name])
    monkeypatch.setattr(selection, "forced_backend", None)
    expected = sample_batch(graph, "cpu", **OPTIONS[name])
    assert actual.nodes.device.type == device
    assert torch.equal(actual.nodes[actual.places], actual.seeds)
    assert sorted(actual.nodes.tolist()) == sorted(expected.nodes.tolist())
    pairs = zip([actual.graph, *actual.blocks], [expected.graph, *expected.blocks], strict=True)
    for block, expected_block in pairs:
        assert repr(block) == repr(expected_block)
        edges = list_edges(actual, block), list_edges(expected, expected_block)
        assert_close(*map(torch.tensor, edges))


def test_relabelling_is_independent_of_the_direct_table_size(device, monkeypatch):
    graph = build_graph()
    expected = sample_batch(graph, device, **TIMES).nodes
    if selection.get_backend(expected) == "triton":
        monkeypatch.setattr("khop.kernels.cuda.neighbor_sampling.MAX_DIRECT_TABLE_SIZE", 0)
    assert torch.equal(sample_batch(graph, device, **TIMES).nodes, expected)


@pytest.mark.parametrize(
    ("layer", "has_weights", "options"),
    [
        ("sage", False, {}),
        ("sage", True, {"directed": True}),
        ("gcn", False, {}),
        ("gcn", True, TIMES),
        ("gat", True, {}),
        ("gin", False, {}),
        ("relational", True, {}),
    ],
)
def test_networks_match_the_cpu(device, layer, has_weights, options, monkeypatch):
    graph, x = build_graph(has_weights), torch.randn(NUM_NODES, 3)
    edge_width = 2 * (layer in ("gat", "gin"))
    edges = [torch.randn(NUM_EDGES, 2)] if edge_width else []
    settings = {"directed": "directed" in options, "edge_features": edge_width, "relations": 2}
    network = nn.GNN(layer, [3, 4, 2], **settings)

    def compute_results(device):
        batch = sample_batch(graph, device, fanout=[2, 2], **options)
        out = network.to(device)(batch.blocks, batch.take(x), *(e.to(device) for e in edges))
        grads = torch.autograd.grad(out.square().sum(), list(network.parameters()))
        return [tensor.cpu() for tensor in (out, *grads)]

    actual = compute_results(device)
    monkeypatch.setattr(selection, "forced_backend", None)
    assert_close(actual, compute_results("cpu"), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("capacity", [0, 7, None])
def test_feature_cache_matches_indexing(device, capacity):
    graph, x = build_graph(), torch.randn(NUM_NODES, 5)
    batch, cache = sample_batch(graph, device), FeatureCache(graph, x, device, capacity)
    assert torch.equal(batch.take(cache), x.to(device)[batch.nodes])
    with pytest.raises(IndexError, match="0 to 39"):
        cache[torch.tensor([NUM_NODES])]
    with pytest.raises(DataError, match="40, features"):
        FeatureCache(graph, x[1:], device)
