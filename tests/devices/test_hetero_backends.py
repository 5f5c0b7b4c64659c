"""Bipartite graphs and typed layers on the torch and Triton backends."""

import pytest
import torch

from khop import HeteroGraph, nn, ops
from tests import reference
from tests.reference import assert_matches

BUYS, SELLS = ("user", "buys", "item"), ("item", "bought by", "user")
SOURCE, TARGET = torch.tensor([[0, 1, 1, 1], [2, 2, 0, 0]])


@pytest.fixture
def graph():
    return HeteroGraph({"user": 2, "item": 4}, {BUYS: (SOURCE, TARGET), SELLS: (TARGET, SOURCE)})


@pytest.mark.parametrize("edge_type", [BUYS, SELLS])
def test_operators_on_a_bipartite_graph(device, graph, edge_type):
    graph = graph[edge_type]
    source, target = graph.source, graph.target
    incidence, edges = reference.build_incidence(target, graph.num_targets), torch.randn(4, 2)

    def compute_actual(x, y, weight, bias):
        scores = ops.edge_softmax(graph, ops.edge_dot(graph, x, y))
        out = ops.aggregate(graph, x, "max") + ops.aggregate(graph, x, weight=scores)
        out = out + ops.sum_rectified(graph, x, edges.to(device), weight, bias)
        return out + ops.to_nodes(graph, ops.to_edges(graph, x, y))

    def compute_expected(x, y, weight, bias):
        scores = reference.softmax(incidence, (x[source] * y[target]).sum(1, True))
        messages = (scores + 1) * x[source] + y[target]
        messages = messages + (x[source] + edges.double() @ weight.T + bias).relu()
        return reference.segment_max(incidence, x[source]) + incidence @ messages

    shapes = (graph.num_nodes, 3), (graph.num_targets, 3), (3, 2), (3,)
    assert_matches(compute_actual, compute_expected, *map(torch.randn, shapes))


@pytest.mark.parametrize("layer_class", [nn.HeteroSAGE, nn.HeteroAttention])
def test_typed_layers(device, graph, layer_class):
    layer = layer_class(2, 3, ["item"], graph.edge_types)
    names = [name for name, _ in layer.named_parameters()]
    incidence = reference.build_incidence(TARGET, 4)

    def compute_actual(users, items, *parameters):
        state, h = dict(zip(names, parameters, strict=True)), {"user": users, "item": items}
        return torch.func.functional_call(layer, state, (graph, h))["item"]

    def compute_expected(users, items, weight, bias, *query_parameters):
        query = (
            0 * items
            if not query_parameters
            else torch.nn.functional.linear(items, *query_parameters)[:, :2]
        )
        scores = (query[TARGET] * users[SOURCE]).sum(1, True) / 2**0.5
        messages = incidence @ (reference.softmax(incidence, scores) * users[SOURCE])
        return torch.cat([messages, items], 1) @ weight.T + bias

    inputs = torch.randn(2, 2), torch.randn(4, 2), *map(torch.randn_like, layer.parameters())
    assert_matches(compute_actual, compute_expected, *inputs)
