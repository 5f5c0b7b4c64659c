import math
import sys

import pytest
import torch
from torch.testing import assert_close

from khop.ops.contrast import contrast


def make_inputs(rows, groups, negatives, width, dtype):
    torch.manual_seed(0)
    shapes = (rows, width), (rows,), (groups, negatives, width)
    tensors = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    return tensors, torch.randint(-1, groups * negatives, (rows, 2))


@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (6, 3, 2, 16), (300, 2, 37, 67)])
@pytest.mark.parametrize("tile", [1, 12, 1024])
def test_equals_dense_cross_entropy(shape, tile, monkeypatch):
    monkeypatch.setattr(sys.modules[contrast.__module__], "_TILE_SIZE", tile)
    monkeypatch.setattr(sys.modules[contrast.__module__], "_MAX_TILE_SCORES", 1)  # Several chunks.
    tensors, skip = make_inputs(*shape, torch.float32)
    queries, positive_scores, negatives = (x.double() for x in tensors)
    negative_ids, group = (
        torch.arange(shape[1] * shape[2]),
        torch.arange(shape[0]) * shape[1] // shape[0],
    )
    is_skipped = (skip[:, :, None] == negative_ids).any(1) | (
        group[:, None] != negative_ids // shape[2]
    )
    scores = (queries @ negatives.flatten(0, 1).T + math.log(3)).masked_fill(is_skipped, -1e30)
    expected = -torch.column_stack([positive_scores, scores]).log_softmax(1)[:, 0].mean()
    actual = contrast(*tensors, skip, 3.0)
    assert_close(actual, expected.float())
    assert_close(
        torch.autograd.grad(2 * actual, tensors), torch.autograd.grad(2 * expected, tensors)
    )


def test_autocast_does_not_affect_the_torch_matmul_fallback(monkeypatch):
    monkeypatch.setattr("khop.kernels.cpu.gemm._MAX_WEIGHT_SIZE", 0)
    tensors, skip = make_inputs(6, 2, 5, 3, torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        actual = contrast(*tensors, skip)
    assert_close(actual, contrast(*tensors, skip))
