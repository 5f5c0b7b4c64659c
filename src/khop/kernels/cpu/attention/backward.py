"""The backward pass of attention.

One kernel is launched twice: on the edges grouped by target for the query gradients, and on the
edges grouped by source for all other gradients. The root node is the node that the edges are
grouped by. Each launch writes only to the root node's row, so threads never write to the same
element.

Additive attention has only one query value per node and head. Each chunk therefore accumulates its
own copy of the query gradient in the second launch, and the first launch is skipped.
"""

from typing import Any, NamedTuple

import numpy as np

from khop.kernels.cpu.allocator import empty
from khop.kernels.cpu.attention.scores import (
    ADDITIVE,
    DOT,
    AttentionArrays,
    AttentionEdges,
    AttentionWorkspace,
    add_projected_edge_features,
    allocate_workspace,
    apply_dropout,
    compute_scores,
    gather_endpoint,
)
from khop.kernels.cpu.compiler.launch import inline_function, kernel, subroutine
from khop.kernels.cpu.compiler.memory_access import load, load_scalar, reduce_sum_batch, store
from khop.kernels.cpu.compiler.processor import LANES
from khop.kernels.cpu.compiler.tiles import tiled
from khop.kernels.cpu.compiler.vector import exp, get_lane_indices, reduce_sum, where_greater, zeros
from khop.kernels.cpu.csr import count_csr_chunks, get_row_range
from khop.kernels.cpu.sddmm import dot_rows
from khop.kernels.cpu.segment_reduce import (
    BLOCK_SIZE,
    GatheredRows,
    accumulate_dots,
    get_row_index,
    get_row_offset,
    sum_weighted_rows,
)
from khop.kernels.cpu.spmm import spmm_csr


class OutputGradients(NamedTuple):
    out: np.ndarray  # The gradient of the output.
    weights: np.ndarray  # The gradient of the returned attention weights, or empty.
    # [nodes, 2 × heads]: each head's log-sum-exp and delta, interleaved. Delta is the sum of weight
    # × grad_weight over the node's incoming edges.
    statistics: np.ndarray


class AttentionGradients(NamedTuple):
    """The gradients of the arrays in `AttentionArrays`, in the same order.

    Inside the kernel, `query`, `vector` and the projections have a leading chunk axis.
    """

    query: np.ndarray
    key: np.ndarray
    value: np.ndarray
    vector: np.ndarray
    bias: np.ndarray
    edge_attr: np.ndarray
    key_projection: np.ndarray
    value_projection: np.ndarray


@tiled(1, 2, 3, 4)
def _backpropagate_gatv2(
    zero_vector: Any,
    column: int,
    column_count: int,
    inputs: AttentionArrays,
    root: GatheredRows,
    neighbor: GatheredRows,
    grad_scores: np.ndarray,
    num_edges: int,
    beta: float,
    out: np.ndarray,
    row: int,
    grad_vector: np.ndarray,
) -> None:
    result, vector_sum, root_value, offset = (
        zero_vector,
        zero_vector,
        zero_vector,
        row * out.shape[1] + column,
    )
    for j in range(num_edges):
        if root.step or not j:
            root_value = load(
                zero_vector, root.matrix, get_row_offset(root, j) + column, column_count
            )
        x = root_value + load(
            zero_vector, neighbor.matrix, get_row_offset(neighbor, j) + column, column_count
        )
        term = where_greater(x, 0, 1, inputs.negative_slope) * load_scalar(grad_scores, j)
        result += term
        vector_sum += term * x
    result *= load(zero_vector, inputs.vector, column, column_count)
    store(
        result + load(zero_vector, out, offset, column_count) if beta else result,
        out,
        offset,
        column_count,
    )
    if grad_vector.size:
        store(
            load(zero_vector, grad_vector, column, column_count) + vector_sum,
            grad_vector,
            column,
            column_count,
        )


@inline_function
def _backpropagate_score(
    inputs: AttentionArrays,
    root: GatheredRows,
    neighbor: GatheredRows,
    grad_scores: np.ndarray,
    num_edges: int,
    head: int,
    beta: float,
    out: np.ndarray,
    row: int,
    grad_vector: np.ndarray,
) -> None:
    """Backpropagate `grad_scores` to the root node, and accumulate into out[row]."""
    width = out.shape[1] // inputs.heads
    if inputs.score == ADDITIVE:
        sums = zero_vector = zeros(grad_scores, 1)
        for j in range(0, num_edges, LANES):
            sums += load(zero_vector, grad_scores, j, LANES)
        out[row, head] = (out[row, head] if beta else 0) + reduce_sum(sums)
    elif inputs.score == DOT:
        sum_weighted_rows(
            out,
            head * width,
            (head + 1) * width,
            (neighbor, grad_scores, num_edges, beta, out, row),
        )
    else:
        arguments = (inputs, root, neighbor, grad_scores, num_edges, beta, out, row, grad_vector)
        _backpropagate_gatv2(out, head * width, (head + 1) * width, arguments)


@subroutine
def _backpropagate_projection(
    inputs: AttentionArrays,
    key: GatheredRows,
    paired_rows: GatheredRows,
    coefficients: np.ndarray,
    edge_ids: np.ndarray,
    head: int,
    score: int,
    projection: np.ndarray,
    grad_projection: np.ndarray,
    grad_edge_attr: np.ndarray,
) -> None:
    """Accumulate the gradients of the edge features and of `projection` for one head.

    For the key projection, `paired_rows` are the queries and `coefficients` are the score
    gradients. For the value projection, they are the output gradients and the attention weights,
    and `score` is DOT.
    """
    zero_vector, (num_features, total_width) = zeros(coefficients, 1), projection.shape
    width = total_width // inputs.heads
    for j in range(edge_ids.size):
        for column in range(head * width, (head + 1) * width, LANES):
            column_count = min(LANES, (head + 1) * width - column)
            term = load(
                zero_vector,
                paired_rows.matrix,
                get_row_offset(paired_rows, j) + column,
                column_count,
            )
            if score == ADDITIVE:
                term = zero_vector + 1
            elif score != DOT:
                term += load(zero_vector, key.matrix, get_row_offset(key, j) + column, column_count)
                term = where_greater(term, 0, 1, inputs.negative_slope) * load(
                    zero_vector, inputs.vector, column, column_count
                )
            term *= load_scalar(coefficients, j)
            for feature in range(num_features):
                offset = feature * total_width + column
                grad_edge_attr[edge_ids[j], feature] += reduce_sum(
                    term * load(zero_vector, projection, offset, column_count)
                )
                update = term * inputs.edge_attr[edge_ids[j], feature]
                store(
                    load(zero_vector, grad_projection, offset, column_count) + update,
                    grad_projection,
                    offset,
                    column_count,
                )


@inline_function
def _backpropagate_softmax(
    inputs: AttentionArrays,
    output_grads: OutputGradients,
    statistics: GatheredRows,
    sources: GatheredRows,
    edge_ids: np.ndarray,
    num_edges: int,
    head: int,
    partials: np.ndarray,
    buffers: np.ndarray,
) -> None:
    """Recompute the attention weights of one block, and compute the gradients of its scores.

    The scores in `buffers[0]` are replaced by the weights. `partials` holds the partial sums of the
    weight gradients. The score gradients are written to `buffers[1]`.
    """
    weights, grad_scores, deltas = buffers[0], buffers[1], buffers[2]
    zero_vector = zeros(weights, 1)
    for j in range(0, num_edges, LANES):
        store(reduce_sum_batch(partials, j * LANES), grad_scores, j, LANES)
    if output_grads.weights.size:
        for j in range(num_edges):
            grad_scores[j] += output_grads.weights[edge_ids[j], head]
    if inputs.dropout:
        apply_dropout(inputs, statistics, sources, num_edges, head, grad_scores)
    logsumexp = delta = zero_vector
    if statistics.step:
        for j in range(num_edges):
            offset = get_row_offset(statistics, j) + 2 * head
            weights[np.uint64(j)] -= load_scalar(statistics.matrix, offset)
            deltas[np.uint64(j)] = load_scalar(statistics.matrix, offset + 1)
    else:
        logsumexp += load_scalar(statistics.matrix, get_row_offset(statistics, 0) + 2 * head)
        delta += load_scalar(statistics.matrix, get_row_offset(statistics, 0) + 2 * head + 1)
    for j in range(0, num_edges, LANES):
        weight = exp(load(zero_vector, weights, j, LANES) - logsumexp)
        if statistics.step:
            delta = load(zero_vector, deltas, j, LANES)
        store(weight, weights, j, LANES)
        store(weight * (load(zero_vector, grad_scores, j, LANES) - delta), grad_scores, j, LANES)
    if inputs.dropout:
        apply_dropout(inputs, statistics, sources, num_edges, head, weights)


@kernel
def _backward(
    chunk: int,
    num_chunks: int,
    by_target: bool,
    edges: AttentionEdges,
    inputs: AttentionArrays,
    output_grads: OutputGradients,
    workspace: AttentionWorkspace,
    grads: AttentionGradients,
) -> None:
    csr, edge_ids, index_starts = edges
    buffers, key_buffer, value_buffer = (
        workspace.buffers[chunk],
        workspace.keys[chunk],
        workspace.values[chunk],
    )
    weights = buffers[0]
    grad_scores = buffers[1]
    score_scales = buffers[3]
    partials = workspace.partials[chunk]
    width, zero_vector = inputs.value.shape[1] // inputs.heads, zeros(buffers, 1)
    grad_query = grads.query[chunk if inputs.score == ADDITIVE else 0]
    grad_root = grad_query if by_target else grads.key
    grad_vector = grads.vector[chunk, : 1 if by_target else 0]
    chunk_start, chunk_stop = get_row_range(csr, chunk, num_chunks)
    for position in range(chunk_start, chunk_stop):
        row = csr.row_order[position]
        row_start = csr.indptr[position]
        row_stop = csr.indptr[position + 1]
        for start in range(row_start, max(row_stop, row_start + 1), BLOCK_SIZE):
            num_edges, beta = min(BLOCK_SIZE, row_stop - start), 1.0 if start > row_start else 0.0
            block_edges = edge_ids[start : start + num_edges]
            entry = index_starts[position] + start - row_start
            query = gather_endpoint(inputs.query, csr, position, entry, by_target)
            grad_out = gather_endpoint(output_grads.out, csr, position, entry, by_target)
            statistics = gather_endpoint(output_grads.statistics, csr, position, entry, by_target)
            key = sources = gather_endpoint(inputs.key, csr, position, entry, not by_target)
            key = add_projected_edge_features(
                key,
                inputs.edge_attr,
                block_edges,
                inputs.key_projection,
                workspace.arange,
                key_buffer,
            )
            value = gather_endpoint(inputs.value, csr, position, entry, not by_target)
            value = add_projected_edge_features(
                value,
                inputs.edge_attr,
                block_edges,
                inputs.value_projection,
                workspace.arange,
                value_buffer,
            )
            root, neighbor = (query, key) if by_target else (key, query)
            dot_operands = (grad_out, value) if by_target else (value, grad_out)
            for head in range(inputs.heads):
                head_start, head_stop = head * width, (head + 1) * width
                compute_scores(
                    inputs,
                    root,
                    neighbor,
                    block_edges,
                    num_edges,
                    head,
                    partials,
                    weights,
                    score_scales,
                )
                accumulate_dots(
                    dot_operands[0], dot_operands[1], num_edges, head_start, head_stop, partials
                )
                _backpropagate_softmax(
                    inputs,
                    output_grads,
                    statistics,
                    sources,
                    block_edges,
                    num_edges,
                    head,
                    partials,
                    buffers,
                )
                if grads.bias.size:
                    for j in range(num_edges):
                        grads.bias[block_edges[j], head] = grad_scores[j]
                for j in range(0, num_edges, LANES):
                    grad_score = load(zero_vector, grad_scores, j, LANES) * load(
                        zero_vector, score_scales, j, LANES
                    )
                    store(
                        where_greater(num_edges - j, get_lane_indices(zero_vector), grad_score, 0),
                        grad_scores,
                        j,
                        LANES,
                    )
                _backpropagate_score(
                    inputs,
                    root,
                    neighbor,
                    grad_scores,
                    num_edges,
                    head,
                    beta,
                    grad_root,
                    row,
                    grad_vector,
                )
                if by_target:
                    continue
                if inputs.score == ADDITIVE:
                    for j in range(num_edges):
                        grad_query[np.uint64(get_row_index(query, j)), np.uint64(head)] += (
                            load_scalar(grad_scores, j)
                        )
                sum_weighted_rows(
                    grad_scores,
                    head_start,
                    head_stop,
                    (grad_out, weights, num_edges, beta, grads.value, row),
                )
                if inputs.key_projection.size:
                    arguments = (
                        inputs.key_projection,
                        grads.key_projection[chunk],
                        grads.edge_attr,
                    )
                    _backpropagate_projection(
                        inputs, key, query, grad_scores, block_edges, head, inputs.score, *arguments
                    )
                if inputs.value_projection.size:
                    arguments = (
                        inputs.value_projection,
                        grads.value_projection[chunk],
                        grads.edge_attr,
                    )
                    _backpropagate_projection(
                        inputs, key, grad_out, weights, block_edges, head, np.int64(DOT), *arguments
                    )


def attend_backward(
    by_target: AttentionEdges,
    by_source: AttentionEdges,
    inputs: AttentionArrays,
    out: np.ndarray,
    logsumexp: np.ndarray,
    weights: np.ndarray,
    grad_out: np.ndarray,
    grad_weights: np.ndarray,
) -> AttentionGradients:
    """Return the gradients of `inputs`, given the outputs of `attend` and their gradients."""
    num_nodes, is_additive, dtype = len(out), inputs.score == ADDITIVE, out.dtype
    per_head = (
        array.reshape(num_nodes * inputs.heads, out.shape[1] // inputs.heads)
        for array in (out, grad_out)
    )
    deltas = dot_rows(*per_head).reshape(num_nodes, inputs.heads)
    if weights.size:
        entry_csr = by_target.csr._replace(
            indices=np.arange(by_target.edge_ids.size, dtype=np.int32)
        )
        deltas = deltas + spmm_csr(entry_csr, None, (weights * grad_weights)[by_target.edge_ids])
    statistics = np.stack([logsumexp, deltas], axis=2).reshape(num_nodes, 2 * inputs.heads)
    output_grads = OutputGradients(grad_out, grad_weights, np.ascontiguousarray(statistics))
    num_chunks = count_csr_chunks(by_source.csr, 4 * inputs.value.shape[1], 1 if is_additive else 4)
    query = (np.zeros if is_additive else empty)(
        (num_chunks if is_additive else 1, *inputs.query.shape), dtype
    )
    key, value = empty(inputs.key.shape, dtype), empty(inputs.value.shape, dtype)
    bias, edge_attr = np.zeros_like(inputs.bias), np.zeros_like(inputs.edge_attr)
    vector, key_projection, value_projection = (
        np.zeros((num_chunks, *array.shape), dtype)
        for array in (inputs.vector, inputs.key_projection, inputs.value_projection)
    )
    grads = AttentionGradients(
        query, key, value, vector, bias, edge_attr, key_projection, value_projection
    )
    workspace = allocate_workspace(inputs, num_chunks)
    if not is_additive:
        _backward(num_chunks, num_chunks, True, by_target, inputs, output_grads, workspace, grads)
    _backward(num_chunks, num_chunks, False, by_source, inputs, output_grads, workspace, grads)
    query = query.sum(0) if is_additive else query[0]
    return AttentionGradients(
        query,
        key,
        value,
        vector.sum(0),
        bias,
        edge_attr,
        key_projection.sum(0),
        value_projection.sum(0),
    )
