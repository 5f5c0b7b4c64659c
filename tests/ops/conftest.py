import pytest
import torch

from khop import Graph


@pytest.fixture(autouse=True)
def seed_rng():
    torch.manual_seed(0)


@pytest.fixture
def small_graph():
    """0→1 is duplicated, 2→2 is a self-loop, 3 has no in-edges, 4 is isolated."""
    return Graph([0, 0, 2, 3, 1, 2], [1, 1, 2, 0, 2, 0], num_nodes=5)


@pytest.fixture
def hub_graph():
    """Node 0 has a high in-degree, node 1 a high out-degree, and node 39 no edges."""
    source, target = torch.randint(39, (2, 500))
    target[:150], source[150:300] = 0, 1
    return Graph(source, target, num_nodes=40)


@pytest.fixture(params=["small_graph", "hub_graph", "edgeless"])
def graph(request):
    if request.param == "edgeless":
        return Graph([], [], num_nodes=3)
    return request.getfixturevalue(request.param)
