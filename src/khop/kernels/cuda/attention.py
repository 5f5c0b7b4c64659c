"""Fused attention: scores, softmax and aggregation in one pass.

The backward pass recomputes the weights from each row's log-sum-exp, once with the edges grouped by
target and once grouped by source, so no per-edge values are saved. A program is one warp, and its
tiles are [edges, heads, head width]. A program processes as many heads of a row as fit in a tile,
so that all lanes are used even for small head widths and low degrees.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from khop.kernels.cuda.launch import (
    ceil_divide,
    draw_dropout_scale,
    get_accumulator_dtype,
    get_tile_size,
    get_triton_accumulator,
    launch,
)
from khop.kernels.cuda.partition import (
    RowPartition,
    load_neighbors,
    load_rows,
    load_segment,
    store_row,
)
from khop.kernels.cuda.spmm import merge_partials

MAX_TILE_WIDTH, TILE_ELEMENTS, MAX_TILE_EDGES = 256, 256, 8  # Larger tiles reduce occupancy.
# The initial maximum score. It is finite, so that a score of -inf gives a weight of 0.
MIN_SCORE = tl.constexpr(-3e38)

Traversal = tuple[RowPartition, Tensor | None]
"""The edges grouped by target or by source, with their edge ids if an input is indexed by edge."""


@dataclass(frozen=True)
class AttentionInputs:
    """The inputs of attention, with heads concatenated in each row."""

    query: Tensor | None
    key: Tensor | None
    value: Tensor
    vector: Tensor | None = None  # GATv2's attention vector.
    bias: Tensor | None = None  # [edges, heads].
    edge_key: Tensor | None = None  # Added to each edge's key.
    edge_value: Tensor | None = None
    seed: Tensor | None = None
    score: str = "bias"  # Or "dot", "additive" or "gatv2".
    heads: int = 1
    negative_slope: float = 0.0
    dropout: float = 0.0

    def launch(self, kernel: Any, traversal: Traversal, *outputs: Any, **constants: Any) -> None:
        (partition, edge_ids), value, key = traversal, self.value, self.key
        key_width = 1 if key is None else key.shape[1] // self.heads
        shape = _get_tile_shape(self.heads, key_width, value.shape[1] // self.heads)
        key_is_value = key is not None and key.is_set_to(value)  # GATv2's keys are its values.
        launch(
            kernel, (len(partition), ceil_divide(self.heads, shape["HEAD_TILE"])), value,
            partition.segments, partition.indices, edge_ids, self.query, key, value, self.vector,
            self.bias, self.edge_key, self.edge_value, self.seed, *outputs,
            SCORE=self.score, KEY_IS_VALUE=key_is_value, SLOPE=self.negative_slope,
            RATE=self.dropout, ACCUMULATOR=get_triton_accumulator(value), **shape, **constants,
        )  # fmt: skip


@cache
def _get_tile_shape(heads: int, key_width: int, value_width: int) -> dict[str, int]:
    width = get_tile_size(max(key_width, value_width))
    head_tile = get_tile_size(heads, max(1, MAX_TILE_WIDTH // width))
    return {
        "HEADS": heads,
        "KEY_WIDTH": key_width,
        "VALUE_WIDTH": value_width,
        "HEAD_TILE": head_tile,
        "KEY_TILE": get_tile_size(key_width),
        "VALUE_TILE": get_tile_size(value_width),
        "EDGES": min(MAX_TILE_EDGES, max(1, TILE_ELEMENTS // (head_tile * width))),
        "num_warps": 1,
    }


@triton.jit
def _get_columns(head, is_head, WIDTH: tl.constexpr, TILE: tl.constexpr):
    """Return the columns of this program's heads, and the mask of those in bounds."""
    offsets = tl.arange(0, TILE)[None, None, :]
    return head * WIDTH + offsets, is_head & (offsets < WIDTH)


@triton.jit
def _compute_scores(
    q, k, attention_vector, KEY_WIDTH: tl.constexpr, SCORE: tl.constexpr, SLOPE: tl.constexpr
):
    if SCORE == "dot":
        return tl.sum(q * k, 2, keep_dims=True) * KEY_WIDTH**-0.5
    elif SCORE == "additive":
        return tl.where(q + k > 0, q + k, (q + k) * SLOPE)
    else:
        return tl.sum(
            attention_vector * tl.where(q + k > 0, q + k, (q + k) * SLOPE), 2, keep_dims=True
        )


@triton.jit
def _forward(
    segments, indices, edge_ids, query, key, value, vector, bias, edge_key, edge_value, seed,
    out, partials, logsumexp, partial_logsumexp,
    HEADS: tl.constexpr, KEY_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr,
    HEAD_TILE: tl.constexpr, KEY_TILE: tl.constexpr, VALUE_TILE: tl.constexpr, EDGES: tl.constexpr,
    SCORE: tl.constexpr, KEY_IS_VALUE: tl.constexpr, SLOPE: tl.constexpr, RATE: tl.constexpr,
    ACCUMULATOR: tl.constexpr,
):  # fmt: skip
    KEY_STRIDE: tl.constexpr = HEADS * KEY_WIDTH
    VALUE_STRIDE: tl.constexpr = HEADS * VALUE_WIDTH
    start, stop, row, partial_index = load_segment(segments)
    head = tl.program_id(1) * HEAD_TILE + tl.arange(0, HEAD_TILE)[None, :, None]
    is_head = head < HEADS
    key_columns, is_key_column = _get_columns(head, is_head, KEY_WIDTH, KEY_TILE)
    value_columns, is_value_column = _get_columns(head, is_head, VALUE_WIDTH, VALUE_TILE)
    if query is not None:
        q = load_rows(query, row, KEY_STRIDE, key_columns, is_key_column, ACCUMULATOR)
    attention_vector = (
        1 if vector is None else tl.load(vector + key_columns, is_key_column, 0).to(ACCUMULATOR)
    )
    maximum = tl.full((1, HEAD_TILE, 1), MIN_SCORE, ACCUMULATOR)
    denominator = tl.zeros((1, HEAD_TILE, 1), ACCUMULATOR)
    weighted_sum = tl.zeros((1, HEAD_TILE, VALUE_TILE), ACCUMULATOR)
    while start < stop:
        positions = start + tl.arange(0, EDGES)[:, None, None]
        is_edge, sources = load_neighbors(indices, positions, stop)
        if edge_ids is not None:
            edges = tl.load(edge_ids + positions, is_edge, 0)
        v = load_rows(
            value, sources, VALUE_STRIDE, value_columns, is_edge & is_value_column, ACCUMULATOR
        )
        scores = tl.zeros((EDGES, HEAD_TILE, 1), ACCUMULATOR)
        if query is not None:
            k = (
                v
                if KEY_IS_VALUE
                else load_rows(
                    key, sources, KEY_STRIDE, key_columns, is_edge & is_key_column, ACCUMULATOR
                )
            )
            if edge_key is not None:
                k += load_rows(
                    edge_key, edges, KEY_STRIDE, key_columns, is_edge & is_key_column, ACCUMULATOR
                )
            scores = _compute_scores(q, k, attention_vector, KEY_WIDTH, SCORE, SLOPE)
        if bias is not None:
            scores += load_rows(bias, edges, HEADS, head, is_edge & is_head, ACCUMULATOR)
        if edge_value is not None:
            v += load_rows(
                edge_value,
                edges,
                VALUE_STRIDE,
                value_columns,
                is_edge & is_value_column,
                ACCUMULATOR,
            )
        scores = tl.where(is_edge, scores, float("-inf"))
        new_maximum = tl.maximum(maximum, tl.max(scores, 0, keep_dims=True))
        weights, rescale = tl.exp(scores - new_maximum), tl.exp(maximum - new_maximum)
        maximum = new_maximum
        denominator = denominator * rescale + tl.sum(weights, 0, keep_dims=True)
        if RATE > 0:
            weights *= draw_dropout_scale(seed, row, sources, head, RATE, ACCUMULATOR)
        weighted_sum = weighted_sum * rescale + tl.sum(weights * v, 0, keep_dims=True)
        start += EDGES
    denominator = tl.where(denominator == 0, 1, denominator)
    store_row(
        weighted_sum / denominator,
        out,
        partials,
        row,
        partial_index,
        VALUE_STRIDE,
        value_columns,
        is_value_column,
    )
    row_logsumexp = maximum + tl.log(denominator)
    store_row(row_logsumexp, logsumexp, partial_logsumexp, row, partial_index, HEADS, head, is_head)


def attend(by_target: Traversal, inputs: AttentionInputs) -> tuple[Tensor, Tensor]:
    """Return the output, and a log-sum-exp for each row and head."""
    partition, value, heads = by_target[0], inputs.value, inputs.heads
    out, partials = partition.allocate_outputs(value.shape[1], value)
    logsumexp, partial_logsumexp = partition.allocate_outputs(
        heads, value, get_accumulator_dtype(value)
    )
    inputs.launch(_forward, by_target, out, partials, logsumexp, partial_logsumexp)
    if (merge := partition.merge) is not None and partials is not None:
        # Merge each split row by attention over its partial results, with their log-sum-exps as the
        # scores.
        merge_inputs = AttentionInputs(None, None, partials, bias=partial_logsumexp, heads=heads)
        merge_inputs.launch(_forward, (merge, merge.indices), out, None, logsumexp, None)
    return out, logsumexp


@triton.jit
def _backward(
    segments, indices, edge_ids, query, key, value, vector, bias, edge_key, edge_value, seed,
    out, logsumexp, grad_out, deltas, grad_query_or_key, partial_grad_query_or_key,
    grad_value, partial_grad_value, grad_vector, grad_bias, grad_edge_key, grad_edge_value,
    HEADS: tl.constexpr, KEY_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr,
    HEAD_TILE: tl.constexpr, KEY_TILE: tl.constexpr, VALUE_TILE: tl.constexpr, EDGES: tl.constexpr,
    SCORE: tl.constexpr, KEY_IS_VALUE: tl.constexpr, SLOPE: tl.constexpr, RATE: tl.constexpr,
    ACCUMULATOR: tl.constexpr, BY_TARGET: tl.constexpr,
):  # fmt: skip
    """Compute the gradients for one segment of edges.

    With BY_TARGET, `grad_query_or_key` receives the query gradient and `deltas` receives
    out · grad_out. The second launch, without BY_TARGET, reads `deltas` and writes the key gradient
    to `grad_query_or_key`.
    """
    KEY_STRIDE: tl.constexpr = HEADS * KEY_WIDTH
    VALUE_STRIDE: tl.constexpr = HEADS * VALUE_WIDTH
    start, stop, row, partial_index = load_segment(segments)
    head = tl.program_id(1) * HEAD_TILE + tl.arange(0, HEAD_TILE)[None, :, None]
    is_head = head < HEADS
    key_columns, is_key_column = _get_columns(head, is_head, KEY_WIDTH, KEY_TILE)
    value_columns, is_value_column = _get_columns(head, is_head, VALUE_WIDTH, VALUE_TILE)
    attention_vector = (
        1 if vector is None else tl.load(vector + key_columns, is_key_column, 0).to(ACCUMULATOR)
    )
    if BY_TARGET:
        q = load_rows(query, row, KEY_STRIDE, key_columns, is_key_column, ACCUMULATOR)
        grad_out_rows = load_rows(
            grad_out, row, VALUE_STRIDE, value_columns, is_value_column, ACCUMULATOR
        )
        row_logsumexp = load_rows(logsumexp, row, HEADS, head, is_head, ACCUMULATOR)
        delta = tl.sum(
            grad_out_rows
            * load_rows(out, row, VALUE_STRIDE, value_columns, is_value_column, ACCUMULATOR),
            2,
            keep_dims=True,
        )
        # All segments of a row store the same value, so concurrent stores are safe.
        tl.store(deltas + row * HEADS + head, delta, is_head)
    else:
        node_v = load_rows(value, row, VALUE_STRIDE, value_columns, is_value_column, ACCUMULATOR)
        node_k = (
            node_v
            if KEY_IS_VALUE
            else load_rows(key, row, KEY_STRIDE, key_columns, is_key_column, ACCUMULATOR)
        )
    grad_query_or_key_sum = tl.zeros((1, HEAD_TILE, KEY_TILE), ACCUMULATOR)
    grad_vector_sum = tl.zeros((1, HEAD_TILE, KEY_TILE), ACCUMULATOR)
    grad_value_sum = tl.zeros((1, HEAD_TILE, VALUE_TILE), ACCUMULATOR)
    while start < stop:
        positions = start + tl.arange(0, EDGES)[:, None, None]
        is_edge, neighbors = load_neighbors(indices, positions, stop)
        key_mask, value_mask, head_mask = (
            is_edge & is_key_column,
            is_edge & is_value_column,
            is_edge & is_head,
        )
        if edge_ids is not None:
            edges = tl.load(edge_ids + positions, is_edge, 0)
        if BY_TARGET:
            target, source = row, neighbors
            v = load_rows(value, source, VALUE_STRIDE, value_columns, value_mask, ACCUMULATOR)
            k = (
                v
                if KEY_IS_VALUE
                else load_rows(key, source, KEY_STRIDE, key_columns, key_mask, ACCUMULATOR)
            )
        else:
            target, source, k, v = neighbors, row, node_k, node_v
            q = load_rows(query, target, KEY_STRIDE, key_columns, key_mask, ACCUMULATOR)
            grad_out_rows = load_rows(
                grad_out, target, VALUE_STRIDE, value_columns, value_mask, ACCUMULATOR
            )
            row_logsumexp = load_rows(logsumexp, target, HEADS, head, head_mask, ACCUMULATOR)
            delta = load_rows(deltas, target, HEADS, head, head_mask, ACCUMULATOR)
        if edge_key is not None:
            k += load_rows(edge_key, edges, KEY_STRIDE, key_columns, key_mask, ACCUMULATOR)
        if edge_value is not None:
            v += load_rows(edge_value, edges, VALUE_STRIDE, value_columns, value_mask, ACCUMULATOR)
        scores = _compute_scores(q, k, attention_vector, KEY_WIDTH, SCORE, SLOPE)
        if bias is not None:
            scores += load_rows(bias, edges, HEADS, head, head_mask, ACCUMULATOR)
        weights = tl.exp(tl.where(is_edge, scores - row_logsumexp, float("-inf")))
        dropped_weights = weights
        if RATE > 0:
            dropped_weights *= draw_dropout_scale(seed, target, source, head, RATE, ACCUMULATOR)
        grad_scores = (
            dropped_weights * tl.sum(grad_out_rows * v, 2, keep_dims=True) - weights * delta
        )
        if SCORE == "dot":
            scaled_grad_scores = grad_scores * KEY_WIDTH**-0.5
            grad_q, grad_k = scaled_grad_scores * k, scaled_grad_scores * q
        else:
            grad_activation = tl.where(q + k > 0, grad_scores, grad_scores * SLOPE)
            grad_q = grad_activation * attention_vector
            grad_k = grad_q
            if BY_TARGET and vector is not None:
                grad_vector_sum += tl.sum(grad_activation * (q + k), 0, keep_dims=True)
        grad_query_or_key_sum += tl.sum(grad_q if BY_TARGET else grad_k, 0, keep_dims=True)
        if not BY_TARGET:
            grad_value_sum += tl.sum(dropped_weights * grad_out_rows, 0, keep_dims=True)
        else:
            if bias is not None:
                tl.store(grad_bias + edges * HEADS + head, grad_scores, head_mask)
            if edge_key is not None:
                tl.store(grad_edge_key + edges * KEY_STRIDE + key_columns, grad_k, key_mask)
            if edge_value is not None:
                tl.store(
                    grad_edge_value + edges * VALUE_STRIDE + value_columns,
                    dropped_weights * grad_out_rows,
                    value_mask,
                )
        start += EDGES
    store_row(
        grad_query_or_key_sum,
        grad_query_or_key,
        partial_grad_query_or_key,
        row,
        partial_index,
        KEY_STRIDE,
        key_columns,
        is_key_column,
    )
    if not BY_TARGET:
        store_row(
            grad_value_sum,
            grad_value,
            partial_grad_value,
            row,
            partial_index,
            VALUE_STRIDE,
            value_columns,
            is_value_column,
        )
    elif vector is not None:
        tl.store(
            grad_vector + tl.program_id(0).to(tl.int64) * KEY_STRIDE + key_columns,
            grad_vector_sum,
            is_key_column,
        )


def attend_backward(
    by_target: Traversal,
    by_source: Traversal,
    inputs: AttentionInputs,
    out: Tensor,
    logsumexp: Tensor,
    grad_out: Tensor,
) -> list[Tensor | None]:
    """Return the gradients of query, key, value, vector, bias, edge_key and edge_value."""
    assert inputs.key is not None
    value, key_width = inputs.value, inputs.key.shape[1]
    saved = out, logsumexp, grad_out, torch.empty_like(logsumexp)
    query_outputs = by_target[0].allocate_outputs(key_width, value)
    grad_vector = (
        None if inputs.vector is None else logsumexp.new_empty(len(by_target[0]), key_width)
    )
    # These start as zeros, because the kernel does not write the rows that are reserved for
    # self-loops that were not added.
    edge_grads = [
        None if x is None else torch.zeros_like(x)
        for x in (inputs.bias, inputs.edge_key, inputs.edge_value)
    ]
    outputs = *query_outputs, None, None, grad_vector, *edge_grads
    inputs.launch(_backward, by_target, *saved, *outputs, BY_TARGET=True)
    grad_vector = None if grad_vector is None else grad_vector.sum(0, keepdim=True)

    key_outputs = by_source[0].allocate_outputs(key_width, value)
    value_outputs = by_source[0].allocate_outputs(value.shape[1], value)
    inputs.launch(
        _backward, by_source, *saved, *key_outputs, *value_outputs, *[None] * 4, BY_TARGET=False
    )
    node_outputs = (
        (by_target[0], *query_outputs),
        (by_source[0], *key_outputs),
        (by_source[0], *value_outputs),
    )
    return [*(merge_partials(*result) for result in node_outputs), grad_vector, *edge_grads]
