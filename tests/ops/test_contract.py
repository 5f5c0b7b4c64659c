"""Every operator's compatibility with autograd, autocast and torch.compile."""

import gc

import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from khop import Graph, chain, complete, ops

NORM = torch.nn.LayerNorm(4)
FEATURE_SHAPE, HEAD_SHAPE, EDGE_SHAPE = (5, 4), (5, 2, 3), (6, 2)
EDGES, SKIP = torch.linspace(-1, 1, 12).view(EDGE_SHAPE), torch.arange(-1, 4)[:, None]


def attend_gatv2(graph, query, key, value, vector, bias, edges, projection):
    per_edge = {"edges": edges, "key_projection": projection, "value_projection": projection}
    options = {"vector": vector, "bias": bias, "self_loops": True, "return_weights": True}
    out, weights = ops.attend(graph, query, key, value, "gatv2", **options, **per_edge)
    return torch.cat([out.flatten(), weights.flatten()])


OPERATOR_CASES = {
    "sum": (lambda g, h, add: ops.aggregate(g, h, add=add), FEATURE_SHAPE, (4,)),
    "symmetric": (lambda g, h: ops.aggregate(g, h, "symmetric", self_loops=True), FEATURE_SHAPE),
    "weighted": (
        lambda g, h, w: ops.aggregate(g, h, "mean", weight=w.exp()),
        HEAD_SHAPE,
        EDGE_SHAPE,
    ),
    "max": (lambda g, h, w: ops.aggregate(g, h, "max", weight=w), FEATURE_SHAPE, (6,)),
    "linear": (lambda g, h, w, b: ops.linear(h, w, b), FEATURE_SHAPE, (3, 4), (3,)),
    "activate": (
        lambda g, h, b, r: ops.activate(h, "elu", bias=b, norm=NORM, residual=r),
        FEATURE_SHAPE,
        (4,),
        FEATURE_SHAPE,
    ),
    "dot": (ops.attend, HEAD_SHAPE, HEAD_SHAPE, HEAD_SHAPE),
    "additive": (lambda g, *x: ops.attend(g, *x, "additive"), (5, 2), (5, 2), HEAD_SHAPE),
    "gatv2": (attend_gatv2, HEAD_SHAPE, HEAD_SHAPE, HEAD_SHAPE, (2, 3), EDGE_SHAPE, (6, 3), (6, 3)),
    "edge_dot": (ops.edge_dot, HEAD_SHAPE, HEAD_SHAPE),
    "edge_softmax": (ops.edge_softmax, EDGE_SHAPE),
    "to_edges": (ops.to_edges, FEATURE_SHAPE, FEATURE_SHAPE),
    "to_nodes": (lambda g, messages: ops.to_nodes(g, messages, "mean"), EDGE_SHAPE),
    "pool": (lambda g, h: ops.pool(g, h, "max") + ops.pool(g, h, "mean"), FEATURE_SHAPE),
    "broadcast": (ops.broadcast, (2, 4)),
    "relate": (ops.relate, FEATURE_SHAPE, (2, 4, 3)),
    "rectified": (
        lambda g, h, w, b: ops.sum_rectified(g, h, EDGES, w, b),
        FEATURE_SHAPE,
        (4, 2),
        (4,),
    ),
    "contrast": (lambda g, *x: ops.contrast(*x, SKIP), FEATURE_SHAPE, (5,), (2, 3, 4)),
}


def make_graph():
    return Graph([0, 0, 2, 3, 1, 2], [1, 1, 2, 0, 2, 0], relation=[0, 1] * 3, sizes=[4, 1])


def make_case(name, dtype=torch.float32):
    function, *shapes = OPERATOR_CASES[name]
    return function, [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def append_gradients(out, inputs):
    return out, *torch.autograd.grad(out.square().sum(), inputs)


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "khop":
            self.calls.append((operator, args))
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("name", OPERATOR_CASES)
def test_opcheck(name):
    (function, inputs), graph = make_case(name), make_graph()
    with OperatorRecorder() as recorder:
        append_gradients(function(graph, *inputs), inputs)
    assert recorder.calls
    for operator, args in recorder.calls:
        is_differentiable = not operator.name().endswith("backward")

        def to_leaf(x, is_differentiable=is_differentiable):
            return x.detach().requires_grad_(is_differentiable and x.requires_grad)

        torch.library.opcheck(
            operator, torch.utils._pytree.tree_map_only(torch.Tensor, to_leaf, args)
        )


@pytest.mark.parametrize("name", OPERATOR_CASES)
def test_gradcheck(name):
    (function, inputs), graph = make_case(name, torch.float64), make_graph()
    assert gradcheck(lambda *x: function(graph, *x), inputs)


@pytest.mark.parametrize("name", ["dot", "additive"])
def test_gradcheck_through_attention_dropout(name):
    (_, inputs), graph = make_case(name, torch.float64), make_graph()

    def attend_with_dropout(*inputs):
        torch.manual_seed(0)
        return ops.attend(graph, *inputs, name, dropout=0.4, self_loops=True, return_weights=True)

    assert gradcheck(attend_with_dropout, inputs)


@pytest.mark.parametrize("name", ["sum", "weighted", "linear", "edge_dot", "to_edges"])
def test_linear_operators_have_second_derivatives(name):
    (function, inputs), graph = make_case(name, torch.float64), make_graph()
    assert gradgradcheck(lambda *x: function(graph, *x), inputs, fast_mode=True)


@pytest.mark.parametrize("name", ["max", "activate", "dot", "relate", "rectified", "contrast"])
def test_fused_operators_raise_on_second_derivative(name):
    function, inputs = make_case(name)
    out = function(make_graph(), *inputs).square().sum()
    (first,) = torch.autograd.grad(out, inputs[0], create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        first.sum().backward()


@pytest.mark.parametrize("name", OPERATOR_CASES)
def test_compiles_fullgraph_without_stale_graphs(name):
    torch.compiler.reset()
    function, inputs = make_case(name)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    for graph in (make_graph(), make_graph().reversed):
        expected = append_gradients(function(graph, *inputs), inputs)
        assert_close(append_gradients(compiled(graph, *inputs), inputs), expected)


def test_complete_graph_attention_compiles_fullgraph():
    torch.compiler.reset()
    graph, (_, inputs) = complete([2, 3]), make_case("dot")
    compiled = torch.compile(ops.attend, fullgraph=True, backend="aot_eager")
    assert_close(compiled(graph, *inputs), ops.attend(graph, *inputs))


@pytest.mark.parametrize("name", OPERATOR_CASES)
def test_bfloat16_autocast(name):
    function, inputs = make_case(name, torch.bfloat16)
    float_inputs = [x.detach().float().requires_grad_() for x in inputs]
    with torch.autocast("cpu", torch.bfloat16):
        out = function(make_graph(), *inputs)
    assert out.dtype == (torch.float32 if name == "contrast" else torch.bfloat16)
    expected = append_gradients(function(make_graph(), *float_inputs), float_inputs)
    assert_close(append_gradients(out, inputs), expected, atol=0.1, rtol=0.05, check_dtype=False)


def test_backward_works_after_the_graph_is_deleted():
    h = torch.ones(2, 1, requires_grad=True)
    out = ops.aggregate(Graph([0, 0], [1, 1]), h)
    gc.collect()
    out.sum().backward()
    assert h.grad.tolist() == [[2], [0]]


LAYOUTS = {
    "transposed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "sliced": lambda x: torch.stack([x, x * torch.nan], -1)[..., 0],
    "expanded": lambda x: x[:1].expand(x.shape),
}


@pytest.mark.parametrize("name", OPERATOR_CASES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_results_do_not_depend_on_strides(name, layout):
    (function, inputs), graph, strided = make_case(name), make_graph(), LAYOUTS[layout]
    grad_out = torch.randn_like(torch.atleast_1d(function(graph, *inputs)))

    def compute_results(apply_layout):
        tensors = [apply_layout(x.detach()).requires_grad_() for x in inputs]
        out = torch.atleast_1d(function(graph, *tensors))
        return out, *torch.autograd.grad(out, tensors, apply_layout(grad_out))

    assert_close(compute_results(strided), compute_results(lambda x: strided(x).contiguous()))


UNCONSTRAINED_AXES = {
    "max": [(0, 1)],
    "edge_softmax": [(0, 1)],
    "to_nodes": [(0, 1)],
    "pool": [(0, 1)],
}
UNCONSTRAINED_AXES |= {"symmetric": [(0, 1)], "broadcast": [(0, 1)], "weighted": [(0, 2)]}
UNCONSTRAINED_AXES |= {"linear": [(0, 0)], "dot": [(2, 2)], "additive": [(2, 2)]}
UNCONSTRAINED_AXES |= {"relate": [(1, 0), (1, 2)], "contrast": [(2, 0), (2, 1)]}


@pytest.mark.parametrize("name", OPERATOR_CASES)
def test_mismatched_axis_raises_unless_unconstrained(name):
    (function, inputs), graph = make_case(name), make_graph()
    for index, x in enumerate(inputs):
        for axis in range(x.ndim):
            if (index, axis) in UNCONSTRAINED_AXES.get(name, []):
                continue
            for resized in x.narrow(axis, 0, 1), torch.cat([x, x], axis):
                with pytest.raises(ValueError, match="shape"):
                    function(graph, *inputs[:index], resized, *inputs[index + 1 :])


@pytest.mark.parametrize(
    "name", [name for name in OPERATOR_CASES if name != "linear"]
)  # As in PyTorch.
def test_mixed_dtypes_match_float32(name):
    (function, inputs), graph = make_case(name), make_graph()
    inputs = [x.detach().half().float() for x in inputs]
    for index in range(len(inputs)):
        for dtype in torch.float16, torch.float64:
            actual = function(graph, *inputs[:index], inputs[index].to(dtype), *inputs[index + 1 :])
            assert_close(actual.float(), function(graph, *inputs), atol=0.02, rtol=0.01)


@pytest.mark.parametrize("name", OPERATOR_CASES)
def test_backward_is_repeatable_and_does_not_mutate_inputs(name):
    function, inputs = make_case(name)
    out = function(make_graph(), *inputs)
    tensors = [torch.randn_like(out), out, *inputs]
    before = [x.detach().clone() for x in tensors]
    first = [x.clone() for x in torch.autograd.grad(out, inputs, tensors[0], retain_graph=True)]
    assert_close([*torch.autograd.grad(out, inputs, tensors[0]), *tensors], first + before)


@pytest.mark.parametrize("name", ["sum", "weighted", "max", "edge_dot", "to_edges", "relate"])
def test_zero_width_inputs_give_zero_outputs_and_gradients(name):
    function, *shapes = OPERATOR_CASES[name]
    inputs = [torch.ones([n * (n not in (3, 4)) for n in s], requires_grad=True) for s in shapes]
    assert not any(x.any() for x in append_gradients(function(make_graph(), *inputs), inputs))


def test_compiled_call_validates_each_new_shape_and_graph():
    torch.compiler.reset()
    compiled = torch.compile(ops.aggregate, backend="aot_eager", dynamic=True)
    for graph in make_graph(), chain(9):
        assert_close(compiled(graph, h := torch.randn(graph.num_nodes, 3)), ops.aggregate(graph, h))
    for graph, rows in (chain(9), 5), (make_graph(), 9):
        with pytest.raises(ValueError, match="one row for each node"):
            compiled(graph, torch.randn(rows, 3))


@pytest.mark.parametrize("build", [lambda e: Graph(*e).reversed, lambda e: complete(e.shape[1])])
def test_graph_can_be_built_inside_a_compiled_function(build):
    def function(edge_index, h):
        return ops.aggregate(build(edge_index), h)

    torch.compiler.reset()
    compiled, h = torch.compile(function, backend="aot_eager"), torch.randn(FEATURE_SHAPE)
    for edge_index in (torch.stack([torch.randperm(5), torch.randperm(5)]) for _ in range(2)):
        assert_close(compiled(edge_index, h), function(edge_index, h))


@pytest.mark.filterwarnings("ignore")
def test_jit_trace_and_forward_mode_raise():
    graph, h = make_graph(), torch.randn(FEATURE_SHAPE)
    with pytest.raises(NotImplementedError, match=r"jit\.trace"):
        torch.jit.trace(lambda h: ops.aggregate(graph, h), h)
    with forward_ad.dual_level(), torch.no_grad():
        assert ops.aggregate(graph, h).any()
        with pytest.raises(NotImplementedError, match="reverse mode"):
            ops.aggregate(graph, forward_ad.make_dual(h, h))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g, h: ops.activate(h, norm=torch.nn.BatchNorm1d(4)), "LayerNorm"),
        (lambda g, h: ops.aggregate(g, h.long()), "floating-point"),
        (lambda g, h: ops.to_nodes(g, EDGES, "mean", weight=EDGES[:, 0]), "negative weight"),
        (lambda g, h: ops.pagerank(g, personalization=-h.abs()), "not negative"),
        (lambda g, h: ops.contrast(h, h[:, 0], h[None], SKIP.byte()), "int64"),
        (lambda g, h: ops.contrast(h, h[:, 0], h[None][:0], SKIP), "at least one negative"),
        (lambda g, h: ops.contrast(h[..., None], h[:, 0], h[None], SKIP), r"\[rows, d\]"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(make_graph(), torch.randn(FEATURE_SHAPE))
