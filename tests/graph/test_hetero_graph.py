import pickle

import pytest
import torch
from torch.testing import assert_close
from torch_geometric.data import Batch, HeteroData

import khop
from khop import DataError, HeteroGraph, nn, ops

BUYS, FOLLOWS = ("user", "buys", "item"), ("user", "follows", "user")


@pytest.fixture
def graph():
    edges = {BUYS: ([0, 2, 2], [3, 0, 3]), FOLLOWS: torch.tensor([[0], [1]])}
    return HeteroGraph({"user": 3, "item": 5, "tag": 0}, edges, {BUYS: torch.tensor([1, 2, 0.5])})


def test_each_edge_type_is_a_graph_for_operators(graph):
    assert graph.num_edges == {BUYS: 3, FOLLOWS: 1}
    buys = graph[BUYS]
    assert ops.aggregate(buys, torch.tensor([1.0, 10, 100])).tolist() == [200, 0, 0, 51, 0]
    assert ops.aggregate(buys.reversed, torch.arange(5.0)).tolist() == [3, 0, 1.5]
    assert (buys.in_degree.tolist(), buys.out_degree.tolist()) == ([1, 0, 0, 2, 0], [1, 0, 2])
    assert nn.GCN(2, 4)(graph[FOLLOWS], torch.ones(3, 2)).shape == (3, 4)


@pytest.mark.parametrize("num_items", [2, 3, 4])
@pytest.mark.parametrize("layer_class", [nn.GCN, nn.SAGE, nn.GIN, nn.GAT])
def test_layers_for_one_node_type_reject_a_bipartite_graph(layer_class, num_items):
    graph = HeteroGraph({"user": 3, "item": num_items}, {BUYS: ([0], [1])})
    with pytest.raises(ValueError, match=r"bipartite|query must have the shape"):
        layer_class(2, 2)(graph[BUYS], torch.ones(3, 2))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (({BUYS: ([0], [5])},), r"'buys'.*target\[0\] is 5"),
        (({BUYS: ([0], [2])}, None, {"item": 2}), r"must be in range\(2\)"),
        (({BUYS: [[0, 1], [1, 1], [2, 1]]},), r"expected \(source, target\)"),
        (({("user", "rates", "film"): ([], [])},), "'film' is not one of"),
        (({"buys": ([], [])},), "An edge type is"),
        (({}, {BUYS: []}), "not in edges"),
        (({BUYS: ([0], [0])}, {BUYS: torch.ones(1, requires_grad=True)}), "gradient"),
        (({}, None, {"user": 4}), "exceeds"),
    ],
)
def test_invalid_arguments_are_named(arguments, message):
    with pytest.raises(DataError, match=message):
        HeteroGraph({"user": 3, "item": 5}, *arguments)


def test_pyg_and_pickle_round_trips(graph):
    x = {"user": torch.ones(3, 2)}
    data = khop.to_pyg(graph, x=x, edge_attr={FOLLOWS: torch.ones(1, 4)})
    assert isinstance(data, HeteroData)
    assert_close(data.x_dict, x)
    assert data[BUYS].edge_index.tolist() == [[0, 2, 2], [3, 0, 3]]
    for restored in khop.from_pyg(data), pickle.loads(pickle.dumps(graph)):
        assert restored.num_nodes == graph.num_nodes
        assert_close(khop.to_pyg(restored).edge_index_dict, data.edge_index_dict)
        assert restored[BUYS].weight.tolist() == [1, 2, 0.5] and restored[FOLLOWS].weight is None
    assert khop.from_pyg(Batch.from_data_list([data, data]))[BUYS].target.tolist()[3:] == [8, 5, 8]
    with pytest.raises(DataError, match="x must be a dictionary"):
        khop.to_pyg(graph, x={"users": x["user"]})
    with pytest.raises(DataError, match="one node type"):
        khop.to_scipy(graph[BUYS])


def test_from_pyg_counts_nodes_that_have_no_attributes():
    data = HeteroData({"user": {"x": torch.ones(4, 1)}})
    data[BUYS].edge_index = torch.tensor([[0, 1], [6, 2]])
    assert khop.from_pyg(data).num_nodes == {"user": 4, "item": 7}
    data[FOLLOWS].adj_t = torch.eye(4).to_sparse()
    with pytest.raises(DataError, match="ToSparseTensor"):
        khop.from_pyg(data)
