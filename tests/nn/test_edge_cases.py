"""Edge cases: isolated nodes, empty graphs, zero weights and high degrees."""

import pytest
import torch
from torch.testing import assert_close

import khop
from khop import DataError, Graph, nn, ops
from tests.nn.helpers import create_gnn, replace_graph_fields

EDGELESS, EMPTY = Graph([], [], num_nodes=3), Graph([], [], num_nodes=0)


@pytest.mark.parametrize("case", ["isolated", "edgeless", "empty", "zero weights"])
@pytest.mark.parametrize("edge_features", [0, 3])
def test_nodes_without_messages_have_finite_outputs_and_gradients(
    graph, layer_type, case, edge_features
):
    zero_weighted = replace_graph_fields(graph, weight=torch.zeros(graph.num_edges))
    graph = {"isolated": graph, "edgeless": EDGELESS, "empty": EMPTY}.get(case, zero_weighted)
    network = create_gnn(layer_type, norm=True, edge_features=edge_features)
    h = torch.randn(graph.num_nodes, 5, requires_grad=True)
    out = network(graph, h, torch.randn(graph.num_edges, 3) if edge_features else None)
    gradients = torch.autograd.grad(out.sum(), [h, *network.parameters()], materialize_grads=True)
    assert out.shape == (graph.num_nodes, 3)
    assert all(tensor.isfinite().all() for tensor in [out, *gradients])


@pytest.mark.parametrize("reduce", ["mean", "sum", "max"])
def test_node_without_in_edges_aggregates_to_zero(graph, reduce):
    layer, h = nn.SAGE(5, 4, reduce), -torch.rand(12, 5)
    assert_close(layer(graph, h)[10:], layer.own(h)[10:])


def test_layer_norm_of_a_zero_vector_is_finite(graph):
    network, h = create_gnn("gcn", norm=True), torch.zeros(12, 5, requires_grad=True)
    out = network(graph, h)
    assert out.isfinite().all()
    assert torch.autograd.grad(out.sum(), h)[0].isfinite().all()


@pytest.mark.parametrize("layer_type", ["gcn", "sage", "gat", "gatv2", "dot", "relational"])
def test_negative_weight_error_reports_the_edge_index(layer_type):
    graph = Graph([0, 1, 2], [1, 2, 0], [1.0, 2.0, -3.0])
    with pytest.raises(DataError, match=r"[Ee]dge 2"):
        create_gnn(layer_type)(graph, torch.randn(3, 5))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_high_degree_half_precision_sum_accumulates_in_float32(dtype):
    star = Graph(torch.arange(1, 13_001), torch.zeros(13_000, dtype=torch.long))
    layer, h = nn.GCN(1, 1, "none", self_loops=False).to(dtype), torch.rand(13_001, 1).to(dtype)
    torch.nn.init.ones_(layer.weight)
    assert layer(star, h)[0].item() == pytest.approx(h[1:].double().sum().item(), rel=0.01)


@pytest.mark.parametrize("last_graph", [EDGELESS, EMPTY], ids=["edgeless", "empty"])
def test_batch_matches_individual_graphs(graph, layer_type, last_graph):
    graphs = [graph, khop.chain(4), last_graph]  # The first ends in an isolated node.
    network, features = (
        create_gnn(layer_type),
        [torch.randn(member.num_nodes, 5) for member in graphs],
    )

    def compute_node_and_graph_outputs(graph, h):
        nodes = network(graph, h)
        return nodes, ops.pool(graph, nodes, "mean")

    nodes, pooled = compute_node_and_graph_outputs(Graph.batch(graphs), torch.cat(features))
    individual_outputs = zip(*map(compute_node_and_graph_outputs, graphs, features), strict=True)
    assert len(pooled) == 3
    assert_close(
        [nodes, pooled],
        [torch.cat(outputs) for outputs in individual_outputs],
        rtol=1e-4,
        atol=1e-4,
    )


@pytest.mark.parametrize("last_graph", [EDGELESS, EMPTY], ids=["edgeless", "empty"])
def test_graph_network_returns_one_embedding_per_graph(graph, last_graph):
    batch, layer = Graph.batch([graph, last_graph]), nn.GraphNetwork(5, 4)
    h = torch.randn(batch.num_nodes, 5)
    assert_close(
        layer(batch, h)[2], torch.cat([layer(graph, h[:12])[2], layer(last_graph, h[12:])[2]])
    )


@pytest.mark.parametrize("weighted", [False, True])
def test_the_mean_of_a_million_neighbours_is_exact(weighted):
    leaves, weight = torch.arange(1, 10**6), torch.full([10**6 - 1], 0.3) if weighted else None
    star = Graph(leaves, torch.zeros_like(leaves), weight)
    out = ops.aggregate(star, torch.ones(10**6, 2), "mean", add=torch.tensor([0.0, 1]))
    assert_close(out[:2], torch.tensor([[1.0, 2], [0, 1]]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_complex_accepts_any_strides_and_dtype(dtype):
    decoder, z, relation = nn.ComplEx(4, 2), torch.randn(4, 3).T, torch.tensor([0, 1, 0])
    expected = decoder(z.contiguous(), relation).to(dtype)
    assert_close(decoder.to(dtype)(z.to(dtype), relation), expected, atol=0.05, rtol=0.05)
