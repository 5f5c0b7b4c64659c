import pytest
import torch
from torch.testing import assert_close

from khop import DataError, Graph
from khop.graph import SparseMatrix
from khop.ops import aggregate, convolve
from tests import reference
from tests.reference import assert_matches

REDUCTIONS = ["sum", "mean", "symmetric", "max"]


def replace_weights(graph, weight):
    return Graph(graph.source, graph.target, weight, graph.num_nodes)


@pytest.mark.parametrize("width", [0, 1, 7, 16, 17, 40, 64, 67, 127, 128, 256, 301, 515])
@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_any_width_matches_dense(hub_graph, width, reduce):
    ones = torch.ones(hub_graph.num_edges, dtype=torch.float64)
    assert_matches(
        lambda h: aggregate(hub_graph, h, reduce),
        lambda h: reference.aggregate(hub_graph, h, ones, reduce),
        torch.randn(hub_graph.num_nodes, width),
    )


@pytest.mark.parametrize("self_loops", [False, True])
@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_edge_weights_match_dense_reference(graph, reduce, self_loops):
    h, weight = torch.randn(graph.num_nodes, 19), torch.rand(graph.num_edges) + 0.1

    def compute_expected(h, weight=weight.double()):  # noqa: B008
        return reference.aggregate(graph, h, weight, reduce, self_loops)

    def compute_actual(graph, h, weight=None):
        return aggregate(graph, h, reduce, weight=weight, self_loops=self_loops)

    assert_matches(lambda h: compute_actual(replace_weights(graph, weight), h), compute_expected, h)
    assert_matches(
        lambda h, w: compute_actual(replace_weights(graph, w), h), compute_expected, h, weight
    )
    assert_matches(lambda h, w: compute_actual(graph, h, w), compute_expected, h, weight)


@pytest.mark.parametrize("reduce", REDUCTIONS[:3])
def test_per_head_weights(graph, reduce):
    def compute_expected(h, weight):
        heads = [reference.aggregate(graph, h[:, i], weight[:, i], reduce) for i in range(3)]
        return torch.stack(heads, 1)

    inputs = torch.randn(graph.num_nodes, 3, 5), torch.rand(graph.num_edges, 3) + 0.1
    assert_matches(lambda h, w: aggregate(graph, h, reduce, weight=w), compute_expected, *inputs)


@pytest.mark.parametrize("shape", [(20,), (5, 20)])
@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_add_accepts_a_bias_or_a_matrix(small_graph, reduce, shape):
    assert_matches(
        lambda h, add: aggregate(small_graph, h, reduce, add=add),
        lambda h, add: reference.aggregate(small_graph, h, torch.ones(6).double(), reduce) + add,
        torch.randn(5, 20),
        torch.randn(shape),
    )


@pytest.mark.parametrize("widths", [(3, 8), (8, 3)])
@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_convolve_matches_dense_reference(small_graph, widths, reduce):
    x, weight = torch.randn(5, widths[0]).relu(), torch.randn(widths[::-1])
    sparse = SparseMatrix(*x.nonzero().T, x[x != 0], x.shape)

    def compute_expected(x, weight):
        return reference.aggregate(small_graph, x, torch.ones(6).double(), reduce) @ weight.T

    assert_matches(lambda x, w: convolve(small_graph, x, w, reduce), compute_expected, x, weight)
    assert_matches(
        lambda w: convolve(small_graph, sparse, w, reduce),
        lambda w: compute_expected(x.double(), w),
        weight,
    )


def test_empty_graph():
    assert aggregate(Graph([], []), torch.ones(0, 4), "symmetric", self_loops=True).shape == (0, 4)


@pytest.mark.parametrize("reduce", ["mean", "symmetric"])
@pytest.mark.parametrize("learned", [False, True])
def test_negative_weight_with_normalization_raises(reduce, learned):
    graph = Graph([0, 1, 2], [1, 2, 0], torch.tensor([1, 1, -2.0], requires_grad=learned))
    with pytest.raises(DataError, match="Edge 2"):
        aggregate(graph, torch.ones(3, 2), reduce)


def test_learned_weight_updates_are_visible():
    weight = torch.ones(1, requires_grad=True)
    graph = Graph([0], [1], weight)
    aggregate(graph, torch.ones(2))
    weight.data *= 3
    assert aggregate(graph, torch.ones(2)).tolist() == [0, 3]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_summed_in_float32(dtype):
    h = torch.rand(13_001, 2).to(dtype)
    star = Graph(torch.arange(1, 13_001), torch.zeros(13_000, dtype=torch.long))
    assert_close(aggregate(star, h)[0], h[1:].double().sum(0).to(dtype))


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_nan_propagates_only_to_neighbors(small_graph, reduce):
    h = torch.tensor([0, 0, 0, torch.nan, 0])
    assert aggregate(small_graph, h, reduce).isnan().tolist() == [True, False, False, False, False]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"h": torch.ones(4, 2)}, "one row for each node"),
        ({"reduce": "median"}, "reduce must be"),
        ({"weight": torch.ones(5)}, "weight must have"),
        ({"add": torch.ones(3)}, "add must have"),
    ],
)
def test_invalid_arguments_raise(small_graph, arguments, message):
    with pytest.raises(ValueError, match=message):
        aggregate(small_graph, **{"h": torch.ones(5, 2), **arguments})


def test_column_tiling_is_bitwise_identical():
    graph = Graph(*torch.randint(8000, (2, 400_000)), torch.rand(400_000), num_nodes=8000)
    h, add = torch.randn(2, 8000, 150)
    for addend in add, add[0]:
        column_chunks = zip(h.chunk(2, -1), addend.chunk(2, -1), strict=True)
        chunk_outputs = [aggregate(graph, columns, add=bias) for columns, bias in column_chunks]
        assert torch.equal(aggregate(graph, h, add=addend), torch.cat(chunk_outputs, 1))


def test_frozen_learned_weight_uses_current_values():
    weight, h = torch.ones(2, requires_grad=True), torch.ones(3)
    graph = Graph([0, 1], [1, 2], weight)
    weight.requires_grad_(False).mul_(5)
    assert aggregate(graph, h).tolist() == [0, 5, 5]
    assert aggregate(graph.reversed, h).tolist() == [5, 5, 0]


def test_forward_mode_ad_raises():
    with pytest.raises(NotImplementedError, match="autograd"):
        torch.func.jacfwd(lambda h: aggregate(Graph([0], [1]), h))(torch.ones(2))
