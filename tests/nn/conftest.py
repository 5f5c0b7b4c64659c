import pytest
import torch

from khop import Graph, nn
from tests.nn.helpers import NUM_RELATIONS


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


@pytest.fixture
def graph():
    """Directed, with repeated edges and no self-loops. Node 10 has no in-edges; 11 is isolated."""
    source, target = torch.randint(11, (60,)), torch.randint(10, (60,))
    source, target = source[source != target], target[source != target]
    return Graph(source, target, num_nodes=12, relation=torch.randint(NUM_RELATIONS, source.shape))


@pytest.fixture(params=nn.LAYERS)
def layer_type(request):
    return request.param
