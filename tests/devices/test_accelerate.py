"""Accelerated PyG layers on the other backends."""

import pytest
import torch
from torch.testing import assert_close

import khop

pyg = pytest.importorskip("torch_geometric.nn")
LAYERS = {
    "sage": lambda: pyg.SAGEConv((3, 4), 2),
    "gat": lambda: pyg.GATConv((3, 4), 2, heads=2, edge_dim=2, fill_value=0.5),
    "gatv2": lambda: pyg.GATv2Conv((3, 4), 2, heads=2, edge_dim=2, fill_value=0.5),
    "transformer": lambda: pyg.TransformerConv((3, 4), 2, heads=2, edge_dim=2),
}


@pytest.mark.parametrize("name", LAYERS)
def test_bipartite_layers_match_pyg(device, name, monkeypatch):
    layer = LAYERS[name]().to(device)
    x = torch.randn(3, 3, device=device), torch.randn(5, 4, device=device)
    edge_index = torch.tensor([[0, 1, 2, 2, 0], [4, 4, 0, 2, 1]], device=device)
    edge_attr = [torch.randn(5, 2, device=device)] * (name != "sage")

    def compute_results(module):
        out = module(x, edge_index, *edge_attr)
        return out, torch.autograd.grad(out.square().sum(), list(layer.parameters()))

    expected, accelerated = compute_results(layer), khop.accelerate(layer)
    monkeypatch.setattr(type(layer), "forward", None)  # A fallback to PyG's code would raise.
    assert_close(compute_results(accelerated), expected, atol=1e-5, rtol=1e-4)
