"""Permutation equivariance and invariance, and receptive fields."""

import pytest
import torch
from torch.testing import assert_close

import khop
from khop import Graph, nn, ops
from tests.nn.helpers import create_gnn, replace_graph_fields


def apply_before_and_after_permutation(function, graph, edge_features=0):
    """Return the output before and after permuting nodes and edges, and the node order."""
    graph = replace_graph_fields(graph, weight=torch.rand(graph.num_edges))
    nodes, edges = torch.randperm(graph.num_nodes), torch.randperm(graph.num_edges)
    edge_index = [nodes.argsort()[endpoints[edges]] for endpoints in (graph.source, graph.target)]
    shuffled = Graph(*edge_index, graph.weight[edges], len(nodes), relation=graph.relation[edges])
    h = torch.randn(len(nodes), 5)
    edge_inputs = [torch.randn(len(edges), edge_features)] if edge_features else []
    return (
        function(graph, h, *edge_inputs),
        function(shuffled, h[nodes], *(e[edges] for e in edge_inputs)),
        nodes,
    )


def assert_equivariant(function, graph, edge_features=0):
    before, after, order = apply_before_and_after_permutation(function, graph, edge_features)
    assert_close(after, before[order], rtol=1e-4, atol=1e-4)


def assert_invariant(function, graph):
    before, after, _ = apply_before_and_after_permutation(function, graph)
    assert_close(after, before, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("edge_features", [0, 3])
def test_layers_are_permutation_equivariant(graph, layer_type, edge_features):
    assert_equivariant(create_gnn(layer_type, edge_features=edge_features), graph, edge_features)


@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
def test_pooling_is_permutation_invariant(graph, reduce):
    network = create_gnn("gin")
    assert_invariant(lambda graph, h: ops.pool(graph, network(graph, h), reduce), graph)


def test_the_graph_embedding_is_permutation_invariant(graph):
    layer = nn.GraphNetwork(5, 4)
    assert_invariant(lambda graph, h: layer(graph, h)[2], graph)


def test_an_mlp_on_adjacency_rows_is_not_equivariant_or_invariant(graph):
    mlp = nn.MLP(12 + 5, 16, 4)

    def apply_mlp(graph, h):
        return mlp(torch.cat([ops.aggregate(graph, torch.eye(12)), h], 1))

    with pytest.raises(AssertionError, match="not close"):
        assert_equivariant(apply_mlp, graph)
    with pytest.raises(AssertionError, match="not close"):
        assert_invariant(lambda graph, h: ops.pool(graph, apply_mlp(graph, h)), graph)


def find_receptive_field(node, network, graph):
    """The nodes whose features affect the output of `node`."""
    h = torch.randn(graph.num_nodes, 5, requires_grad=True)
    (gradient,) = torch.autograd.grad(network(graph, h)[node, 0], h)
    return gradient.any(1).nonzero().flatten().tolist()


@pytest.mark.parametrize("depth", [1, 2, 3])
@pytest.mark.parametrize("residual", [False, True])
def test_k_layers_have_a_receptive_field_of_k_hops(layer_type, depth, residual):
    network = create_gnn(
        layer_type, [5, *[32] * (depth - 1), 32], residual=residual, activation="elu"
    )
    receptive_field = find_receptive_field(5, network, khop.chain(11))
    if layer_type == "graphnetwork" and depth > 1:  # Through the graph features.
        assert receptive_field == list(range(11))
    else:
        assert receptive_field == list(range(5 - depth, 5 + depth + 1))


@pytest.mark.parametrize(("directed", "expected"), [(False, [1, 2, 3]), (True, [1, 2, 3, 4, 5])])
def test_messages_flow_from_source_to_target_unless_directed(directed, expected):
    path = Graph(range(6), range(1, 7))
    assert (
        find_receptive_field(3, create_gnn("sage", [5, 32, 3], directed=directed), path) == expected
    )
