"""Sampled softmax loss with shared negatives."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from khop.kernels.cpu import gemm
from khop.ops.arguments import cast, check_shape, get_compute_dtype
from khop.ops.backends.selection import get_backend
from khop.ops.registry import operator, to_numpy
from khop.ops.sparse import Gradients

_MAX_TILE_SCORES, _MAX_CHUNK_SCORES = 1 << 20, 1 << 24
_TILE_SIZE = 1024  # Negatives per matmul, whose right operand must stay in the CPU cache.


def contrast(
    questions: Tensor, true_scores: Tensor, negatives: Tensor, skip: Tensor, weight: float = 1.0
) -> Tensor:
    """Return the mean of log(1 + weight × Σₙ exp(query · negativeₙ - positive score)).

    No [queries, negatives] tensor is saved: each tile's gradients are computed in the forward pass.

    Args:
        questions, true_scores: The queries, [rows, d], and their positives' scores, [rows].
        negatives: [groups, count, d]. The rows are split into equal chunks, one for each group.
        skip: [rows, k]: negatives to mask for each row, such as its positive, as indices into the
            flattened groups; or -1.
        weight: The importance weight of each negative.
    """
    if questions.ndim != 2 or negatives.ndim != 3 or 0 in negatives.shape[:2]:
        raise ValueError(
            "questions must be [rows, d], and negatives [groups, count, d] with at least one "
            f"negative, not {list(questions.shape)} and {list(negatives.shape)}."
        )
    if skip.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"skip must hold int32 or int64 indices, not {skip.dtype}.")
    if not weight > 0:
        raise ValueError(f"weight must be above 0, not {weight}.")
    check_shape("true_scores", true_scores, (len(questions),))
    check_shape("negatives", negatives, (*negatives.shape[:2], questions.shape[1]))
    check_shape("skip", skip, (len(questions), skip.shape[-1]))
    tensors = [cast(x, get_compute_dtype(questions)) for x in (questions, true_scores, negatives)]
    if get_backend(questions) == "numba":
        return _contrast(*tensors, skip, math.log(weight))[0]
    return _contrast_unfused(tensors, skip, math.log(weight))


def _contrast_unfused(tensors: list[Tensor], skip: Tensor, log_weight: float) -> Tensor:
    queries, positive_scores, negatives = tensors
    (num_groups, count, _), num_rows, logsumexp = negatives.shape, len(queries), []
    for group in range(num_groups):
        rows = slice(num_rows * group // num_groups, num_rows * (group + 1) // num_groups)
        negative_ids = torch.arange(group * count, (group + 1) * count, device=skip.device)
        scores = queries[rows] @ negatives[group].T
        is_masked = (skip[rows, :, None] == negative_ids).any(1)
        logsumexp.append(scores.masked_fill(is_masked, torch.finfo(scores.dtype).min).logsumexp(1))
    return softplus(torch.cat(logsumexp) + log_weight - positive_scores).sum() / max(num_rows, 1)


def _setup_context(ctx: Any, inputs: Any, output: tuple[Tensor, ...]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output[1:], *inputs[:3])


def _backward(ctx: Any, grad: Tensor | None, *_: None) -> Gradients:
    if grad is None:
        return (None,) * 5
    return *_contrast_backward(grad, list(ctx.saved_tensors)), None, None


@operator(lambda grad, saved: [x.new_empty(x.shape) for x in saved[:3]])
def _contrast_backward(grad: Tensor, saved: list[Tensor]) -> list[Tensor]:
    """Scale `saved[:3]` by `grad`. The inputs in `saved[3:]` make double backward raise."""
    return [grad * x for x in saved[:3]]


def _allocate_outputs(*inputs: Any) -> tuple[Tensor, ...]:
    return inputs[0].new_empty(()), *(x.new_empty(x.shape) for x in inputs[:3])


@operator(_allocate_outputs, _setup_context, _backward)
def _contrast(
    queries: Tensor, positive_scores: Tensor, negatives: Tensor, skip: Tensor, log_weight: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the loss, and its gradients with respect to the first three arguments."""
    outputs = _allocate_outputs(queries, positive_scores, negatives)
    loss, grad_queries, grad_positives, grad_negatives = (x.zero_() for x in outputs)
    (num_groups, count, _), num_rows = negatives.shape, len(queries)
    max_rows = min(_MAX_TILE_SCORES // min(count, _TILE_SIZE), _MAX_CHUNK_SCORES // count)
    chunk_size = max(64, max_rows)
    for group in range(num_groups):
        tiles, grad_tiles = (x[group].split(_TILE_SIZE) for x in (negatives, grad_negatives))
        transposed_tiles = [to_numpy(tile.T) for tile in tiles]
        stop = num_rows * (group + 1) // num_groups
        for start in range(num_rows * group // num_groups, stop, chunk_size):
            rows = slice(start, min(start + chunk_size, stop))
            chunk, masked = to_numpy(queries[rows]), to_numpy(skip[rows]) - group * count
            softmaxes = [
                _compute_softmax(chunk, tile, masked - index * _TILE_SIZE)
                for index, tile in enumerate(transposed_tiles)
            ]
            logsumexp = torch.stack([log_sum for _, log_sum in softmaxes])
            logits = logsumexp.logsumexp(0) + log_weight - positive_scores[rows]
            loss += softplus(logits).sum() / num_rows
            grad_positives[rows] = -logits.sigmoid() / num_rows
            scales = -(logsumexp.softmax(0) * grad_positives[rows])[..., None]
            for (p, _), scale, tile, grad in zip(softmaxes, scales, tiles, grad_tiles, strict=True):
                grad_queries[rows].addcmul_(scale, torch.from_numpy(gemm.gemm(p, to_numpy(tile))))
                grad += torch.from_numpy(gemm.gemm_transposed(p, to_numpy(scale * queries[rows])))
    return loss, grad_queries, grad_positives, grad_negatives


def _compute_softmax(
    queries: np.ndarray, tile: np.ndarray, masked: np.ndarray
) -> tuple[np.ndarray, Tensor]:
    """Return the softmax over one transposed `tile` of negatives, and its log-sum-exp."""
    scores = torch.from_numpy(gemm.gemm(queries, tile))
    in_tile = ((masked >= 0) & (masked < tile.shape[1])).nonzero()
    scores.numpy()[in_tile[0], masked[in_tile]] = torch.finfo(scores.dtype).min
    probabilities = scores.softmax(1)
    return to_numpy(probabilities), scores.amax(1) - probabilities.amax(1).log()
