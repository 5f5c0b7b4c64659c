import copy
import pickle
import weakref

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from khop import DataError, Graph, chain, complete, grid, ops
from khop.graph import IndexedRows, Packed, SparseMatrix
from khop.graph.matrix import MatrixSpec, Normalization
from khop.sampling import NeighborLoader, Walker


def get_edge_set(graph):
    return set(
        zip(*(x.tolist() for x in (graph.source, graph.target, graph.relation)), strict=True)
    )


def test_edges_keep_their_input_order():
    graph = Graph([2, 0, 0, 1], [0, 1, 1, 1], [1, 2, 3, 4], num_nodes=4)
    assert (graph.num_nodes, graph.num_edges, graph.num_graphs) == (4, 4, 1)
    assert graph.source.tolist() == graph.reversed.target.tolist() == [2, 0, 0, 1]
    assert graph.weight.tolist() == [1, 2, 3, 4]
    assert graph.in_degree.tolist() == [1, 3, 0, 0]
    assert graph.out_degree.tolist() == [2, 1, 1, 0]


def test_graph_is_immutable():
    source, weight = np.array([0], np.int32), torch.ones(1)
    graph = Graph(source, [1], weight)
    source[0] = weight[0] = graph.source[0] = graph.weight[0] = graph.sizes[0] = 99
    assert ops.aggregate(graph, torch.tensor([3.0, 4])).tolist() == [0, 3]
    with pytest.raises(AttributeError, match="immutable"):
        graph.num_nodes = 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"source": [0, -1]}, r"source\[1\] is -1"),
        ({"num_nodes": 1}, r"source\[1\] is 1"),
        ({"target": [0, 2**32]}, r"target\[1\] is 4294967296"),
        ({"target": [0]}, r"must have shape \[2\]"),
        ({"source": [0.5, 1]}, "must hold integers"),
        ({"source": ["a", "b"]}, "khop.read"),
        ({"source": [[0, 1]]}, "one-dimensional"),
        ({"weight": [1, np.nan]}, r"weight\[1\] is nan"),
        ({"relation": [0, -1]}, r"relation\[1\]"),
        ({"num_nodes": 2**31}, "number of nodes"),
        ({"num_nodes": 1.5}, "must be an integer"),
        ({"num_nodes": -1}, "must be an integer"),
        ({"source": [False, True]}, "must hold integers"),
        ({"source": np.array([0, 2**63], np.uint64)}, r"source\[1\]"),
        ({"weight": [1j, 1]}, "real numbers"),
        ({"weight": np.array(["a", "b"], object)}, "real numbers"),
        ({"sizes": [1], "num_nodes": 2}, "sum to 1"),
    ],
)
def test_invalid_input_raises(arguments, message):
    with pytest.raises(DataError, match=message):
        Graph(**{"source": [0, 1], "target": [1, 0], **arguments})


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_are_independent(clone):
    graph = clone(Graph([0], [1], [2], relation=[3], sizes=[2, 1]))
    assert (graph.num_relations, graph.num_graphs) == (4, 2)
    assert ops.aggregate(graph, torch.ones(3)).tolist() == [0, 2, 0]
    assert clone(complete([2, 1])).is_complete
    assert clone(SparseMatrix([1], [0], [5], (2, 1))).to_dense().tolist() == [[0], [5]]


def test_caches_are_freed_with_the_graph():
    graph = Graph([0], [1])
    ops.aggregate(graph, torch.ones(2), "mean")
    matrix = weakref.ref(graph.get_matrix(MatrixSpec(normalization=Normalization.MEAN)))
    del graph
    assert matrix() is None


def test_batch_matches_individual_graphs():
    graphs = [Graph([0], [1], num_nodes=3), Graph([1], [0], [2]), complete(2), Graph([], [])]
    features = [torch.randn(graph.num_nodes, 3) for graph in graphs]
    batch = Graph.batch([Graph.batch(graphs[:2]), *graphs[2:]])
    assert batch.sizes.tolist() == [3, 2, 2, 0]
    expected = torch.cat(list(map(ops.aggregate, graphs, features)))
    assert_close(ops.aggregate(batch, torch.cat(features)), expected)
    assert Graph.batch([complete(2), complete(3)]).is_complete


def test_node_reordering_is_bitwise_identical():
    """The graph has shuffled clusters of 50 nodes, and is large enough to be reordered."""
    rng = np.random.default_rng(0)
    node_ids, member = rng.permutation(20_000), np.arange(20_000).repeat(8)
    source, target = (
        node_ids[member // 50 * 50 + rng.integers(50, size=len(member))],
        node_ids[member],
    )
    graph, unordered = Graph(source, target), Graph(source, target)
    unordered._adjacency._get_node_order = None
    group = np.argsort(node_ids)[graph.get_matrix().csr_arrays.row_order] // 50
    assert np.mean(group[1:] == group[:-1]) > 0.8

    def compute_results(graph):
        torch.manual_seed(0)
        h = torch.randn(20_000, 2, 4, requires_grad=True)
        out = ops.aggregate(graph, h, "symmetric", self_loops=True) + ops.aggregate(graph, h, "max")
        out = out + ops.attend(graph, h, h, h, dropout=0.3)
        out = out + ops.relate(graph, h.flatten(1), torch.randn(1, 8, 8)).view_as(h)
        return out, *torch.autograd.grad(out.square().sum(), h)

    assert_close(compute_results(graph), compute_results(unordered), atol=0, rtol=0)


def test_builders():
    assert get_edge_set(chain(3)) == {(0, 1, 0), (1, 2, 0), (1, 0, 1), (2, 1, 1)}
    assert {edge for edge in get_edge_set(grid(2, 2)) if edge[1] == 0} == {
        (1, 0, 4),
        (2, 0, 6),
        (3, 0, 7),
    }
    assert (grid(2, 3).num_relations, chain(3, reach=2).num_relations) == (8, 4)
    assert complete([2, 0, 1]).source.tolist() == [0, 1, 0, 1, 2]
    assert complete([2, 0, 1]).target.tolist() == [0, 0, 1, 1, 2]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int32])
def test_integer_dtypes_and_strides(dtype):
    edge_index = torch.tensor([[0, 1], [255, 1]], dtype=dtype)
    graph = Graph(*edge_index.T, torch.ones(1).expand(2), num_nodes=edge_index.long().max() + 45)
    assert ops.aggregate(graph, torch.arange(300.0))[1] == 255


def test_learned_weights_use_current_values():
    weight = torch.tensor([1.0, 0], requires_grad=True)
    graph, h = Graph([0, 0], [1, 2], weight), torch.ones(3, 1, 1)
    weight.data = torch.tensor([0.0, 2])
    assert Walker(graph)([0], 2).tolist() == [[0, 2]]
    assert Packed(graph)[[0]].graph.weight.tolist() == [0, 2]
    assert next(iter(NeighborLoader(graph, [2], [1]))).graph.weight.tolist() == [2]
    weight.data[1] = torch.nan
    assert ops.attend(graph, h, h, h)[2].isnan()
    weight.data = torch.ones(1)
    for call in (lambda: ops.attend(graph, h, h, h)), (lambda: ops.pagerank(graph)):
        with pytest.raises(DataError, match="shape"):
            call()


def test_graph_built_in_inference_mode_supports_training():
    with torch.inference_mode():
        graph = Graph([0], [1], [2.0])
    messages = torch.ones(1, 1, requires_grad=True)
    ops.to_nodes(graph, messages, weight=graph.get_edge_weight(messages)).sum().backward()
    assert messages.grad == 2


def test_indexed_rows_read_the_current_table_or_raise():
    table = torch.arange(6.0).view(3, 2).clone()
    shared, resized = IndexedRows(table, [2]), IndexedRows(table, [2])
    table.share_memory_().add_(1)
    assert shared.to_dense().tolist() == [[5, 6]]
    table.data = torch.ones(1, 2)
    with pytest.raises(ValueError, match="has changed"):
        resized.to_dense()
    with pytest.raises(ValueError, match="float32 matrix"):
        IndexedRows(torch.ones(3, 2, 2), [0])
    with pytest.raises(DataError, match="is -1"):
        IndexedRows.from_table(table.double(), [-1])
