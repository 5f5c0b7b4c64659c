"""Accelerated layers are drop-in replacements for PyG's layers."""

import pickle
from copy import deepcopy
from functools import partial
from types import MethodType

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.functional import dropout
from torch.nn.utils import prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_geometric import nn as pyg
from torch_geometric.explain import Explainer, GNNExplainer

import khop

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

LAYERS = {
    "gcn": lambda: pyg.GCNConv(5, 6),
    "sage": lambda: pyg.SAGEConv(5, 6),
    "gin": lambda: pyg.GINConv(nn.Linear(5, 6), train_eps=True),
    "gat": lambda: pyg.GATConv(5, 3, heads=2),
    "gatv2": lambda: pyg.GATv2Conv(5, 3, heads=2),
    "transformer": lambda: pyg.TransformerConv(5, 3, heads=2),
}


@pytest.fixture(autouse=True)
def _set_seed():
    torch.manual_seed(0)


@pytest.fixture(params=LAYERS)
def layer(request):
    return LAYERS[request.param]()


@pytest.fixture
def operator_calls(monkeypatch):
    """The names of the message passing operators of khop that have run."""
    calls = []

    def record_call(name, operator, *arguments, **options):
        calls.append(name)
        return operator(*arguments, **options)

    for name in "aggregate", "convolve", "attend":
        monkeypatch.setattr(khop.ops, name, partial(record_call, name, getattr(khop.ops, name)))
    return calls


def make_inputs(dtype=torch.float32):
    return torch.randn(12, 5, dtype=dtype), torch.randint(11, (2, 40))


def make_edge_index(num_sources, num_targets):
    return torch.stack([torch.randint(num_sources, (40,)), torch.randint(num_targets, (40,))])


def compute_gradients(out, tensors, **options):
    return torch.autograd.grad(out.square().sum(), [*tensors], materialize_grads=True, **options)


def test_sequential_is_accelerated_and_respects_eval_mode(operator_calls):
    steps = [(pyg.GCNConv(5, 6), "x, e -> x"), nn.Dropout(0.5), (pyg.GATConv(6, 2), "x, e -> x")]
    model, inputs = pyg.Sequential("x, e", steps), make_inputs()
    expected = deepcopy(model).eval()(*inputs)
    accelerated = khop.accelerate(model).eval()
    for copy in accelerated, deepcopy(accelerated), pickle.loads(pickle.dumps(accelerated)):
        operator_calls.clear()
        assert_close(copy(*inputs), expected)
        assert operator_calls == ["convolve", "attend"]
    assert not torch.allclose(model(*inputs), expected)
    assert len(operator_calls) == 2


class IndirectModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = pyg.SAGEConv(5, 5), pyg.GCNConv(5, 5)
        self.steps = [self.first, partial(self.second.forward, edge_weight=None)]
        self.drop = lambda x: dropout(x, 0.5, self.training)
        self.first.register_forward_hook(self.save_activation)

    def save_activation(self, module, inputs, out):
        self.activation = out.detach()

    def forward(self, x, edge_index):
        for step in self.steps:
            x = self.drop(step(x, edge_index))
        return x


def test_lists_closures_and_bound_methods_refer_to_the_accelerated_model(operator_calls):
    model, inputs = IndirectModel(), make_inputs()
    accelerated = khop.accelerate(model).eval()
    actual = accelerated(*inputs)
    assert len(operator_calls) == 2
    assert_close(actual, model.eval()(*inputs))
    assert_close(accelerated.activation, model.activation)


@pytest.mark.parametrize("accelerate_first", [False, True])
def test_to_hetero_is_accelerated(accelerate_first, operator_calls):
    sizes = {"user": 12, "item": 7, "shop": 3}
    x = {name: torch.randn(size, 5) for name, size in sizes.items()}
    edges = {(a, "to", b): make_edge_index(sizes[a], sizes[b]) for a in sizes for b in sizes}
    base = pyg.GraphSAGE(5, 4, 2)
    model = pyg.to_hetero(base, ([*x], [*edges]))
    if accelerate_first:
        accelerated = pyg.to_hetero(khop.accelerate(base), ([*x], [*edges]))
        accelerated.load_state_dict(model.state_dict())
    else:
        accelerated = khop.accelerate(model)
        assert not accelerated.not_accelerated
    assert_close(accelerated(x, edges), model(x, edges))
    assert len(operator_calls) == 2 * len(edges)


@pytest.mark.parametrize("size", [(12, 7), (7, 12), (12, 12)])
@pytest.mark.parametrize(
    "make_layer",
    [
        lambda: pyg.SAGEConv((5, 4), 6, project=True),
        lambda: pyg.SAGEConv((-1, -1), 2),
        lambda: pyg.GATConv((5, 4), 3, heads=2, edge_dim=2, fill_value=0.5, residual=True),
        lambda: pyg.GATv2Conv((5, 4), 3, heads=2, edge_dim=2, add_self_loops=False),
        lambda: pyg.TransformerConv((5, 4), 3, heads=2, edge_dim=2, beta=True),
    ],
)
def test_bipartite_layers_match_pyg(make_layer, size, operator_calls):
    layer = make_layer().double()
    x = [torch.randn(rows, width).double() for rows, width in zip(size, (5, 4), strict=True)]
    inputs = [tuple(tensor.requires_grad_() for tensor in x), make_edge_index(*size)]
    inputs += [torch.randn(40, 2).double()] * hasattr(layer, "edge_dim")
    accelerated, expected = khop.accelerate(layer), layer(*inputs)
    actual, tensors = accelerated(*inputs), [*x, *layer.parameters()]
    assert len(operator_calls) == 1
    assert_close(actual, expected)
    assert_close(compute_gradients(actual, tensors), compute_gradients(expected, tensors))


@pytest.mark.parametrize("converted", ["original", "accelerated"])
def test_state_dicts_match_after_dtype_conversion_and_training(converted):
    model = pyg.GIN(5, 8, 2, 3, norm="batch_norm")
    accelerated = khop.accelerate(model)
    (model if converted == "original" else accelerated).double()
    optimizer = torch.optim.SGD(accelerated.parameters(), 0.01)
    accelerated(*make_inputs(torch.float64)).square().mean().backward()
    optimizer.step()
    assert model.norms[0].module.running_mean.any()
    assert_close(model.state_dict(), accelerated.state_dict(), rtol=0, atol=0)
    model.load_state_dict(pyg.GIN(5, 8, 2, 3, norm="batch_norm").state_dict(), assign=True)
    assert_close(model.state_dict(), accelerated.state_dict(), rtol=0, atol=0)


def compute_penalty_gradients(layer, *inputs):
    tensors = [x for x in (*inputs, *layer.parameters()) if x.requires_grad]
    first = compute_gradients(layer(*inputs), tensors, create_graph=True)
    return first, compute_gradients(torch.cat([tensor.flatten() for tensor in first]), tensors)


def test_second_derivatives_match_pyg(layer, operator_calls):
    x, edge_index = make_inputs(torch.float64)
    inputs = x.requires_grad_(), edge_index
    actual = compute_penalty_gradients(khop.accelerate(layer.double()), *inputs)
    assert operator_calls
    assert_close(actual, compute_penalty_gradients(layer, *inputs))


@pytest.mark.parametrize(
    "layer_class", [pyg.GATConv, partial(pyg.GATv2Conv, share_weights=True), pyg.TransformerConv]
)
def test_second_derivatives_with_edge_features_and_dropout(layer_class):
    layer = layer_class(5, 2, heads=2, edge_dim=2, dropout=0.4).double().eval()
    (x, edge_index), edge_attr = make_inputs(torch.float64), torch.randn(40, 2).double()
    inputs = x.requires_grad_(), edge_index, edge_attr.requires_grad_()
    accelerated = khop.accelerate(layer)
    expected = compute_penalty_gradients(layer, *inputs)
    assert_close(compute_penalty_gradients(accelerated, *inputs), expected)

    def run_with_fixed_mask(x):
        torch.manual_seed(1)
        return accelerated.train()(x, *inputs[1:])

    out = run_with_fixed_mask(x)
    assert_close(compute_gradients(out, [x], create_graph=True), compute_gradients(out, [x]))
    assert torch.autograd.gradgradcheck(run_with_fixed_mask, x, fast_mode=True)


def test_function_transforms_match_pyg(layer):
    x, edge_index = make_inputs()

    def apply_transforms(model):
        def compute_loss(parameters, x):
            return torch.func.functional_call(model, parameters, (x, edge_index)).square().sum()

        parameters, batch = dict(model.named_parameters()), torch.stack([x, 2 * x])
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(model(forward_ad.make_dual(x, x), edge_index)).tangent
        return (
            torch.func.vmap(torch.func.grad(compute_loss), (None, 0))(parameters, batch),
            torch.func.jvp(lambda x: model(x, edge_index), (x,), (x,)),
            torch.autograd.functional.jacobian(lambda x: model(x, edge_index), x, vectorize=True),
            tangent,
        )

    assert_close(apply_transforms(khop.accelerate(layer)), apply_transforms(layer))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_activation_checkpointing(layer, use_reentrant):
    x, edge_index = make_inputs()
    expected = compute_gradients(layer(x.requires_grad_(), edge_index), [x])[0]
    out = checkpoint(khop.accelerate(layer), x, edge_index, use_reentrant=use_reentrant)
    out.square().sum().backward()
    assert_close(x.grad, expected, atol=1e-4, rtol=1e-4)


class Parent(nn.Module):
    def __init__(self, conv):
        super().__init__()
        self.conv = conv

    def forward(self, x: torch.Tensor, edge_index: torch.Tensor) -> torch.Tensor:
        return self.conv(x, edge_index)


@pytest.mark.parametrize("name", ["gcn", "sage", "gin", "transformer"])  # PyG's GATs do not script.
def test_jit_script_keeps_eager_calls_accelerated(name, operator_calls):
    layer = LAYERS[name]()
    accelerated, inputs = khop.accelerate(Parent(layer)), make_inputs()
    assert_close(torch.jit.script(accelerated)(*inputs), layer(*inputs))
    assert_close(accelerated(*inputs), layer(*inputs))
    assert len(operator_calls) == 1
    assert_close(deepcopy(accelerated)(*inputs), layer(*inputs))


def test_scripted_submodule_is_supported(operator_calls):
    model = pyg.GINConv(torch.jit.script(nn.Sequential(nn.Linear(5, 6))))
    assert_close(khop.accelerate(model)(*(inputs := make_inputs())), model(*inputs))
    assert operator_calls


@pytest.mark.parametrize("method", ["fullgraph", "export"])
def test_fullgraph_compile_and_export_fall_back_to_pyg(method):
    torch.compiler.reset()
    layer = pyg.SAGEConv(5, 6)
    if method == "export":
        captured = torch.export.export(khop.accelerate(layer), make_inputs()).module()
    else:
        captured = torch.compile(khop.accelerate(layer), fullgraph=True, backend="eager")
    for inputs in make_inputs(), make_inputs():
        assert_close(captured(*inputs), layer(*inputs))


def override_aggregate(conv):
    conv.aggregate = MethodType(lambda self, inputs, **_: inputs[:12], conv)


def override_propagate(conv):
    original = conv.propagate
    conv.propagate = lambda *arguments, **options: 2 * original(*arguments, **options)


@pytest.mark.parametrize(
    "modify",
    [
        lambda conv: setattr(conv, "flow", "target_to_source"),
        lambda conv: setattr(conv, "aggr_module", pyg.MaxAggregation()),
        lambda conv: setattr(conv, "aggr", "max"),
        lambda conv: conv.register_message_forward_hook(lambda _, inputs, out: 2 * out),
        lambda conv: conv.aggr_module.register_forward_hook(lambda _, inputs, out: 2 * out),
        lambda conv: [
            prune.l1_unstructured(module, "weight", 0.5)
            for module in conv.modules()
            if hasattr(module, "weight")
        ],
        override_aggregate,
        override_propagate,
    ],
)
def test_changes_after_accelerate_take_effect(layer, modify):
    reference, accelerated, inputs = deepcopy(layer), khop.accelerate(layer), make_inputs()
    accelerated(*inputs)
    modify(reference)
    modify(accelerated)
    assert_close(accelerated(*inputs), reference(*inputs))


@pytest.mark.parametrize("sparse", [False, True])
def test_cached_gcn_uses_the_current_edge_index(sparse):
    layer = pyg.GCNConv(5, 6, cached=True)
    accelerated, layer.cached = khop.accelerate(layer), False
    for x, edge_index in make_inputs(), make_inputs():
        assert_close(accelerated(x.to_sparse() if sparse else x, edge_index), layer(x, edge_index))
        assert accelerated._cached_edge_index is not None


def test_explainer_masks_match_pyg_after_deepcopy(operator_calls):
    model, inputs = pyg.GCN(5, 4, 2, 1), make_inputs()
    accelerated = deepcopy(khop.accelerate(model))

    def compute_edge_mask(model):
        torch.manual_seed(0)
        config = {"mode": "regression", "task_level": "node"}
        explainer = Explainer(model, GNNExplainer(3), "model", config, edge_mask_type="object")
        return explainer(*inputs, index=0).edge_mask

    assert_close(compute_edge_mask(accelerated), compute_edge_mask(model))
    operator_calls.clear()
    accelerated(*inputs)
    assert len(operator_calls) == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("autocast_dtype", [torch.bfloat16, torch.float16])
def test_autocast_dtype_matches_pyg(layer, dtype, autocast_dtype):
    inputs = make_inputs(autocast_dtype if dtype == torch.bfloat16 else dtype)
    with torch.autocast("cpu", autocast_dtype):
        assert_close(khop.accelerate(layer)(*inputs), layer(*inputs), atol=0.1, rtol=0.05)


@pytest.mark.parametrize("num_nodes", [0, 3])
def test_edgeless_graph_matches_pyg(layer, num_nodes):
    inputs = torch.randn(num_nodes, 5), torch.empty(2, 0, dtype=torch.long)
    assert_close(khop.accelerate(layer)(*inputs), layer(*inputs))


def test_out_of_range_index_raises_index_error():
    with pytest.raises(IndexError, match="larger than 11"):
        khop.accelerate(pyg.SAGEConv(5, 6))(torch.randn(12, 5), torch.tensor([[12], [0]]))
