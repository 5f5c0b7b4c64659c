import pytest
import torch
from torch.autograd import grad
from torch.nn.functional import normalize
from torch.testing import assert_close

from khop.ops.index_select import gather_rows


@pytest.mark.parametrize("use_norm", [False, True])
@pytest.mark.parametrize(("nodes", "width"), [(5, 1), (5, 16), (3000, 67)])
def test_gather_matches_float64(nodes, width, use_norm):
    rng = torch.Generator().manual_seed(0)
    h = torch.randn(nodes, width, generator=rng).index_fill(0, torch.tensor(1), 0).requires_grad_()
    index = torch.randint(nodes - 1, (3 * nodes,), generator=rng)
    grad_out = torch.randn(width, len(index), generator=rng).T
    expected = (normalize(h.double()) if use_norm else h.double())[index].float()
    assert_close(actual := gather_rows(h, index, use_norm), expected)
    assert_close(grad(actual, h, grad_out), grad(expected, h, grad_out), rtol=1e-4, atol=1e-4)
    assert gather_rows(h, index[:0], use_norm).shape == (0, width)


@pytest.mark.parametrize("index", [[3], [-1], [[0]], [0.0]])
def test_invalid_index_raises(index):
    with pytest.raises(IndexError, match="from 0 to 2"):
        gather_rows(torch.ones(3, 2), torch.tensor(index))
