import networkx as nx
import numpy as np
import pytest
import torch
from torch_geometric.data import Batch

import khop


def to_canonical_form(graph):
    weight = torch.ones(graph.num_edges) if graph.weight is None else graph.weight
    return graph.num_nodes, sorted(
        zip(*(x.tolist() for x in (graph.source, graph.target, weight)), strict=True)
    )


@pytest.mark.parametrize("weight", [None, [0.5, 2, 3]])
@pytest.mark.parametrize("library", ["networkx", "scipy", "pyg"])
def test_round_trip(library, weight):
    graph = khop.Graph([0, 2, 1], [1, 2, 0], weight, 4)
    restored = getattr(khop, f"from_{library}")(getattr(khop, f"to_{library}")(graph))
    assert to_canonical_form(restored) == to_canonical_form(graph)
    assert (restored.weight is None) == (weight is None)


def test_directions_agree_with_networkx():
    nx_graph = nx.DiGraph([("b", "a"), ("a", "c", {"weight": 4})])
    graph = khop.from_networkx(nx_graph)
    assert (khop.to_scipy(graph) != nx.to_scipy_sparse_array(nx_graph)).nnz == 0
    assert khop.from_networkx(nx.Graph([(1, 2), (2, 2)])).num_edges == 3
    assert khop.to_networkx(khop.Graph([0, 0], [1, 1])).number_of_edges() == 2
    data = khop.to_pyg(graph, x=torch.ones(3, 2))
    assert khop.from_pyg(Batch.from_data_list([data, data])).sizes.tolist() == [3, 3]
    with pytest.raises(khop.DataError, match="square"):
        khop.from_scipy(np.ones((2, 3)))


def test_read_networkx_and_graphml_preserves_attributes(tmp_path):
    club = nx.karate_club_graph()
    nx.set_node_attributes(club, {n: np.float64(n / 7) for n in range(30)}, "id")
    nx.write_graphml(club, tmp_path / "club.graphml")
    options = {"label": "club", "weight": "weight", "model": "gcn", "epochs": 5}
    from_object, from_file = (
        khop.NodePredictor(**options).fit(khop.read(x)) for x in (club, tmp_path / "club.graphml")
    )
    assert from_object.predictions_.equals(from_file.predictions_)
    assert (len(from_object.predictions_), from_object.schema_.roles.features) == (34, ["id_"])
    assert khop.prepare(tmp_path / "club.graphml", out=tmp_path / "store").store.num_nodes == 34
    (tmp_path / "bad.graphml").write_text("<graphml")
    with pytest.raises(khop.DataError, match="not GraphML"):
        khop.read(tmp_path / "bad.graphml")
