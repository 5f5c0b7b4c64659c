import io
from copy import deepcopy

import pytest
import torch
from torch.testing import assert_close
from torch_geometric import EdgeIndex
from torch_geometric import nn as pyg
from torch_geometric.data import Data
from torch_geometric.utils import to_torch_csr_tensor

import khop

ATTENTION_OPTIONS = [{}, {"heads": 2, "concat": False, "bias": False}, {"heads": 3, "edge_dim": 2}]
GAT_OPTIONS = [
    *ATTENTION_OPTIONS,
    {"add_self_loops": False, "negative_slope": 0.5, "residual": True},
]
CASES = [
    *(
        (pyg.GCNConv, options)
        for options in ({}, {"improved": True}, {"normalize": False}, {"add_self_loops": False})
    ),
    *(
        (pyg.SAGEConv, options)
        for options in (
            {},
            {"aggr": "sum", "project": True, "normalize": True},
            {"root_weight": False, "bias": False},
        )
    ),
    *((pyg.GATConv, options) for options in [*GAT_OPTIONS, {"edge_dim": 2, "fill_value": 0.5}]),
    *((pyg.GATv2Conv, options) for options in [*GAT_OPTIONS, {"share_weights": True}]),
    *(
        (pyg.TransformerConv, options)
        for options in [*ATTENTION_OPTIONS, {"beta": True}, {"root_weight": False}]
    ),
    (lambda i, o: pyg.GINConv(pyg.MLP([i, 4, o]), 0.3, train_eps=True), {}),
]


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


def make_edge_index():
    """Return edges with duplicates, a duplicate self-loop and an isolated node."""
    return torch.cat([torch.randint(11, (2, 40)), torch.tensor([[3, 3], [3, 3]])], 1)


def compute_output_and_gradients(model, *inputs):
    out = model(*inputs).relu_()
    trainable = [x for x in (*inputs, *model.parameters()) if x.requires_grad]
    return out, torch.autograd.grad(out.square().sum(), trainable, materialize_grads=True)


@pytest.mark.parametrize(("layer_class", "options"), CASES)
def test_outputs_and_gradients_match_pyg(layer_class, options, monkeypatch):
    layer = layer_class(5, 6, **options).double()
    accelerated, x, edge_index = (
        khop.accelerate(layer),
        torch.randn(12, 5).double().requires_grad_(),
        make_edge_index(),
    )
    monkeypatch.setattr(accelerated, "propagate", None)
    edge_input_cases = [[torch.randn(42, 2)] if "edge_dim" in options else []]
    for edge_inputs in edge_input_cases + [[torch.rand(42) + 0.1]] * (layer_class is pyg.GCNConv):
        inputs = x, edge_index, *(tensor.double().requires_grad_() for tensor in edge_inputs)
        assert_close(
            compute_output_and_gradients(accelerated, *inputs),
            compute_output_and_gradients(layer, *inputs),
        )


@pytest.mark.parametrize("layer_class", [pyg.GCN, pyg.GraphSAGE, pyg.GAT, pyg.GIN])
def test_builtin_pyg_model_shares_parameters_and_state_dict(layer_class):
    model = layer_class(5, 8, 2, 3, norm="batch_norm")
    accelerated, x, edge_index = khop.accelerate(model), torch.randn(12, 5), make_edge_index()
    assert not accelerated.not_accelerated
    assert type(accelerated.convs[0]) is not type(model.convs[0])
    assert list(map(id, accelerated.parameters())) == list(map(id, model.parameters()))
    assert_close(
        compute_output_and_gradients(accelerated, x, edge_index),
        compute_output_and_gradients(model, x, edge_index),
        atol=1e-4,
        rtol=1e-4,
    )
    other = layer_class(5, 8, 2, 3, norm="batch_norm").eval()
    other.load_state_dict(accelerated.state_dict())
    torch.save(accelerated.eval(), file := io.BytesIO())
    for copied in (
        deepcopy(accelerated),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
    ):
        copied.load_state_dict(other.state_dict())
        assert_close(copied(x, EdgeIndex(edge_index)), other(x, edge_index))


def test_in_place_edge_index_update_invalidates_the_cache():
    layer, x, edge_index = pyg.SAGEConv(5, 6), torch.randn(12, 5), make_edge_index()
    accelerated = khop.accelerate(layer)
    for _ in range(6):
        assert_close(accelerated(x, edge_index), layer(x, edge_index))
        # A write through NumPy does not increment PyTorch's version counter.
        edge_index.numpy()[0, 0] = (edge_index[0, 0] + 1) % 12
    assert_close(
        accelerated(larger_x := torch.randn(15, 5), edge_index), layer(larger_x, edge_index)
    )


def test_unsupported_layers_are_unchanged_and_listed(monkeypatch):
    layers = [
        pyg.SAGEConv(5, 5, "max"),
        pyg.GCNConv(5, 5, flow="target_to_source"),
        pyg.SGConv(5, 5),
        pyg.GATConv(5, 5),
    ]
    model = pyg.Sequential("x, index", [(layer, "x, index -> x") for layer in layers])
    with pytest.warns(UserWarning, match="aggr='max'.*flow.*SGConv"):
        accelerated = khop.accelerate(model)
    assert list(accelerated.not_accelerated) == ["module_0", "module_1", "module_2"]
    monkeypatch.setattr(accelerated.module_3, "propagate", None)
    accelerated.module_3.register_forward_hook(lambda _, inputs, out: 2 * out)
    assert_close(
        accelerated(x := torch.randn(12, 5), edge_index := make_edge_index()),
        2 * model(x, edge_index),
    )


def test_unsupported_calls_fall_back_to_pyg():
    x, edge_index = torch.randn(12, 5), make_edge_index()
    lazy, gat = pyg.SAGEConv(-1, 6), pyg.GATConv(5, 6)
    accelerated = khop.accelerate(lazy)
    for inputs in (
        (x, edge_index),
        (x, edge_index),
        ((x, x[:11]), edge_index),
        (x, to_torch_csr_tensor(edge_index, size=12)),
    ):
        assert_close(accelerated(*inputs), lazy(*inputs))
    options = {"return_attention_weights": True}
    assert_close(khop.accelerate(gat)(x, edge_index, **options), gat(x, edge_index, **options))


@pytest.mark.parametrize(
    ("layer_class", "options"), [*CASES, (pyg.GCNConv, {"normalize": False, "bias": False})]
)
def test_autocast_dtype_matches_pyg(layer_class, options):
    layer, inputs = layer_class(5, 6, **options), [torch.randn(12, 5), make_edge_index()]
    inputs += [torch.randn(42, 2)] * ("edge_dim" in options)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(khop.accelerate(layer)(*inputs), layer(*inputs), atol=0.1, rtol=0.05)


def test_a_hook_on_a_linear_layer_takes_effect():
    layer, x, edge_index = pyg.SAGEConv(5, 6), torch.randn(12, 5), make_edge_index()
    layer.lin_l.register_forward_hook(lambda _, inputs, out: 2 * out)
    assert_close(khop.accelerate(layer)(x, edge_index), layer(x, edge_index))


def test_a_transposed_edge_index_is_rejected():
    with pytest.raises(ValueError, match="edge_index"):
        khop.accelerate(pyg.SAGEConv(5, 6))(torch.randn(12, 5), make_edge_index().T)
    with pytest.raises(ValueError, match="edge_index"):
        khop.from_pyg(Data(edge_index=make_edge_index().T, num_nodes=12))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("method", ["trace", "compile"])
def test_traced_or_compiled_model_uses_the_current_edge_index(method):
    layer, x = pyg.GCNConv(5, 6), torch.randn(12, 5)
    accelerated = khop.accelerate(layer)
    if method == "trace":
        accelerated = torch.jit.trace(accelerated, (x, make_edge_index()))
    else:
        accelerated = torch.compile(accelerated, backend="aot_eager")
    for edge_index in make_edge_index(), make_edge_index():
        assert_close(accelerated(x, edge_index), layer(x, edge_index))
