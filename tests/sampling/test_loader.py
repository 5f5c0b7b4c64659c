import pickle
from collections import Counter

import numpy as np
import pytest
import torch

import khop
from khop.sampling import NeighborLoader


def make_graph(nodes=40, edges=300, **options):
    generator = torch.Generator().manual_seed(0)
    return khop.Graph(
        *torch.randint(nodes, (2, edges), generator=generator), num_nodes=nodes, **options
    )


def make_star(leaves, weight=None):
    return khop.Graph(range(1, leaves + 1), [0] * leaves, weight)


def sample_batch(graph, seeds, fanout, **options):
    (batch,) = NeighborLoader(graph, seeds, fanout, shuffle=False, seed=0, **options)
    return batch


def list_edges(batch):
    return list(
        zip(
            *batch.nodes[torch.stack([batch.graph.source, batch.graph.target])].tolist(),
            strict=True,
        )
    )


@pytest.mark.parametrize("nodes", [40, 100_000], ids=["direct", "hashed"])
@pytest.mark.parametrize("fanout", [[3, 2], [40, 0, 1], [-1], []])
def test_each_node_gets_fanout_distinct_edges(nodes, fanout):
    small_graph = make_graph(edges=1500)
    graph = khop.Graph(small_graph.source, small_graph.target, num_nodes=nodes)
    batch = sample_batch(graph, [5, 7, 5], fanout)
    assert batch.nodes[batch.places].tolist() == [5, 7, 5]
    assert len(batch.nodes.unique()) == len(batch.nodes)
    edges = batch.graph.edges
    assert len(edges.unique()) == len(edges)
    assert list_edges(batch) == list(
        zip(graph.source[edges].tolist(), graph.target[edges].tolist(), strict=True)
    )
    start = 0
    for hop_fanout, block in zip(fanout, batch.blocks[::-1], strict=True):
        degrees = graph.in_degree[batch.nodes[start : block.num_targets]]
        sampled = block.in_degree[start : block.num_targets]
        assert (
            sampled.tolist()
            == (degrees if hop_fanout < 0 else degrees.clamp(max=hop_fanout)).tolist()
        )
        start = block.num_targets


@pytest.mark.parametrize("exclude", [None, [[0], [6]]])
def test_every_subset_is_equally_likely(exclude):
    graph = make_star(5 if exclude is None else 6)
    loader = NeighborLoader(graph, [0], [2], exclude=exclude, seed=0, workers=0)
    counts = Counter(frozenset(batch.nodes.tolist()) for _ in range(1500) for batch in loader)
    assert len(counts) == 10
    assert 110 < min(counts.values()) <= max(counts.values()) < 190


def test_weighted_samples_follow_the_weights_and_sums_are_unbiased():
    weight, h = torch.tensor([1.0, 2, 0, 5, 12]), torch.arange(6.0)[:, None]
    loader = NeighborLoader(make_star(5, weight), [0], [1], weighted=True, seed=0, workers=0)
    counts = torch.cat([batch.nodes[1:] for _ in range(1500) for batch in loader]).bincount()[1:]
    torch.testing.assert_close(counts / 1500, weight / 20, atol=0.03, rtol=0)
    assert counts[2] == 0
    for weighted in True, False:
        loader = NeighborLoader(
            make_star(5, weight), [0], [3], weighted=weighted, seed=0, workers=0
        )
        batches = [batch for _ in range(500) for batch in loader]
        sums = torch.cat([khop.ops.aggregate(b.blocks[0], h[b.nodes]) for b in batches])
        assert sums.mean() == pytest.approx(float(weight @ h[1:]), rel=0.05)


def test_max_is_not_scaled_by_sampling_probability():
    batch = sample_batch(make_star(9), [0], [3])
    assert khop.ops.aggregate(batch.blocks[0], torch.ones(4, 1), "max").item() == 1
    assert khop.ops.aggregate(batch.blocks[0], torch.ones(4, 1)).item() == 9


def test_edgeless_graph():
    batch = sample_batch(khop.Graph([], [], num_nodes=3), [2, 0], [5, 5])
    assert batch.nodes.tolist() == [2, 0]
    assert [block.num_edges for block in batch.blocks] == [0, 0]
    assert list(NeighborLoader(make_star(3), [], [2])) == []


def test_edges_are_excluded_before_sampling():
    for seed in range(20):
        (batch,) = NeighborLoader(make_star(3), [0], [2], exclude=[[0], [2]], seed=seed)
        assert sorted(batch.nodes.tolist()) == [0, 1, 3]


def test_link_batches_exclude_their_links_in_both_directions():
    graph = khop.Graph([0, 1, 1, 2], [1, 0, 2, 1])
    batch = sample_batch(graph, [[1], [0]], [-1, -1])
    assert sorted(list_edges(batch)) == [(1, 2), (2, 1)]
    assert batch.nodes[batch.places].tolist() == [[1], [0]]
    assert len(list_edges(sample_batch(graph, [[1], [0]], [-1, -1], exclude=False))) == 4


def test_edges_later_than_the_seed_are_not_sampled():
    assert list_edges(sample_batch(make_star(1), [0], [5], edge_time=[2], seed_time=[1])) == []
    now = 1_700_000_000_000_000_000
    assert (
        len(
            list_edges(
                sample_batch(make_star(2), [0], [5], edge_time=[now + 1, now], seed_time=[now])
            )
        )
        == 1
    )

    graph, x = make_graph(), torch.randn(40, 3)
    edge_time, seed_time = torch.rand(300), torch.tensor([0.2, 0.9, 0.5])
    batch = sample_batch(graph, [4, 4, 9], [-1, -1], edge_time=edge_time, seed_time=seed_time)
    network = khop.nn.GNN("gcn", [3, 4, 2])
    results = network(batch.blocks, x[batch.nodes])[batch.places]
    for result, node, time in zip(results, batch.seeds, seed_time, strict=True):
        is_past = edge_time <= time
        snapshot = khop.Graph(graph.source[is_past], graph.target[is_past], num_nodes=40)
        torch.testing.assert_close(result, network(snapshot, x)[node])


def test_an_induced_batch_has_every_edge_among_its_nodes():
    graph = make_graph()
    for fanout in [], [2]:
        batch = sample_batch(graph, range(8), fanout, induced=True)
        is_induced = torch.isin(graph.source, batch.nodes) & torch.isin(graph.target, batch.nodes)
        assert batch.graph.edges.sort()[0].tolist() == is_induced.nonzero()[:, 0].tolist()


def test_epochs_differ_and_are_reproducible_with_any_workers():
    def run_epochs(**options):
        loader = NeighborLoader(make_graph(), torch.ones(40, dtype=bool), [2, 2], 16, **options)
        assert len(loader) == 3
        return [[(b.seeds.tolist(), list_edges(b)) for b in loader] for _ in range(2)]

    first, second = run_epochs(seed=1, workers=0)
    assert [first, second] == run_epochs(seed=1, workers=3) != run_epochs(seed=2)
    assert first != second
    assert sorted(seed for seeds, _ in first for seed in seeds) == list(range(40))


@pytest.mark.parametrize(
    "arguments",
    [
        {"seeds": [40]},
        {"seeds": [0.5]},
        {"fanout": [-2]},
        {"batch_size": 0},
        {"exclude": [1, 2]},
        {"edge_time": np.zeros(300)},
        {"edge_time": np.full(300, np.nan), "seed_time": [1]},
    ],
)
def test_invalid_arguments_raise(arguments):
    with pytest.raises(ValueError, match=r"must"):
        NeighborLoader(make_graph(), **{"seeds": [1], "fanout": [2]} | arguments)


@pytest.mark.parametrize("options", [{"weighted": True}, {"exclude": [[1], [0]]}])
@pytest.mark.parametrize("fanout", [0, 200_000])
def test_sampling_a_high_degree_node_is_not_quadratic(options, fanout):
    """A quadratic search of the selected edges would take minutes."""
    batch = sample_batch(make_star(600_000, torch.rand(600_000) + 1), [0], [fanout], **options)
    assert batch.graph.num_edges == len(batch.nodes) - 1 == fanout


def test_loader_copies_its_seeds_and_can_be_pickled():
    seeds = np.array([1, 2], np.int32)
    loader = NeighborLoader(make_graph(), seeds, [2], weighted=True, exclude=[[0], [1]])
    seeds[0] = loader.seeds[0] = 10**9
    (copied,), (batch,) = pickle.loads(pickle.dumps(loader)), loader
    assert sorted(batch.seeds.tolist()) == [1, 2]
    assert list_edges(copied) == list_edges(batch)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seeds": [True, False]}, "mask"),
        ({"fanout": [1.5]}, "fanout"),
        ({"batch_size": 0.5}, "batch_size"),
        ({"seed": -1}, "seed"),
    ],
)
def test_error_names_the_invalid_option(options, message):
    with pytest.raises(khop.DataError, match=message):
        NeighborLoader(make_graph(), **{"seeds": [0], "fanout": [1]} | options)
