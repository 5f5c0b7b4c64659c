"""`GNN` and its options."""

import pytest
import torch
from scipy.sparse import csr_array
from torch.nn import functional
from torch.testing import assert_close

from khop import nn
from khop.graph import SparseMatrix
from tests.nn.helpers import create_gnn, replace_graph_fields

RESIDUAL_OPTIONS = {"norm": True, "residual": True, "feed_forward": True}
ALL_OPTIONS = RESIDUAL_OPTIONS | {"directed": True, "edge_features": 3, "bases": 2}


@pytest.fixture
def h():
    return torch.randn(12, 5)


@pytest.fixture
def edges(graph):
    return torch.randn(graph.num_edges, 3)


def compute_gradients(out, network):
    parameters = list(network.parameters())
    return torch.autograd.grad(out.square().mean(), parameters, materialize_grads=True)


@pytest.mark.parametrize("activation", ["relu", "gelu", "elu"])
@pytest.mark.parametrize("norm", [False, True])
def test_default_stack_alternates_layers_and_activations(graph, h, activation, norm):
    network = create_gnn("gcn", [5, 8, 6, 3], activation=activation, norm=norm)
    expected = h
    for layer in network.layers[:-1]:
        expected = layer(graph, expected)
        expected = functional.layer_norm(expected, expected.shape[1:]) if norm else expected
        expected = getattr(functional, activation)(expected)
    assert_close(network(graph, h), network.layers[-1](graph, expected))


@pytest.mark.parametrize("feed_forward", [False, True])
def test_a_residual_stack_adds_each_block_to_its_input(graph, h, feed_forward):
    network = create_gnn("sage", **RESIDUAL_OPTIONS | {"feed_forward": feed_forward})
    expected = network.lead_in(h).relu()
    for index, layer in enumerate(network.layers):
        update = layer(graph, network.norms[index](expected)).relu()
        expected = expected + (network.feed_forward[index](update) if feed_forward else update)
    assert_close(network(graph, h), network.lead_out(network.norms[-1](expected)))


def test_directed_adds_a_layer_over_the_reversed_edges(graph, h):
    network = create_gnn("sage", [5, 3], directed=True)
    reversed_graph = replace_graph_fields(graph, source=graph.target, target=graph.source)
    (layer,) = network.layers
    assert_close(network(graph, h), layer.incoming(graph, h) + layer.outgoing(reversed_graph, h))


def test_edge_features_and_weights_affect_the_output(graph, layer_type, h, edges):
    network, weighted = (
        create_gnn(layer_type, edge_features=3),
        replace_graph_fields(graph, weight=torch.rand(len(edges))),
    )
    out = network(graph, h, edges)
    assert not torch.allclose(out, network(graph, h, edges.flip(0)), atol=1e-4)
    assert not torch.allclose(out, network(weighted, h, edges), atol=1e-4)


@pytest.mark.parametrize("options", [{}, RESIDUAL_OPTIONS])
def test_a_weight_of_zero_removes_an_edge(graph, layer_type, h, edges, options):
    edge_mask = torch.rand(graph.num_edges) < 0.7
    kept_edges = {
        name: getattr(graph, name)[edge_mask] for name in ("source", "target", "relation")
    }
    network = create_gnn(layer_type, edge_features=3, **options)
    expected = network(replace_graph_fields(graph, **kept_edges), h, edges[edge_mask])
    assert_close(network(replace_graph_fields(graph, weight=edge_mask.float()), h, edges), expected)


@pytest.mark.parametrize("widths", [[5, 8, 4], [5, 4, 4]])
def test_the_last_layer_outputs_unnormalised_logits(graph, layer_type, h, widths):
    """A norm at the end would give every row the same mean."""
    assert create_gnn(layer_type, widths)(graph, h).mean(1).std() > 1e-4


@pytest.mark.parametrize("options", [{}, RESIDUAL_OPTIONS])
def test_sparse_input_matches_dense_input(graph, layer_type, h, options):
    network, h = create_gnn(layer_type, **options), h.relu()
    sparse, dense = network(graph, SparseMatrix.from_scipy(csr_array(h.numpy()))), network(graph, h)
    assert_close(sparse, dense, rtol=1e-4, atol=1e-4)
    assert_close(
        compute_gradients(sparse, network), compute_gradients(dense, network), rtol=1e-3, atol=1e-3
    )


@pytest.mark.parametrize(
    ("layer_type", "options"),
    [("gcn", {"dropout": 0.5}), ("gcn", {"dropout": 0.5} | RESIDUAL_OPTIONS)]
    + [
        (layer_type, {"attention_dropout": 0.5})
        for layer_type in ("gat", "gatv2", "dot", "transformer")
    ],
)
def test_dropout_depends_on_the_seed_and_is_off_in_eval_mode(graph, layer_type, options, h):
    network = create_gnn(layer_type, **options)

    def forward_with_seed(seed):
        torch.manual_seed(seed)
        return network(graph, h)

    assert torch.equal(forward_with_seed(1), forward_with_seed(1))
    assert not torch.equal(forward_with_seed(1), forward_with_seed(2))
    network.eval()
    assert torch.equal(forward_with_seed(1), forward_with_seed(2))


def test_network_with_all_options_fits_random_labels(graph, layer_type, h, edges):
    network, labels = create_gnn(layer_type, [5, 16, 3], **ALL_OPTIONS), torch.randint(3, (12,))
    optimizer = torch.optim.Adam(network.parameters(), lr=0.02)
    for _ in range(25):
        optimizer.zero_grad()
        functional.cross_entropy(network(graph, h, edges), labels).backward()
        optimizer.step()
    assert torch.equal(network(graph, h, edges).argmax(1), labels)


def test_compiles_fullgraph(graph, layer_type, h, edges):
    torch.compiler.reset()
    network = create_gnn(layer_type, norm=True, edge_features=3)
    compiled = torch.compile(network, fullgraph=True, backend="aot_eager")(graph, h, edges)
    eager = network(graph, h, edges)
    assert_close(
        (compiled, compute_gradients(compiled, network)), (eager, compute_gradients(eager, network))
    )


@pytest.mark.parametrize("options", [{}, RESIDUAL_OPTIONS])
def test_runs_under_bfloat16_autocast(graph, layer_type, h, edges, options):
    network = create_gnn(layer_type, edge_features=3, **options)
    with torch.autocast("cpu", torch.bfloat16):
        autocast_output = network(graph, h, edges)
    float32_output = network(graph, h, edges)
    assert_close(
        autocast_output.float(),
        float32_output,
        rtol=0,
        atol=0.05 * float32_output.abs().max().item(),
    )
    flat_gradients = [
        torch.cat([g.flatten() for g in compute_gradients(out, network)])
        for out in (autocast_output, float32_output)
    ]
    assert functional.cosine_similarity(*flat_gradients, dim=0) > 0.98


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.GNN("gnc", [5, 3]), "kind must be one of"),
        (lambda: nn.GNN("gcn", [5]), "input and output widths"),
        (lambda: nn.GNN("gcn", [5, 8, 6, 3], residual=True), "must be equal"),
        (lambda: nn.GNN("gat", [5, 8, 3], heads=3), "8 is not divisible by heads=3"),
        (lambda: nn.GCN(5, 3, norm="both"), "norm must be one of"),
    ],
)
def test_invalid_options_are_rejected(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_unexpected_or_missing_edge_features_are_rejected(graph, layer_type, h, edges):
    with pytest.raises(ValueError, match="built without edge_features"):
        create_gnn(layer_type)(graph, h, edges)
    with pytest.raises(ValueError, match="built with edge_features"):
        create_gnn(layer_type, edge_features=3)(graph, h)
