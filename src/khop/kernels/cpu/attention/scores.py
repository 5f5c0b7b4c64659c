"""The inputs, workspace and score functions that the forward and backward passes share."""

import math
from typing import Any, NamedTuple

import numpy as np

from khop.kernels.cpu.allocator import empty
from khop.kernels.cpu.compiler.launch import inline_function, subroutine
from khop.kernels.cpu.compiler.memory_access import load, load_scalar, reduce_sum_batch, store
from khop.kernels.cpu.compiler.processor import LANES
from khop.kernels.cpu.compiler.tiles import tiled
from khop.kernels.cpu.compiler.vector import where_greater, zeros
from khop.kernels.cpu.csr import CSRArrays
from khop.kernels.cpu.dropout import draw_dropout_scale
from khop.kernels.cpu.random_numbers import hash_counter
from khop.kernels.cpu.segment_reduce import (
    BLOCK_SIZE,
    GatheredRows,
    accumulate_dots,
    accumulate_terms,
    allocate_partial_sums,
    get_row_index,
    get_row_offset,
    load_tile,
)

SCORES = ("dot", "additive", "gatv2")
DOT, ADDITIVE, GATV2 = range(3)


class AttentionArrays(NamedTuple):
    """The inputs of attention, with heads concatenated in each row. An absent input is empty."""

    query: np.ndarray
    key: np.ndarray
    value: np.ndarray
    vector: np.ndarray  # GATv2's attention vector: [1, key width]
    bias: np.ndarray  # [edges, heads]
    edge_attr: np.ndarray  # [edges, features]
    key_projection: np.ndarray  # [features, key width]
    value_projection: np.ndarray  # [features, value width]
    score: int
    heads: int
    negative_slope: float
    dropout: float
    seed: int


class AttentionEdges(NamedTuple):
    """The edges, grouped by source or by target."""

    csr: CSRArrays
    edge_ids: np.ndarray  # Empty if there is no per-edge input or output.
    # The start of each row in `csr.indices`. The rows of a complete graph share one range.
    index_starts: np.ndarray


class AttentionWorkspace(NamedTuple):
    """Temporary arrays. Every array except `arange` has a leading chunk axis."""

    arange: np.ndarray
    buffers: np.ndarray  # Four buffers, each with one value per edge of a block or per head.
    partials: np.ndarray
    keys: np.ndarray  # A block's keys plus their projected edge features.
    values: np.ndarray


def allocate_workspace(inputs: AttentionArrays, num_chunks: int) -> AttentionWorkspace:
    dtype, num_buffered_rows = inputs.value.dtype, BLOCK_SIZE if inputs.edge_attr.size else 0
    return AttentionWorkspace(
        np.arange(BLOCK_SIZE, dtype=np.int32),
        empty((num_chunks, 4, BLOCK_SIZE * (1 + inputs.heads // BLOCK_SIZE)), dtype),
        allocate_partial_sums(num_chunks, dtype),
        empty((num_chunks, num_buffered_rows, inputs.key.shape[1]), dtype),
        empty((num_chunks, num_buffered_rows, inputs.value.shape[1]), dtype),
    )


@inline_function
def gather_endpoint(
    matrix: np.ndarray, csr: CSRArrays, position: int, start: int, is_root: bool
) -> GatheredRows:
    """Gather one row of `matrix` for each edge of the block that begins at entry `start`.

    If `is_root`, it is the row of the root node, `csr.row_order[position]`. Otherwise it is the row
    of the edge's other endpoint.
    """
    if is_root:
        return GatheredRows(matrix, csr.row_order, position, np.int64(0))
    return GatheredRows(matrix, csr.indices, start, np.int64(1))


@subroutine
def _project_edges(
    rows: GatheredRows,
    edge_attr: np.ndarray,
    edge_ids: np.ndarray,
    projection: np.ndarray,
    out: np.ndarray,
) -> None:
    zero_vector, (num_features, width) = zeros(out, 1), projection.shape
    for j in range(edge_ids.size):
        for column in range(0, width, LANES):
            column_count = min(LANES, width - column)
            result = load_tile(zero_vector, rows, j, column, column_count)
            for feature in range(num_features):
                term = load(zero_vector, projection, feature * width + column, column_count)
                result += load_scalar(edge_attr, edge_ids[j] * num_features + feature) * term
            store(result, out, j * width + column, column_count)


@inline_function
def add_projected_edge_features(
    rows: GatheredRows,
    edge_attr: np.ndarray,
    edge_ids: np.ndarray,
    projection: np.ndarray,
    arange: np.ndarray,
    out: np.ndarray,
) -> GatheredRows:
    """Return `rows` plus the projected edge features, or `rows` if `projection` is empty."""
    if not projection.size:
        return rows
    _project_edges(rows, edge_attr, edge_ids, projection, out)
    return GatheredRows(out, arange, np.int64(0), np.int64(1))


@tiled(1, 2, 3, 4)
def _accumulate_gatv2_terms(
    zero_vector: Any,
    column: int,
    column_count: int,
    start: int,
    inputs: AttentionArrays,
    root: GatheredRows,
    neighbor: GatheredRows,
    num_edges: int,
    partials: np.ndarray,
) -> None:
    vector, root_value = load(zero_vector, inputs.vector, column, column_count), zero_vector
    for j in range(num_edges):
        if root.step or not j:
            root_value = load(
                zero_vector, root.matrix, get_row_offset(root, j) + column, column_count
            )
        x = root_value + load_tile(zero_vector, neighbor, j, column, column_count)
        accumulate_terms(
            vector * where_greater(x, 0, x, x * inputs.negative_slope), column == start, partials, j
        )


@inline_function
def compute_scores(
    inputs: AttentionArrays,
    root: GatheredRows,
    neighbor: GatheredRows,
    edge_ids: np.ndarray,
    num_edges: int,
    head: int,
    partials: np.ndarray,
    out: np.ndarray,
    score_scales: np.ndarray,
) -> None:
    """Write the attention scores of `head` for one block of edges to `out`.

    `score_scales` receives the factor that each raw score was multiplied by: 1 / sqrt(width) for
    DOT, the LeakyReLU derivative for ADDITIVE, and 1 for GATV2. Every score function is symmetric
    in query and key, so `root` may be either of them.
    """
    width, zero_vector = inputs.key.shape[1] // inputs.heads, zeros(out, 1)
    start, stop, scale = head * width, (head + 1) * width, zero_vector + 1
    if inputs.score == ADDITIVE:
        root_value = out.dtype.type(0)
        for j in range(num_edges):
            if root.step or not j:
                root_value = load_scalar(root.matrix, get_row_offset(root, j) + head)
            out[np.uint64(j)] = root_value + load_scalar(
                neighbor.matrix, get_row_offset(neighbor, j) + head
            )
    elif inputs.score == GATV2:
        _accumulate_gatv2_terms(
            out, start, stop, (start, inputs, root, neighbor, num_edges, partials)
        )
    else:
        accumulate_dots(root, neighbor, num_edges, start, stop, partials)
        scale *= 1 / math.sqrt(width)
    for j in range(0, num_edges, LANES):
        if inputs.score == ADDITIVE:
            x = load(zero_vector, out, j, LANES)
            scale = where_greater(x, 0, 1, inputs.negative_slope)
        else:
            x = reduce_sum_batch(partials, j * LANES)
        store(x * scale, out, j, LANES)
        store(scale, score_scales, j, LANES)
    if inputs.bias.size:
        for j in range(num_edges):
            out[j] += inputs.bias[edge_ids[j], head]


@inline_function
def get_dropout_scale(inputs: AttentionArrays, target: int, source: int, head: int) -> float:
    """Return the attention dropout scale for one pair of nodes and one head."""
    pair = np.int64(target) * len(inputs.key) + source
    return draw_dropout_scale(hash_counter(inputs.seed, pair * inputs.heads + head), inputs.dropout)


@subroutine
def apply_dropout(
    inputs: AttentionArrays,
    targets: GatheredRows,
    sources: GatheredRows,
    num_edges: int,
    head: int,
    values: np.ndarray,
) -> None:
    for j in range(num_edges):
        values[j] *= get_dropout_scale(
            inputs, get_row_index(targets, j), get_row_index(sources, j), head
        )
