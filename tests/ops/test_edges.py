from functools import partial

import pytest
import torch

from khop import Graph, ops
from tests import reference
from tests.reference import assert_matches


def reduce_segments(membership, values, reduce):
    if reduce == "max":
        return reference.segment_max(membership, values)
    return (
        membership
        @ values
        / (membership.sum(1, keepdim=True).clamp(min=1) if reduce == "mean" else 1)
    )


@pytest.mark.parametrize("shape", [(1,), (67,), (3, 20)])
def test_edge_dot(graph, shape):
    assert_matches(
        lambda a, b: ops.edge_dot(graph, a, b),
        lambda a, b: (a[graph.source] * b[graph.target]).sum(-1),
        *torch.randn(2, graph.num_nodes, *shape),
    )


def test_edge_softmax(graph):
    target_incidence = reference.build_incidence(graph.target, graph.num_nodes)
    assert_matches(
        lambda scores: ops.edge_softmax(graph, scores),
        lambda scores: reference.softmax(target_incidence, scores),
        torch.randn(graph.num_edges, 3) * 3 + 100,
    )


def test_edge_softmax_of_masked_edges_is_zero():
    scores = torch.tensor([-torch.inf, -torch.inf, 5])
    assert ops.edge_softmax(Graph([0, 1, 2], [1, 0, 0]), scores).tolist() == [0, 0, 1]


def test_to_edges(graph):
    assert_matches(
        lambda a, b, add: ops.to_edges(graph, a, b, add),
        lambda a, b, add: a[graph.source] + b[graph.target] + add,
        *torch.randn(2, graph.num_nodes, 2, 9),
        torch.randn(graph.num_edges, 2, 9),
    )


@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
def test_to_nodes(graph, reduce):
    target_incidence = reference.build_incidence(graph.target, graph.num_nodes)
    assert_matches(
        lambda messages: ops.to_nodes(graph, messages, reduce),
        lambda messages: reduce_segments(target_incidence, messages, reduce),
        torch.randn(graph.num_edges, 18),
    )


@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
def test_pool_gives_one_row_per_graph_even_if_empty(reduce):
    batch = Graph([0], [1], sizes=[3, 0, 1, 2, 0])
    membership = reference.build_incidence(torch.tensor([0, 0, 0, 2, 3, 3]), 5)
    h = torch.randn(6, 18)
    assert_matches(
        lambda h: ops.pool(batch, h, reduce), lambda h: reduce_segments(membership, h, reduce), h
    )
    assert_matches(lambda g: ops.broadcast(batch, g), lambda g: membership.T @ g, h[:5])


@pytest.mark.parametrize("reduce", ["sum", "mean"])
@pytest.mark.parametrize(("in_width", "out_width"), [(7, 18), (18, 7)])
def test_relate(graph, reduce, in_width, out_width):
    relation = torch.randint(3, (graph.num_edges,)) * 2  # Relations 1 and 3 go unused.
    weight = torch.rand(graph.num_edges)
    graph = Graph(graph.source, graph.target, weight, graph.num_nodes, relation=relation)

    def compute_expected(h, weights, add):
        for relation_id, matrix in enumerate(weights):
            relation_weight = weight.double() * (relation == relation_id)
            add = add + reference.aggregate(graph, h, relation_weight, reduce) @ matrix
        return add

    def compute_actual(h, weights, add):
        return ops.relate(graph, h, weights, reduce, add=add)

    h, add = torch.randn(graph.num_nodes, in_width), torch.randn(graph.num_nodes, out_width)
    weights = torch.randn(5, in_width, out_width)
    assert_matches(compute_actual, compute_expected, h, weights, add)
    assert_matches(
        partial(compute_actual, h), partial(compute_expected, h.double()), weights, add
    )  # Constant features.
