import pytest
import torch
from torch.testing import assert_close

from khop import Graph, ops
from tests.reference import assert_matches


def compute_expected(graph, h, edges, weight, bias, root_weight):
    messages = (h[graph.source] + edges.to(h.dtype) @ weight.T + bias).relu()
    return (root_weight * h).index_add(0, graph.target, messages)


@pytest.mark.parametrize("root_weight", [0.0, 1.5])
@pytest.mark.parametrize(("width", "features"), [(1, 1), (16, 3), (147, 5), (8, 40)])
def test_matches_dense(graph, width, features, root_weight):
    edges = torch.randn(graph.num_edges, features).relu()  # Half are zeros, which a kernel skips.
    assert_matches(
        lambda h, weight, bias: ops.sum_rectified(graph, h, edges, weight, bias, root_weight),
        lambda h, weight, bias: compute_expected(graph, h, edges, weight, bias, root_weight),
        torch.randn(graph.num_nodes, width),
        torch.randn(width, features),
        torch.randn(width),
    )


def test_compiles_fullgraph(small_graph):
    edges = torch.randn(6, 2)
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((5, 4), (4, 2), (4,))]

    def compute_loss(h, weight, bias):
        return ops.sum_rectified(small_graph, h, edges, weight, bias, 1.0).square().sum()

    compiled = torch.compile(compute_loss, fullgraph=True, backend="aot_eager")
    assert_close(
        *(torch.autograd.grad(function(*inputs), inputs) for function in (compiled, compute_loss))
    )


def test_shapes_are_checked():
    with pytest.raises(ValueError, match="edges must have the shape"):
        ops.sum_rectified(Graph([0], [1]), *map(torch.ones, ((2, 4), (3, 2), (4, 2), 4)))
