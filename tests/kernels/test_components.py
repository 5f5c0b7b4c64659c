import numpy as np
import pytest
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from khop.kernels.cpu.components import find_connected_components


@pytest.mark.parametrize("num_edges", [0, 150, 300, 3000])
def test_components_match_scipy(num_edges):
    edge_index = np.random.default_rng(0).integers(400, size=(2, num_edges))
    adjacency = coo_array((np.ones(num_edges), edge_index), (400, 400))
    _, labels = connected_components(adjacency, directed=False)
    _, first_nodes = np.unique(labels, return_index=True)
    assert (find_connected_components(*edge_index, 400) == first_nodes[labels]).all()
