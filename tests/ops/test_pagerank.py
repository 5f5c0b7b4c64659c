import networkx as nx
import pytest
import torch
from torch.testing import assert_close

from khop import Graph, pagerank


def compute_networkx_pagerank(graph, damping, personalization=None):
    nx_graph = nx.MultiDiGraph()
    nx_graph.add_nodes_from(range(graph.num_nodes))
    weight = torch.ones(graph.num_edges) if graph.weight is None else graph.weight
    columns = (graph.source.tolist(), graph.target.tolist(), weight.tolist())
    nx_graph.add_weighted_edges_from(zip(*columns, strict=True))
    personalization = None if personalization is None else dict(enumerate(personalization.tolist()))
    return torch.tensor(
        [*nx.pagerank(nx_graph, damping, personalization, max_iter=999, tol=1e-12).values()]
    )


@pytest.mark.parametrize("damping", [0, 0.5, 0.85])
def test_equals_networkx(graph, damping):
    assert_close(
        pagerank(graph, damping), compute_networkx_pagerank(graph, damping), atol=2e-6, rtol=0
    )


def test_weighted_personalized_pagerank_matches_networkx(graph):
    graph = Graph(graph.source, graph.target, torch.rand(graph.num_edges), graph.num_nodes)
    personalizations = torch.stack([torch.rand(graph.num_nodes), torch.eye(graph.num_nodes)[0]])
    expected = torch.stack(
        [
            compute_networkx_pagerank(graph, 0.85, personalization)
            for personalization in personalizations
        ],
        1,
    )
    assert_close(pagerank(graph, personalization=personalizations.T), expected, atol=2e-6, rtol=0)


def test_zero_personalization_raises(small_graph):
    with pytest.raises(ValueError, match="not all zero"):
        pagerank(small_graph, personalization=torch.zeros(5))
