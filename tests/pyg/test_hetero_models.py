"""Heterogeneous models, lazy sizes and calls with two node sets, against PyG."""

from copy import deepcopy
from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torch_geometric import nn as pyg

import khop
from khop.pyg.base import AcceleratedLayer

NUM_NODES, WIDTHS = {"user": 12, "item": 7, "shop": 7}, {"user": 5, "item": 4, "shop": 5}
EDGE_TYPES = [
    ("user", "buys", "item"),
    ("shop", "sells", "item"),
    ("item", "bought_by", "user"),
    ("user", "follows", "user"),
    ("user", "reports", "shop"),  # It has no edges.
]
LAZY_LAYERS = {
    "sage": partial(pyg.SAGEConv, (-1, -1), 6),
    "gat": partial(pyg.GATConv, (-1, -1), 3, heads=2, add_self_loops=False, residual=True),
    "gatv2": partial(pyg.GATv2Conv, (-1, -1), 3, heads=2, add_self_loops=False, residual=True),
    "transformer": partial(pyg.TransformerConv, (-1, -1), 3, heads=2, beta=True),
    "transformer without root": partial(pyg.TransformerConv, (-1, -1), 6, root_weight=False),
}


def create_gin():
    return pyg.GINConv(pyg.Linear(-1, 6), 0.3, train_eps=True)


def create_edge_index(num_sources, num_targets, count=30):
    return torch.stack([torch.randint(size, (count,)) for size in (num_sources, num_targets)])


def create_typed_inputs(widths=WIDTHS):
    torch.manual_seed(0)
    x = {k: torch.randn(n, widths[k]).double().requires_grad_() for k, n in NUM_NODES.items()}
    return x, {
        key: create_edge_index(NUM_NODES[key[0]], NUM_NODES[key[2]], 30 * (key[1] != "reports"))
        for key in EDGE_TYPES
    }


def compute_results(model, features, *inputs):
    """Return the outputs, gradients and initialized parameters of a seeded first call."""
    torch.manual_seed(1)
    out = model(*inputs)
    state = {k: x for k, x in model.named_parameters() if not torch.nn.parameter.is_lazy(x)}
    loss = sum(x.sin().sum() for x in (out.values() if isinstance(out, dict) else [out]))
    gradients = torch.autograd.grad(loss, [*features, *state.values()], materialize_grads=True)
    # The bias of a lazy layer that is never called is uninitialized memory.
    return out, gradients, {name: x for name, x in state.items() if name.endswith("weight")}


def assert_accelerated_matches(model, features, *inputs):
    reference, accelerated = deepcopy(model.double()), khop.accelerate(model)
    assert not accelerated.not_accelerated
    for layer in accelerated.modules():
        if isinstance(layer, AcceleratedLayer):
            layer.propagate = None  # A fallback to PyG's code would raise.
    for _ in range(2):
        assert_close(*(compute_results(x, features, *inputs) for x in (accelerated, reference)))
    assert list(accelerated.state_dict()) == list(reference.state_dict())


class TwoLayers(torch.nn.Module):
    def __init__(self, create_layer):
        super().__init__()
        self.first, self.second = create_layer(), create_layer()

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index).relu(), edge_index)


@pytest.mark.parametrize("name", [*LAZY_LAYERS, "gin"])
def test_lazy_to_hetero_matches_pyg_from_the_first_call(name):
    x, edges = create_typed_inputs(dict.fromkeys(WIDTHS, 5) if name == "gin" else WIDTHS)
    model = pyg.to_hetero(TwoLayers(LAZY_LAYERS.get(name, create_gin)), ([*x], EDGE_TYPES), "mean")
    assert_accelerated_matches(model, x.values(), x, edges)


def test_hetero_conv_matches_pyg():
    x, edges = create_typed_inputs()
    layers = [LAZY_LAYERS[name]() for name in ("sage", "gat", "transformer")]
    convs = dict(zip(EDGE_TYPES, [*layers, pyg.GCNConv(-1, 6), create_gin()], strict=True))
    assert_accelerated_matches(pyg.HeteroConv(convs), x.values(), x, edges)


@pytest.mark.parametrize(
    ("num_targets", "has_target", "size"),
    [
        (9, False, None),
        (4, False, (9, 4)),
        (13, False, (9, 13)),
        (4, False, (None, 4)),
        (9, False, (9, None)),
        (4, True, (9, 4)),
        (4, True, (None, 4)),
    ],
)
@pytest.mark.parametrize("name", ["sage", "gin", "gat", "gat with self-loops"])
def test_size_and_missing_target_features_match_pyg(name, num_targets, has_target, size):
    torch.manual_seed(0)
    x = [torch.randn(count, 5).double().requires_grad_() for count in (9, num_targets)]
    inputs = [(x[0], x[1] if has_target else None), create_edge_index(9, num_targets)]
    layer = LAZY_LAYERS.get(name, create_gin)()
    if name == "gat with self-loops":
        layer, size = (
            pyg.GATConv(5, 3, heads=2, edge_dim=2, fill_value=0.5),
            size and (9, num_targets),
        )
    if "gat" in name:
        inputs.append(torch.randn(30, 2).double())
    assert_accelerated_matches(layer, x, *inputs, size)


def test_inconsistent_size_raises_the_error_of_pyg():
    x, edge_index = torch.randn(9, 5), create_edge_index(9, 4)
    with pytest.raises(ValueError, match="expected size 5"):
        khop.accelerate(pyg.SAGEConv(5, 6))((x, x[:4]), edge_index, (9, 5))


def test_hetero_sage_equals_to_hetero():
    x, edges = create_typed_inputs(dict.fromkeys(WIDTHS, 5))
    model = pyg.to_hetero(pyg.GraphSAGE(5, 6, 1), ([*x], EDGE_TYPES)).double()
    layer = khop.nn.HeteroSAGE(5, 6, x, EDGE_TYPES).double()
    for name, linear in zip(x, layer.output.linears, strict=True):
        convs = [model.convs[0]["__".join(key)] for key in EDGE_TYPES if key[2] == name]
        root_weight = sum(conv.lin_r.weight for conv in convs)
        weight = torch.cat([*(conv.lin_l.weight for conv in convs), root_weight], 1)
        linear.load_state_dict({"weight": weight, "bias": sum(conv.lin_l.bias for conv in convs)})
    assert_close(layer(khop.HeteroGraph(NUM_NODES, edges), x), model(x, edges))
