import pytest
import torch
from torch.nn.functional import leaky_relu
from torch.testing import assert_close

from khop import Graph, complete
from khop.ops import aggregate, attend
from tests import reference
from tests.reference import assert_matches

SCORES = ["dot", "additive", "gatv2"]


def make_inputs(graph, score, heads=2, width=5, *, has_edge_inputs=False):
    key_shape = (heads,) if score == "additive" else (heads, width)
    shapes = dict.fromkeys(("query", "key"), (graph.num_nodes, *key_shape))
    shapes["value"] = (graph.num_nodes, heads, width + 1)
    if score == "gatv2":
        shapes["vector"] = key_shape
    if has_edge_inputs:
        shapes |= {
            "bias": (graph.num_edges, heads),
            "edges": (graph.num_edges, 3),
            "key_projection": (torch.Size(key_shape).numel(), 3),
            "value_projection": (heads * (width + 1), 3),
        }
    return {name: torch.randn(shape) * 0.7 for name, shape in shapes.items()}


def attend_dense(
    graph, score, self_loops, query, key, value, vector=None, bias=None, edges=None, **projections
):
    source, target = reference.get_endpoints(graph, self_loops)
    target_incidence, num_edges = (
        reference.build_incidence(target, graph.num_nodes),
        graph.num_edges,
    )
    query, key, value = query[target], key[source], value[source]
    if edges is not None:
        means = (
            target_incidence[:, :num_edges]
            @ edges
            / target_incidence[:, :num_edges].sum(1, keepdim=True).clamp(min=1)
        )
        edges = torch.cat([edges, means[target[num_edges:]]])
        key = key + (edges @ projections["key_projection"].T).view(key.shape)
        value = value + (edges @ projections["value_projection"].T).view(value.shape)
    if score == "dot":
        scores = (query * key).sum(2) / key.shape[2] ** 0.5
    else:
        scores = leaky_relu(query + key, 0.2)
        scores = scores if vector is None else (scores * vector).sum(2)
    if bias is not None:
        scores = scores + torch.cat([bias, bias.new_zeros(len(source) - num_edges, bias.shape[1])])
    weights = reference.softmax(target_incidence, scores)
    return torch.einsum("ne,eh,ehd->nhd", target_incidence, weights, value), weights


def assert_attend_matches(graph, score, inputs, self_loops=False):
    def to_kwargs(values):
        return dict(zip(inputs, values, strict=True))

    assert_matches(
        lambda *x: attend(graph, score=score, self_loops=self_loops, **to_kwargs(x)),
        lambda *x: attend_dense(graph, score, self_loops, **to_kwargs(x))[0],
        *inputs.values(),
    )


@pytest.mark.parametrize("has_edge_inputs", [False, True])
@pytest.mark.parametrize("self_loops", [False, True])
@pytest.mark.parametrize("score", SCORES)
def test_matches_dense(graph, score, self_loops, has_edge_inputs):
    assert_attend_matches(
        graph, score, make_inputs(graph, score, has_edge_inputs=has_edge_inputs), self_loops
    )


@pytest.mark.parametrize(("heads", "width"), [(1, 1), (3, 15), (2, 32), (1, 47), (2, 130), (70, 2)])
@pytest.mark.parametrize("score", SCORES)
def test_any_width_and_number_of_heads(hub_graph, score, heads, width):
    assert_attend_matches(
        hub_graph, score, make_inputs(hub_graph, score, heads, width, has_edge_inputs=True)
    )


@pytest.mark.parametrize("sizes", [7, [4, 4], [3, 0, 70, 1]])
@pytest.mark.parametrize("score", SCORES)
def test_complete_graphs_do_not_materialize_edges(score, sizes):
    graph = complete(sizes)
    inputs = {name: x.requires_grad_() for name, x in make_inputs(graph, score).items()}
    attend(graph, score=score, self_loops=True, **inputs).sum().backward()
    assert not {"source", "target"} & set(vars(graph._adjacency))
    if graph.num_edges < 100 or score == "dot":
        assert_attend_matches(graph, score, inputs)
    else:
        explicit = Graph(graph.source, graph.target)
        assert_close(attend(graph, score=score, **inputs), attend(explicit, score=score, **inputs))


@pytest.mark.parametrize("score", SCORES)
def test_returned_weights_have_gradients(hub_graph, score):
    inputs = make_inputs(hub_graph, score, has_edge_inputs=True)

    def concatenate(results):
        return torch.cat([result.flatten() for result in results])

    def to_kwargs(values):
        return dict(zip(inputs, values, strict=True))

    assert_matches(
        lambda *x: concatenate(attend(hub_graph, score=score, return_weights=True, **to_kwargs(x))),
        lambda *x: concatenate(attend_dense(hub_graph, score, False, **to_kwargs(x))),
        *inputs.values(),
    )


def test_self_loop_weights_are_appended_after_edge_weights(small_graph):
    _, weights = attend(
        small_graph, **make_inputs(small_graph, "dot"), self_loops=True, return_weights=True
    )
    totals = weights[6:].index_add(0, small_graph.target, weights[:6])
    assert_close(totals, torch.ones(5, 2))
    assert weights[6 + 2].eq(0).all()  # Node 2 already has a self-loop.


@pytest.mark.parametrize("score", SCORES)
def test_dropout_drops_weights_and_scales_the_rest(hub_graph, score):
    inputs = make_inputs(hub_graph, score, heads=8)
    _, weights_without_dropout = attend(hub_graph, score=score, return_weights=True, **inputs)
    out, weights = attend(hub_graph, score=score, dropout=0.25, return_weights=True, **inputs)
    assert weights.eq(0).float().mean().item() == pytest.approx(0.25, abs=0.04)
    assert_close(weights, weights_without_dropout * weights.ne(0) / 0.75)
    assert_close(out, aggregate(hub_graph, inputs["value"], weight=weights))


def test_equal_scores_give_the_weighted_mean(hub_graph):
    weight = torch.rand(hub_graph.num_edges) * (hub_graph.target != 5)
    graph, value = Graph(hub_graph.source, hub_graph.target, weight, 40), torch.randn(40, 2, 3)
    zeros = torch.zeros(40, 2)
    assert_close(attend(graph, zeros, zeros, value, "additive"), aggregate(graph, value, "mean"))


def test_large_scores_and_masked_edges_stay_finite(hub_graph):
    inputs = {name: (x * 300).requires_grad_() for name, x in make_inputs(hub_graph, "dot").items()}
    out = attend(hub_graph, bias=torch.where(hub_graph.target == 0, -torch.inf, 0), **inputs)
    out.sum().backward()
    assert out[0].eq(0).all()
    assert all(x.isfinite().all() for x in (out, *(x.grad for x in inputs.values())))


@pytest.mark.parametrize("name", [*make_inputs(complete(2), "gatv2", has_edge_inputs=True)])
def test_invalid_shapes_raise(small_graph, name):
    inputs = make_inputs(small_graph, "gatv2", has_edge_inputs=True)
    with pytest.raises(ValueError, match=f"{name} must have"):
        attend(small_graph, score="gatv2", **inputs | {name: inputs[name][1:]})
