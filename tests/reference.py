"""Dense float64 reference implementations, which share no code with the operators."""

import torch
from torch.testing import assert_close

DEVICE = "cpu"  # The device of the inputs to the function under test.


def assert_matches(function, reference, *inputs, tolerance=2e-5):
    """Compare values and gradients; `reference` gets the inputs in float64."""
    inputs = [x.detach().to(DEVICE).requires_grad_() for x in inputs]
    double_inputs = [x.detach().cpu().double().requires_grad_() for x in inputs]
    actual, expected = function(*inputs), reference(*double_inputs)
    grad_out = torch.randn(expected.shape, dtype=torch.float64)
    options = {"allow_unused": True, "materialize_grads": True}
    actual = (actual, *torch.autograd.grad(actual, inputs, grad_out.to(actual), **options))
    expected = (expected, *torch.autograd.grad(expected, double_inputs, grad_out, **options))
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        scale = max(1.0, expected_tensor.abs().max().item()) if expected_tensor.numel() else 1.0
        assert_close(actual_tensor.cpu().double(), expected_tensor, rtol=0, atol=tolerance * scale)


def get_endpoints(graph, self_loops=False):
    """Return (sources, targets). `self_loops` appends one for each node that has none."""
    source, target = graph.source, graph.target
    has_loop = set(source[source == target].tolist())
    added = [v for v in range(graph.num_nodes) if self_loops and v not in has_loop]
    added = torch.tensor(added, dtype=torch.long)
    return torch.cat([source, added]), torch.cat([target, added])


def build_incidence(nodes, count):
    """Return a [count, len(nodes)] matrix with a 1 at each (nodes[i], i)."""
    return (torch.arange(count)[:, None] == nodes).double()


def segment_max(membership, values):
    """Return the maximum of `values` per row of `membership`, or 0 for an empty row."""
    masked = torch.where(membership[..., None] > 0, values, -torch.inf)
    padding = masked.new_full((len(membership), 1, values.shape[1]), -torch.inf)
    return torch.where(membership.sum(1, True) > 0, torch.cat([masked, padding], 1).amax(1), 0)


def aggregate(graph, h, weight, reduce, self_loops=False):
    source, target = get_endpoints(graph, self_loops)
    weight = torch.cat([weight, weight.new_ones(len(source) - len(weight))])
    target_incidence = build_incidence(target, graph.num_nodes)
    if reduce == "max":
        return segment_max(target_incidence, weight[:, None] * h[source])
    adjacency = (target_incidence * weight) @ build_incidence(source, graph.num_nodes).T
    degree = adjacency.sum(1, keepdim=True)
    inverse = (degree > 0) / (degree + (degree == 0))
    if reduce == "symmetric":
        inverse_sqrt = (degree > 0) / (degree + (degree == 0)).sqrt()
        return (inverse_sqrt * adjacency * inverse_sqrt.T) @ h
    return (inverse * adjacency if reduce == "mean" else adjacency) @ h


def softmax(membership, scores):
    """Return the softmax of `scores`, [edges, heads], within each row of `membership`."""
    exponentials = scores.exp()
    return exponentials / (membership.T @ membership @ exponentials)
