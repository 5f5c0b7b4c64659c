import pytest
import torch
from torch.testing import assert_close

from khop import DataError, Graph
from khop.sampling import Walker

# After 0 → 1, the next node is at distance 0 (node 0), 1 (node 2) or 2 (nodes 3, 4) from node 0.
SOURCE, TARGET = [0, 0, 1, 1, 1, 1, 1], [1, 2, 4, 0, 3, 2, 3]
WEIGHT = [9.0, 1.0, 0.5, 2.0, 1.0, 3.0, 1.0]


@pytest.mark.parametrize("weight", [None, WEIGHT])
@pytest.mark.parametrize(("p", "q"), [(1, 1), (4, 0.5), (0.25, 2), (1e4, 1e4), (3, 1e-3)])
def test_steps_follow_node2vec(weight, p, q):
    graph = Graph(SOURCE, TARGET, weight)
    dense = torch.zeros(5, 5).index_put(
        (graph.source, graph.target), torch.tensor(weight or [1.0] * 7), accumulate=True
    )
    walks = Walker(graph, p, q)([0] * 60_000, 3)
    second_step_weights = dense[1] * torch.tensor([1 / p, 0, 1, 1 / q, 1 / q])
    for nodes, weights in (
        (walks[:, 1], dense[0]),
        (walks[walks[:, 1] == 1, 2], second_step_weights),
    ):
        assert_close(
            nodes.bincount(minlength=5) / len(nodes), weights / weights.sum(), atol=0.01, rtol=0
        )


def test_extreme_return_parameter_keeps_the_edge_weights():
    walks = Walker(Graph([0, 1, 1], [1, 2, 3], [1.0, 1.0, 3.0]), p=1e-6)([0] * 20_000, 3)
    assert (walks[:, 2] == 3).float().mean() == pytest.approx(0.75, abs=0.01)


def test_walk_stops_at_a_node_without_out_edges():
    graph = Graph([0, 1, 2], [1, 2, 0], [1.0, 1.0, 0.0], num_nodes=4)
    assert Walker(graph)([0, 3], 5).tolist() == [[0, 1, 2, -1, -1], [3, -1, -1, -1, -1]]
    assert Walker(Graph([], [], num_nodes=1))([0], 2).tolist() == [[0, -1]]


def test_walks_are_reproducible():
    walker, starts = Walker(Graph(*torch.randint(50, (2, 900))), q=2), torch.arange(50).repeat(20)
    assert torch.equal(walker(starts, 20, seed=1), walker(starts, 20, seed=1))
    assert not torch.equal(walker(starts, 20, seed=1), walker(starts, 20, seed=2))


def test_invalid_input_raises():
    with pytest.raises(DataError, match="starts"):
        Walker(Graph([0], [1]))([2], 3)
    with pytest.raises(DataError, match="negative"):
        Walker(Graph([0], [1], [-1.0]))


def test_biased_step_from_a_hub_does_not_scan_all_edges():
    """A full scan would take minutes."""
    leaves, hub = torch.arange(1, 200_001), torch.zeros(200_000, dtype=torch.long)
    graph = Graph(torch.cat([leaves, hub]), torch.cat([hub, leaves]))
    walks = Walker(graph, p=0.25, q=4)(leaves, 3, seed=2**70)
    assert (walks[:, 0] == walks[:, 2]).sum() < 100
    assert walks[:, 2].float().mean() == pytest.approx(100_000, rel=0.01)
