"""The operator tests on the torch and Triton backends: on a GPU if there is one, else on the CPU,
in Triton's interpreter. That is slow, so the graphs are tiny."""

import sys

import pytest
import torch
from torch.testing import assert_close

from khop import DataError, Graph, complete, nn, ops
from khop.ops.backends import selection
from tests import reference
from tests.ops import test_aggregate as aggregate_tests
from tests.ops import test_attend as attend_tests
from tests.ops.test_dense import ACTIVATIONS, FusedNorm
from tests.reference import assert_matches


@pytest.fixture
def graph():
    """Node 0's row and node 1's column span several segments; 2 has a self-loop, 4 no edge."""
    source, target = torch.randint(4, (2, 140))
    target[:70], source[70:], source[-1], target[-1] = 0, 1, 2, 2
    source[(source == 3) & (target == 3)] = 0
    return Graph(source, target, num_nodes=5)


@pytest.mark.parametrize("reduce", aggregate_tests.REDUCTIONS)
def test_aggregate(device, graph, reduce):
    aggregate_tests.test_edge_weights_match_dense_reference(graph, reduce, True)
    aggregate_tests.test_any_width_matches_dense(Graph([], [], num_nodes=2), 3, reduce)


@pytest.mark.parametrize("width", [0, 1, 130])
def test_any_width(device, graph, width):
    aggregate_tests.test_any_width_matches_dense(graph, width, "sum")


def test_per_head_weights_and_add_argument(device, graph):
    aggregate_tests.test_per_head_weights(graph, "sum")
    for add in torch.randn(6), torch.randn(5, 6):
        assert_matches(
            lambda h, add: ops.aggregate(graph, h, add=add),
            lambda h, add: reference.aggregate(graph, h, torch.ones(140).double(), "sum") + add,
            torch.randn(5, 6),
            add,
        )


def test_nan_propagates_only_to_neighbors(device):
    h = torch.tensor([torch.nan, 1, 2], device=device)
    for reduce in "sum", "max":
        result = ops.aggregate(Graph([0, 2, 2], [1, 1, 0]), h, reduce)
        assert result.isnan().tolist() == [False, True, False]


@pytest.mark.parametrize("score", attend_tests.SCORES)
def test_attend(device, graph, score):
    inputs = attend_tests.make_inputs(graph, score)
    attend_tests.assert_attend_matches(graph, score, inputs)
    attend_tests.assert_attend_matches(
        graph, score, inputs | {"bias": torch.randn(140, 2)}, self_loops=True
    )
    subgraph = Graph([0, 1, 1], [1, 1, 2])
    attend_tests.assert_attend_matches(
        subgraph,
        score,
        attend_tests.make_inputs(subgraph, score, has_edge_inputs=True),
        self_loops=True,
    )
    attend_tests.assert_attend_matches(
        pair := complete([2, 1]), score, attend_tests.make_inputs(pair, score, 1)
    )


@pytest.mark.parametrize("score", attend_tests.SCORES)
def test_attend_with_edge_features_on_split_rows(device, graph, score):
    attend_tests.assert_attend_matches(
        graph, score, attend_tests.make_inputs(graph, score, has_edge_inputs=True)
    )


@pytest.mark.parametrize(("heads", "width"), [(3, 5), (3, 130)])  # In one program, and in three.
def test_gatv2_with_shared_keys_and_values(device, graph, heads, width):
    source, target = graph.source, graph.target
    target_incidence = reference.build_incidence(target, 5)

    def compute_expected(query, key, vector):
        scores = (torch.nn.functional.leaky_relu(query[target] + key[source], 0.2) * vector).sum(2)
        return torch.tensordot(
            target_incidence,
            reference.softmax(target_incidence, scores)[..., None] * key[source],
            1,
        )

    assert_matches(
        lambda query, key, vector: ops.attend(graph, query, key, key, "gatv2", vector=vector),
        compute_expected,
        *torch.randn(2, 5, heads, width),
        torch.randn(heads, width) / width**0.5,
    )


@pytest.mark.parametrize("root_weight", [0.0, 1.5])
def test_sum_rectified(device, graph, root_weight):
    edges, target_incidence = torch.randn(140, 3), reference.build_incidence(graph.target, 5)
    assert_matches(
        lambda h, w, b: ops.sum_rectified(graph, h, edges.to(device), w, b, root_weight),
        lambda h, w, b: (
            root_weight * h + target_incidence @ (h[graph.source] + edges.double() @ w.T + b).relu()
        ),
        torch.randn(5, 19),
        torch.randn(19, 3),
        torch.randn(19),
    )


@pytest.mark.parametrize("add_shape", [(130,), (150, 130)])
def test_linear(device, add_shape, monkeypatch):
    monkeypatch.setattr(sys.modules["khop.ops.linear"], "MIN_TRITON_ROWS", 1)
    inputs = torch.randn(150, 67), torch.randn(130, 67), torch.randn(add_shape)
    assert_matches(ops.linear, lambda h, weight, add: h @ weight.T + add, *inputs, tolerance=2e-6)


def test_negative_weights_on_the_device_are_an_error(device):
    weight, h = torch.tensor([1.0, -1.0], device=device), torch.ones(2, 1, 2, device=device)
    with pytest.raises(DataError, match="Edge 1"):
        ops.aggregate(Graph([0, 1], [1, 1]), h, "mean", weight=weight)
    for values in weight, weight.clone().requires_grad_():
        with pytest.raises(DataError, match="Edge 1"):
            ops.attend(Graph([0, 1], [1, 1], values), h, h, h)


def test_attention_mask_and_dropout(device, graph):
    inputs = {
        k: x.to(device).double() for k, x in attend_tests.make_inputs(graph, "dot", 1, 2).items()
    }
    mask = torch.full([140], -torch.inf, device=device, requires_grad=True)
    out = ops.attend(graph, **inputs, bias=mask)
    assert not out.any()
    assert not torch.autograd.grad(out.sum(), mask)[0].any()

    def attend_with_dropout(*args, seed=1):
        torch.manual_seed(seed)
        return ops.attend(graph, *args, dropout=0.5)

    tensors = [x.requires_grad_() for x in inputs.values()]
    assert torch.autograd.gradcheck(attend_with_dropout, tensors, fast_mode=True)
    assert not torch.equal(attend_with_dropout(*tensors), attend_with_dropout(*tensors, seed=2))


def test_edge_dot_softmax_and_pool(device, graph):
    source, target = graph.source, graph.target
    target_incidence = reference.build_incidence(target, 5)
    assert_matches(
        lambda a, b: ops.edge_dot(graph, a, b),
        lambda a, b: (a[source] * b[target]).sum(2),
        *torch.randn(2, 5, 2, 131),
    )
    subgraph = Graph(source[65:75], target[65:75], num_nodes=5)
    assert_matches(
        lambda scores: ops.edge_softmax(subgraph, scores),
        lambda scores: reference.softmax(target_incidence[:, 65:75], scores),
        torch.randn(10, 2),
    )
    batch, membership = (
        Graph([], [], sizes=[3, 0, 2]),
        reference.build_incidence(torch.tensor([0, 0, 0, 2, 2]), 3),
    )
    dense = {
        "sum": lambda h: membership @ h,
        "mean": lambda h: membership @ h / membership.sum(1, keepdim=True).clamp(min=1),
        "max": lambda h: reference.segment_max(membership, h),
    }
    for reduce, compute_expected in dense.items():
        assert_matches(
            lambda h, r=reduce: ops.pool(batch, h, r), compute_expected, torch.randn(5, 3).round()
        )


@pytest.mark.parametrize("use_norm", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activate(device, activation, use_norm):
    def call_with_dropout(function, *args, **options):
        torch.manual_seed(1)
        return function(*args, dropout=0.4, **options)

    def compute_actual(h, residual, bias, scale, shift):
        options = {"bias": bias, "residual": residual}
        if not use_norm:
            return call_with_dropout(ops.activate, h, activation, **options)
        call = lambda **kwargs: torch.func.functional_call(  # noqa: E731
            FusedNorm(37), {"weight": scale, "bias": shift}, (h, activation), options | kwargs
        )
        return call_with_dropout(call)

    def compute_expected(h, residual, bias, scale, shift):
        h = torch.layer_norm(h + bias, [37], scale, shift) if use_norm else h + bias
        return residual + mask * ACTIVATIONS[activation](h)

    mask = call_with_dropout(ops.activate, torch.ones(70, 37, device=device), None).cpu()
    assert mask.unique().tolist() == pytest.approx([0, 1 / 0.6])
    assert mask.mean() == pytest.approx(1, abs=0.06)
    assert_matches(
        compute_actual, compute_expected, *torch.randn(2, 70, 37) * 3, *torch.randn(3, 37)
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_summed_in_float32(device, dtype, monkeypatch):
    if device == "cpu" and selection.forced_backend == "triton":
        dtype = torch.float16  # The interpreter has no bfloat16, which is only compiled here.
        monkeypatch.setattr("khop.kernels.cuda.partition.MAX_SEGMENT_LENGTH", 2000)
    h, star = torch.rand(2, 1, 2).to(device, dtype), Graph([1] * 5000, [0] * 5000)
    assert_close(ops.aggregate(star, h)[0], (5000 * h[1].double()).to(dtype))
    assert_close(ops.attend(Graph([1] * 99, [0] * 99), h, h, h)[0], h[1])
    assert_close(ops.activate(h, "elu"), h)


@pytest.mark.parametrize("layer_type", nn.LAYERS)
def test_every_layer_matches_numba(device, layer_type, monkeypatch):
    graph = Graph([0, 1, 1, 2], [1, 1, 2, 0], [1, 2, 0.5, 3], 4, relation=[0, 1, 1, 0])
    options = {"residual": True, "norm": True} if layer_type in ("sage", "gat") else {}
    network = nn.GNN(layer_type, [3, 4, 2] if options else [3, 2], heads=2, relations=2, **options)
    x = torch.randn(4, 3)

    def compute_results(device):
        out = network.to(device)(graph.to(device), x.to(device))
        weights = list(network.parameters())
        grads = torch.autograd.grad(out.square().sum(), weights, materialize_grads=True)
        return [tensor.cpu() for tensor in (out, *grads)]

    actual = compute_results(device)
    monkeypatch.setattr(selection, "forced_backend", None)
    assert_close(actual, compute_results("cpu"), atol=1e-4, rtol=1e-4)


def test_contrast_matches_numba(device, monkeypatch):
    args = [torch.randn(7, 3), torch.randn(7), torch.randn(2, 4, 3), torch.randint(-1, 8, (7, 2))]
    actual = ops.contrast(*(x.to(device) for x in args), 3.0).cpu()
    monkeypatch.setattr(selection, "forced_backend", None)
    assert_close(actual, ops.contrast(*args, 3.0))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_large_graph_matches_the_cpu_and_is_deterministic(device):
    source, target = torch.randint(20_000, (2, 400_000))
    target[:50_000] = 0
    graph, x = Graph(source, target, num_nodes=20_000), torch.randn(20_000, 96)
    for layer_type in "gcn", "gat", "gatv2", "dot":
        network = nn.GNN(layer_type, [96, 128, 7], heads=4)

        def compute_results(device, network=network):
            out = network.to(device)(graph, x.to(device))
            grads = torch.autograd.grad(out.square().mean(), list(network.parameters()))
            return [tensor.cpu() for tensor in (out, *grads)]

        assert_close(compute_results(device), compute_results(device), atol=0, rtol=0)
        assert_close(compute_results(device), compute_results("cpu"), atol=1e-3, rtol=1e-3)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_graph_replay_draws_new_dropout_masks(device):
    from khop.training.cuda_graph import CudaGraphStep

    graph, x = Graph(*torch.randint(99, (2, 999)), num_nodes=99), torch.randn(99, 8, device=device)
    network = nn.GNN("gat", [8, 16, 2], 0.5, heads=2, attention_dropout=0.5).to(device)
    weights = list(network.parameters())
    step = CudaGraphStep(lambda: torch.autograd.grad(network(graph, x).sum(), weights))
    assert not torch.equal(step()[0].clone(), step()[0])
