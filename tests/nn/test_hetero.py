"""Typed layers against dense float64 references, in values and gradients."""

import numpy as np
import pytest
import torch

from khop import DataError, HeteroGraph, nn

NUM_NODES = {"user": 9, "items": 9, "shop.tag": 4, "unlinked": 2, "empty": 0}
EDGE_COUNTS = {
    ("user", "buys", "items"): 30,
    ("user", "returns", "items"): 5,
    ("items", "bought by", "user"): 30,
    ("user", "follows", "user"): 12,
    ("shop.tag", "describes", "items"): 8,
    ("items", "has", "shop.tag"): 0,
    ("empty", "of", "user"): 0,
}
WIDTHS = dict.fromkeys(NUM_NODES, 6)
MIXED_WIDTHS = {"user": 6, "items": 4, "shop.tag": 8, "unlinked": 6, "empty": 2}
VARIANTS = ["mean", "sum", "max", "attention"]


def create_edges():
    """Return random edges, with duplicates and isolated nodes, sorted by target."""
    rng = np.random.default_rng(0)
    return {
        key: (
            rng.integers(NUM_NODES[key[0]], size=count),
            np.sort(rng.integers(NUM_NODES[key[2]] - 1, size=count)),
        )
        for key, count in EDGE_COUNTS.items()
    }


def create_layer_and_features(variant, widths=WIDTHS):
    torch.manual_seed(0)
    if variant == "attention":
        layer = nn.HeteroAttention(widths, 5, NUM_NODES, EDGE_COUNTS, heads=2)
    else:
        layer = nn.HeteroSAGE(widths, 5, NUM_NODES, EDGE_COUNTS, variant)
    for parameter in layer.double().parameters():
        torch.nn.init.normal_(parameter)
    h = {k: torch.randn(n, widths[k]).double().requires_grad_() for k, n in NUM_NODES.items()}
    return layer, h


def compute_dense_reference(layer, variant, edges, weights, h):
    out = {}
    for index, (name, count) in enumerate(NUM_NODES.items()):
        linear = layer.output.linears[index]
        widths = {key: h[key[0]].shape[1] for key in EDGE_COUNTS if key[2] == name}
        widths = dict(sorted([*widths.items(), ("root", h[name].shape[1])], key=lambda x: x[1]))

        def split_columns(matrix, widths=widths):
            return dict(zip(widths, matrix.split([*widths.values()], 1), strict=True))

        matrices = split_columns(linear.weight)
        out[name] = h[name] @ matrices.pop("root").T + linear.bias
        for key, matrix in matrices.items():
            (source, target), x = edges[key], h[key[0]]
            if not len(source):
                continue
            adjacency = np.zeros((count, len(x)))
            np.add.at(adjacency, (target, source), weights.get(key, 1))
            adjacency = torch.from_numpy(adjacency)
            if variant == "max":
                masked = torch.where(adjacency[..., None] > 0, x, -torch.inf)
                messages = masked.amax(1).nan_to_num(neginf=0)
            elif variant == "attention":
                query = split_columns(layer.query.linears[index](h[name]))[key]
                query, value = query.unflatten(1, (2, -1)), x.unflatten(1, (2, -1))
                scores = torch.einsum("vhd,uhd->hvu", query, value) / value.shape[2] ** 0.5
                scores = scores.exp() * adjacency
                alpha = scores / scores.sum(2, keepdim=True).clamp(min=1e-100)
                messages = torch.einsum("hvu,uhd->vhd", alpha, value).flatten(1)
            else:
                degree = adjacency.sum(1, keepdim=True).clamp(min=1e-100)
                messages = (adjacency / degree if variant == "mean" else adjacency) @ x
            out[name] = out[name] + messages @ matrix.T
    return out


def assert_same_values_and_gradients(actual, expected, inputs):
    torch.testing.assert_close(actual, expected)
    gradients = [
        torch.autograd.grad(
            sum(x.sin().sum() for x in out.values()), inputs, materialize_grads=True
        )
        for out in (actual, expected)
    ]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    ("variant", "is_weighted"),
    [(variant, False) for variant in VARIANTS] + [("mean", True), ("attention", True)],
)
@pytest.mark.parametrize("widths", [WIDTHS, MIXED_WIDTHS])
def test_layer_equals_dense_reference(variant, is_weighted, widths):
    edges, (layer, h) = create_edges(), create_layer_and_features(variant, widths)
    weights = {("user", "buys", "items"): np.linspace(0.1, 3, 30)} if is_weighted else {}
    actual = layer(HeteroGraph(NUM_NODES, edges, weights), h)
    expected = compute_dense_reference(layer, variant, edges, weights, h)
    assert_same_values_and_gradients(actual, expected, [*h.values(), *layer.parameters()])


@pytest.mark.parametrize("variant", ["mean", "attention"])
@pytest.mark.parametrize(
    "num_targets", [{"items": 3, "user": 9, "shop.tag": 0}, {"user": 1}, {"user": 0}]
)
def test_csr_batch_gives_the_leading_rows(variant, num_targets):
    edges, (layer, h) = create_edges(), create_layer_and_features(variant, MIXED_WIDTHS)
    csr = {
        key: (np.append(0, np.bincount(target).cumsum()), source)  # Omits trailing empty rows.
        for key, (source, target) in reversed(edges.items())
        if key != ("items", "has", "shop.tag")
    }
    del h["empty"]
    actual = layer(HeteroGraph.from_csr(NUM_NODES, csr, num_targets), h)
    full = layer(HeteroGraph(NUM_NODES, edges), h)
    expected = {name: full[name][:count] for name, count in num_targets.items()}
    assert_same_values_and_gradients(actual, expected, [*h.values(), *layer.parameters()])


@pytest.mark.parametrize("variant", ["mean", "sum", "max"])
def test_large_graph_path_equals_stacked_path(variant, monkeypatch):
    edges, (layer, h) = create_edges(), create_layer_and_features(variant, MIXED_WIDTHS)
    weights = {("user", "buys", "items"): np.linspace(0.1, 3, 30)}
    graph = HeteroGraph(NUM_NODES, edges, weights, NUM_NODES | {"user": 8})
    expected = layer(graph, h)
    monkeypatch.setattr("khop.nn.hetero._MAX_STACKED_EDGES_PER_TYPE", 0)
    monkeypatch.setattr(layer, "aggregate_rows", None)
    assert_same_values_and_gradients(layer(graph, h), expected, [*h.values(), *layer.parameters()])


def test_attention_starts_equal_to_sage():
    graph, (sage, h) = HeteroGraph(NUM_NODES, create_edges()), create_layer_and_features("mean")
    attention = nn.HeteroAttention(6, 5, NUM_NODES, EDGE_COUNTS, heads=3).double()
    attention.output = sage.output
    torch.testing.assert_close(attention(graph, h), sage(graph, h))


def test_only_the_listed_node_types_have_outputs_and_parameters():
    graph, (full, h) = HeteroGraph(NUM_NODES, create_edges()), create_layer_and_features("mean")
    layer = nn.HeteroSAGE(6, 5, ["user"], EDGE_COUNTS).double()
    layer.load_state_dict({k: x for k, x in full.state_dict().items() if ".0." in k})
    torch.testing.assert_close(layer(graph, h), {"user": full(graph, h)["user"]})


def test_invalid_inputs_are_named():
    edges, (layer, h) = create_edges(), create_layer_and_features("mean")
    graph = HeteroGraph(NUM_NODES, edges)
    with pytest.raises(ValueError, match="no features for the node type 'items'"):
        layer(graph, {"user": h["user"]})
    with pytest.raises(ValueError, match=r"h\['user'\] must have the shape \[9, 6\], not \[8, 6\]"):
        layer(graph, h | {"user": h["user"][1:]})
    with pytest.raises(DataError, match="'blocks'"):
        layer(HeteroGraph(NUM_NODES, edges | {("user", "blocks", "user"): ([0], [1])}), h)
    with pytest.raises(ValueError, match="no entry for the node type 'items'"):
        nn.HeteroSAGE({"user": 6}, 5, ["user"], EDGE_COUNTS)
    csr = {("user", "follows", "user"): (np.array([0, 1]), np.array([1000]))}
    with pytest.raises(DataError, match="must be in range"):
        layer(HeteroGraph.from_csr(NUM_NODES, csr), h)


def test_time_encoder_learns_and_is_constant_beyond_the_training_range():
    encoder, age = nn.TimeEncoder(1), torch.logspace(3, 7, 200)  # 17 minutes to 4 months
    target = age.log().sin()[:, None]
    optimizer = torch.optim.LBFGS(encoder.parameters(), max_iter=50)

    def compute_loss():
        optimizer.zero_grad()
        (loss := (encoder(age) - target).square().mean()).backward()
        return loss

    optimizer.step(compute_loss)
    assert compute_loss() < 0.01
    beyond = encoder(torch.tensor([2e7, 1e9, 1e30, torch.inf]))
    torch.testing.assert_close(beyond, beyond[:1].expand(4, 1))
    assert abs(beyond[0] - target[-1]) < 1
    assert encoder(torch.tensor([torch.nan])) == 0


@pytest.mark.parametrize("signed", [False, True])
def test_time_basis_resolves_minutes_to_decades(signed):
    encoder = nn.TimeEncoder(4, signed)
    age = torch.tensor([0, 60, 120, 86_400, 10**9, 2 * 10**9, -60, -(10**9)])
    basis = encoder.expand_basis(age)
    assert basis.shape == (8, encoder.num_basis) and basis.min() == 0 and basis.max() == 1
    assert len(basis.unique(dim=0)) == (8 if signed else 6)
    assert encoder(age.view(2, 4)).shape == (2, 4, 4)
