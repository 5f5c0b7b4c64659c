"""The forward pass of attention: an online softmax over blocks of edges."""

import math

import numpy as np

from khop.kernels.cpu.allocator import empty
from khop.kernels.cpu.attention.scores import (
    AttentionArrays,
    AttentionEdges,
    AttentionWorkspace,
    add_projected_edge_features,
    allocate_workspace,
    apply_dropout,
    compute_scores,
    gather_endpoint,
    get_dropout_scale,
)
from khop.kernels.cpu.compiler.launch import inline_function, kernel
from khop.kernels.cpu.compiler.memory_access import load, store
from khop.kernels.cpu.compiler.processor import LANES
from khop.kernels.cpu.compiler.vector import (
    exp,
    get_lane_indices,
    reduce_max,
    reduce_sum,
    where_greater,
    zeros,
)
from khop.kernels.cpu.csr import count_csr_chunks, get_row_range
from khop.kernels.cpu.segment_reduce import BLOCK_SIZE, sum_weighted_rows

# The initial maximum score. It is finite, so that a score of -inf gives a weight of 0.
_MIN_SCORE = float(np.finfo(np.float32).min)


@inline_function
def _update_softmax(
    scores: np.ndarray, num_edges: int, max_score: float, denominator: float
) -> tuple[float, float, float]:
    """Convert the `scores` of one block to softmax weights, in place.

    `max_score` and `denominator` cover the previous blocks. Returns their updated values, and the
    factor that rescales the output accumulated from the previous blocks.
    """
    zero_vector = zeros(scores, 1)
    lane_maxima, sums = zero_vector + max_score, zero_vector
    for j in range(0, num_edges, LANES):
        x = where_greater(
            num_edges - j,
            get_lane_indices(zero_vector),
            load(zero_vector, scores, j, LANES),
            -np.inf,
        )
        store(x, scores, j, LANES)
        lane_maxima = where_greater(x, lane_maxima, x, lane_maxima)
    new_max = np.float64(reduce_max(lane_maxima))
    for j in range(0, num_edges, LANES):
        x = exp(load(zero_vector, scores, j, LANES) - new_max)
        store(x, scores, j, LANES)
        sums += x
    previous_sum = denominator * math.exp(max_score - new_max) if denominator else 0.0
    denominator = previous_sum + reduce_sum(sums)
    scale = 1 / denominator if denominator else 0.0
    for j in range(0, num_edges, LANES):
        store(load(zero_vector, scores, j, LANES) * scale, scores, j, LANES)
    return new_max, denominator, previous_sum * scale


@kernel
def _forward(
    chunk: int,
    num_chunks: int,
    edges: AttentionEdges,
    inputs: AttentionArrays,
    workspace: AttentionWorkspace,
    out: np.ndarray,
    logsumexp: np.ndarray,
    weights: np.ndarray,
) -> None:
    csr, edge_ids, index_starts = edges
    buffers, key_buffer, value_buffer = (
        workspace.buffers[chunk],
        workspace.keys[chunk],
        workspace.values[chunk],
    )
    scores = buffers[0]
    maxima = buffers[1]
    denominators = buffers[2]
    partials = workspace.partials[chunk]
    width = out.shape[1] // inputs.heads
    chunk_start, chunk_stop = get_row_range(csr, chunk, num_chunks)
    for position in range(chunk_start, chunk_stop):
        row = csr.row_order[position]
        row_start = csr.indptr[position]
        row_stop = csr.indptr[position + 1]
        for head in range(inputs.heads):
            maxima[head], denominators[head] = _MIN_SCORE, 0
        # A node without edges runs one empty block, which sets its output row to zero.
        for start in range(row_start, max(row_stop, row_start + 1), BLOCK_SIZE):
            num_edges = min(BLOCK_SIZE, row_stop - start)
            block_edges = edge_ids[start : start + num_edges]
            entry = index_starts[position] + start - row_start
            query = gather_endpoint(inputs.query, csr, position, entry, True)
            key = sources = gather_endpoint(inputs.key, csr, position, entry, False)
            key = add_projected_edge_features(
                key,
                inputs.edge_attr,
                block_edges,
                inputs.key_projection,
                workspace.arange,
                key_buffer,
            )
            value = gather_endpoint(inputs.value, csr, position, entry, False)
            value = add_projected_edge_features(
                value,
                inputs.edge_attr,
                block_edges,
                inputs.value_projection,
                workspace.arange,
                value_buffer,
            )
            for head in range(inputs.heads):
                compute_scores(
                    inputs, query, key, block_edges, num_edges, head, partials, scores, buffers[3]
                )
                if weights.size:
                    for j in range(num_edges):
                        weights[block_edges[j], head] = scores[j]
                maxima[head], denominators[head], rescale = _update_softmax(
                    scores, num_edges, maxima[head], denominators[head]
                )
                if inputs.dropout:
                    apply_dropout(inputs, query, sources, num_edges, head, scores)
                arguments = (value, scores, num_edges, rescale, out, row)
                sum_weighted_rows(out, head * width, (head + 1) * width, arguments)
        for head in range(inputs.heads):
            logsumexp[row, head] = (
                maxima[head] + math.log(denominators[head]) if denominators[head] else 0
            )
            if weights.size:
                for entry in range(row_start, row_stop):
                    weight = math.exp(weights[edge_ids[entry], head] - logsumexp[row, head])
                    weights[edge_ids[entry], head] = weight * get_dropout_scale(
                        inputs, row, csr.indices[entry], head
                    )


def attend(
    edges: AttentionEdges, inputs: AttentionArrays, num_weight_rows: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the output, the log-sum-exps and `num_weight_rows` rows of attention weights."""
    num_nodes, (_, width), dtype = len(inputs.query), inputs.value.shape, inputs.value.dtype
    results = (
        empty((num_nodes, width), dtype),
        empty((num_nodes, inputs.heads), dtype),
        np.zeros((num_weight_rows, inputs.heads), dtype),
    )
    num_chunks = count_csr_chunks(edges.csr, 4 * width)
    _forward(
        num_chunks, num_chunks, edges, inputs, allocate_workspace(inputs, num_chunks), *results
    )
    return results
