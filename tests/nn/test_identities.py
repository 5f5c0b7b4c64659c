"""Mathematical identities of the layers, in values and gradients."""

import pytest
import torch
from torch.nn.functional import leaky_relu

import khop
from examples.convolution import convert_convolution_weights
from examples.transformer import convert_encoder_weights
from khop import Graph, nn, ops
from tests.nn.helpers import assert_layers_match, replace_graph_fields
from tests.reference import assert_matches


def to_dense_adjacency(graph):
    """Return the adjacency matrix whose row v sums the weights of the edges into v."""
    weight = torch.ones(graph.num_edges) if graph.weight is None else graph.weight
    empty = torch.zeros(graph.num_nodes, graph.num_nodes)
    return empty.index_put((graph.target, graph.source), weight, accumulate=True).double()


@pytest.mark.parametrize("reach", [1, 2])
@pytest.mark.parametrize("shape", [(5, 7), (1, 4), (9,), (2,)])
def test_relational_on_a_grid_or_chain_is_a_convolution(shape, reach):
    build, layer_class = (
        (khop.grid, torch.nn.Conv2d) if len(shape) == 2 else (khop.chain, torch.nn.Conv1d)
    )
    graph, kernel_size = build(*shape, reach=reach), 2 * reach + 1
    assert_layers_match(
        (
            nn.Relational(3, 4, kernel_size ** len(shape) - 1),
            lambda call, x: call(graph, x.flatten(1).T),
        ),
        (layer_class(3, 4, kernel_size, padding="same"), lambda call, x: call(x).flatten(1).T),
        convert_convolution_weights,
        torch.randn(3, *shape),
    )


def assert_matches_encoder_layer(graph, encode):
    encoder = torch.nn.TransformerEncoderLayer(8, nhead=2, dim_feedforward=12, dropout=0.0)
    assert_layers_match(
        (nn.GraphTransformer(8, 8, heads=2, feed_forward=12), lambda call, h: call(graph, h)),
        (encoder, encode),
        convert_encoder_weights,
        torch.randn(graph.num_nodes, 8),
    )


@pytest.mark.parametrize("sizes", [[7], [4, 1, 6]])
@pytest.mark.parametrize("has_explicit_edges", [False, True])
def test_graph_transformer_on_complete_graphs_is_an_encoder_layer(sizes, has_explicit_edges):
    graph = (
        replace_graph_fields(khop.complete(sizes)) if has_explicit_edges else khop.complete(sizes)
    )
    assert_matches_encoder_layer(
        graph, lambda call, h: torch.cat([call(x) for x in h.split(sizes)])
    )


def test_graph_transformer_on_any_graph_is_an_encoder_layer_under_a_mask():
    mask = (torch.rand(9, 9) < 0.3) | torch.eye(9, dtype=torch.bool)
    target, source = mask.nonzero().T
    assert_matches_encoder_layer(
        Graph(source, target), lambda call, h: call(h, mask.double().log())
    )


DENSE_SCORES = {
    "dot": lambda q, k, _: (q * k).sum(-1) / q.shape[-1] ** 0.5,
    "additive": lambda q, k, _: leaky_relu(q + k, 0.2),
    "gatv2": lambda q, k, vector: (leaky_relu(q + k, 0.2) * vector).sum(-1),
}


@pytest.mark.parametrize("score", DENSE_SCORES)
def test_attention_is_dense_attention_under_a_mask(graph, score):
    mask = (to_dense_adjacency(graph) + torch.eye(12)).log()  # -inf where there is no edge.

    def sparse(query, key, value, vector):
        vector = vector if score == "gatv2" else None
        return ops.attend(graph, query, key, value, score, vector=vector, self_loops=True)

    def dense(query, key, value, vector):
        scores = DENSE_SCORES[score](query[:, None], key[None], vector) + mask[..., None]
        return torch.einsum("vuh,uhd->vhd", scores.softmax(1), value)

    query, key = torch.randn(2, 12, 2) if score == "additive" else torch.randn(2, 12, 2, 3)
    assert_matches(sparse, dense, query, key, torch.randn(12, 2, 5), torch.randn(2, 3))


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("layer_class", "score_parameters", "value"),
    [
        (nn.GAT, ("at_source", "at_target"), lambda layer: (layer.weight, None)),
        (nn.GATv2, ("vector",), lambda layer: layer.key.parameters()),
        (nn.DotAttention, ("query.weight", "query.bias"), lambda layer: layer.value.parameters()),
    ],
)
def test_uniform_attention_matches_mean_aggregation(
    graph, layer_class, score_parameters, value, weighted
):
    graph = replace_graph_fields(graph, weight=torch.rand(graph.num_edges) if weighted else None)
    layer, self_loops = layer_class(5, 6, heads=2), layer_class is not nn.DotAttention
    for name in score_parameters:
        torch.nn.init.zeros_(layer.get_parameter(name))

    def mean(h):
        return ops.aggregate(
            graph, ops.linear(h.float(), *value(layer)), "mean", self_loops=self_loops
        )

    assert_matches(lambda h: layer(graph, h), lambda h: mean(h).double(), torch.randn(12, 5))


@pytest.mark.parametrize("norm", ["symmetric", "mean", "none"])
def test_gcn_matches_its_equation(graph, norm):
    graph = replace_graph_fields(graph, weight=torch.rand(graph.num_edges))
    layer, matrix = nn.GCN(5, 4, norm), to_dense_adjacency(graph) + torch.eye(12)
    degree = matrix.sum(1, keepdim=True)
    matrix /= {"symmetric": (degree * degree.T).sqrt(), "mean": degree, "none": 1}[norm]
    weight, bias = layer.weight.double(), torch.nn.init.normal_(layer.bias).double()
    assert_matches(
        lambda h: layer(graph, h), lambda h: matrix @ h @ weight.T + bias, torch.randn(12, 5)
    )
