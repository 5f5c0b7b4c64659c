import pytest
import torch
from torch.testing import assert_close

import khop
from khop import DataError, Graph, nn, ops
from khop.graph import Packed

GRAPHS = [
    Graph([0, 1], [1, 0], [2.0, 3.0], num_nodes=3, relation=[0, 1]),  # Ends in an isolated node.
    Graph([0, 1, 2], [1, 2, 0], [4.0, 5.0, 6.0], relation=[1, 1, 0]),
    Graph([], [], [], num_nodes=2, relation=[]),
    Graph([], [], [], num_nodes=0, relation=[]),
]
COLLECTION = Graph.batch(GRAPHS)


@pytest.mark.parametrize("rows", [[0, 1], [1, 2], [1, 3], [3, 0, 0, 1], [3], []])
def test_batch_matches_individual_graphs(rows):
    torch.manual_seed(0)
    order = torch.randperm(COLLECTION.num_edges)  # The collection's edges need not be grouped.
    columns = (getattr(COLLECTION, name)[order] for name in ("source", "target", "weight"))
    packed = Packed(Graph(*columns, relation=COLLECTION.relation[order], sizes=COLLECTION.sizes))
    network = nn.GNN("relational", [4, 8, 3], relations=2, edge_features=2)
    x, e = torch.randn(COLLECTION.num_nodes, 4), torch.randn(COLLECTION.num_edges, 2)
    xs, es = x.split(COLLECTION.sizes.tolist()), e.split([graph.num_edges for graph in GRAPHS])
    expected = [ops.pool(g, network(g, *inputs)) for g, *inputs in zip(GRAPHS, xs, es, strict=True)]

    graph, nodes, edges = packed[rows]
    assert_close(
        ops.pool(graph, network(graph, x[nodes], e[order][edges])), torch.cat(expected)[rows]
    )


def test_complete_graphs_stay_complete():
    graph, nodes, _ = Packed(khop.complete([2, 0, 3]))[[2, 1, 0]]
    assert graph.is_complete
    assert (graph.sizes.tolist(), nodes.tolist()) == ([3, 0, 2], [2, 3, 4, 0, 1])


def test_invalid_edges_and_rows_raise():
    with pytest.raises(DataError, match="connects graph 0 to graph 1"):
        Packed(Graph([0], [2], sizes=[2, 1]))
    with pytest.raises(DataError, match=r"range\(4\)"):
        Packed(COLLECTION)[[4]]
