import pytest
import torch
import torch.nn.functional as F
from torch.func import functional_call
from torch.testing import assert_close

from khop.graph import SparseMatrix
from khop.kernels.cpu import gemm
from khop.ops import activate, linear
from tests.reference import assert_matches

ACTIVATIONS = {None: lambda x: x, "relu": F.relu, "elu": F.elu, "gelu": F.gelu}


@pytest.mark.parametrize("use_kernel", [True, False])
@pytest.mark.parametrize(
    ("rows", "in_features", "width"),
    [(0, 3, 2), (4, 0, 2), (4, 3, 0), (1, 1, 1), (7, 5, 33), (131, 70, 48), (3001, 129, 65)],
)
def test_linear_matches_dense(monkeypatch, use_kernel, rows, in_features, width):
    monkeypatch.setattr(gemm, "_MAX_WEIGHT_SIZE", 1 << 21 if use_kernel else 0)
    h, weight = torch.randn(rows, in_features), torch.randn(width, in_features)
    assert_matches(linear, F.linear, h, weight)
    for add in (torch.randn(width), torch.randn(rows, width)):
        assert_matches(linear, lambda h, w, add: h @ w.T + add, h, weight, add)


def test_linear_accepts_batch_dimensions():
    assert_matches(linear, F.linear, torch.randn(2, 3, 4), torch.randn(5, 4), torch.randn(5))


def test_linear_is_differentiable_in_sparse_matrix_values():
    x = SparseMatrix([0, 0, 3, 3], [1, 6, 2, 2], [1, -2, 3, 4], (5, 7))
    weight, bias = torch.randn(9, 7), torch.randn(9)
    dense = x.to_dense().double()
    assert_matches(lambda *p: linear(x, *p), lambda *p: F.linear(dense, *p), weight, bias)
    assert_matches(
        lambda values, w: linear(x.with_values(values), w),
        lambda values, w: x.with_values(values).to_dense() @ w.T,
        torch.randn(4),
        weight,
    )


class FusedNorm(torch.nn.LayerNorm):
    def forward(self, h, activation, **options):
        return activate(h, activation, norm=self, **options)


@pytest.mark.parametrize("width", [1, 16, 37])
@pytest.mark.parametrize("dropout", [0, 0.4])
@pytest.mark.parametrize("use_norm", [False, True])
@pytest.mark.parametrize("use_residual", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activate_matches_unfused_operations(activation, use_residual, use_norm, dropout, width):
    h, residual = torch.randn(2, 9, width) * 3
    vectors = torch.randn(3, width)
    torch.manual_seed(1)
    mask = activate(torch.ones(9, width), None, dropout=dropout)

    def compute_actual(h, residual, bias, scale, shift):
        torch.manual_seed(1)
        options = {"bias": bias, "dropout": dropout, "residual": residual if use_residual else None}
        if not use_norm:
            return activate(h, activation, **options)
        parameters = {"weight": scale, "bias": shift}
        return functional_call(FusedNorm(width), parameters, (h, activation), options)

    def compute_expected(h, residual, bias, scale, shift):
        h = F.layer_norm(h + bias, [width], scale, shift) if use_norm else h + bias
        return ACTIVATIONS[activation](h) * mask + residual * use_residual

    assert_matches(compute_actual, compute_expected, h, residual, *vectors)


@pytest.mark.parametrize("activation", [None, "relu"])
def test_activate_is_bitwise_identical_without_gradients(activation):
    h, residual, bias = torch.randn(9, 37), torch.randn(9, 37), torch.randn(37)
    expected = activate(h, activation, bias=bias, residual=residual)
    with torch.no_grad():
        assert torch.equal(activate(h, activation, bias=bias, residual=residual), expected)


def test_layer_norm_of_zeros_is_finite():
    h = torch.zeros(3, 8, requires_grad=True)
    out = activate(h, None, norm=torch.nn.LayerNorm(8, elementwise_affine=False))
    out.square().sum().backward()
    assert out.eq(0).all() and h.grad.isfinite().all()


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
def test_dropout_masks_are_independent_with_the_expected_rate(rate):
    first, second = (activate(torch.ones(1000, 200), None, dropout=rate) for _ in range(2))
    assert_close(first.unique(), torch.tensor([0, 1 / (1 - rate)]))
    assert first.eq(0).float().mean().item() == pytest.approx(rate, abs=0.005)
    pairs = [(first, second), (first[1:], first[:-1])]
    pairs += [(first[:, offset:], first[:, :-offset]) for offset in (1, 2, 16)]
    for a, b in pairs:
        assert torch.corrcoef(torch.stack([a.flatten(), b.flatten()]))[0, 1].abs() < 0.01


def test_dropout_of_one_gives_zeros():
    assert activate(torch.ones(50, 50), dropout=1).eq(0).all()


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_nan_propagates(activation):
    assert activate(torch.tensor([torch.nan]), activation, bias=torch.zeros(1)).isnan()


def test_sparse_dropout_does_not_mutate_its_input():
    x = SparseMatrix(range(100), range(100), [1] * 100, (100, 100))
    dropped = linear(activate(x, None, dropout=0.5), torch.eye(100))
    assert dropped.unique().tolist() == [0, 2]
    assert_close(linear(x, torch.eye(100)), torch.eye(100))
