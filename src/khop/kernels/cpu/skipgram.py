"""Skip-gram with negative sampling (Mikolov et al., 2013), deterministic for any thread count.

Threads first compute the updates of each walk without modifying the embedding table, and then apply
the updates to disjoint sets of rows. All nodes in a window share the same negatives (Ji et al.,
2016), so the update of a window consists of three small dense matrix products on rows that are
already in the CPU cache.
"""

from typing import Any, NamedTuple

import numpy as np

from khop.kernels.cpu.allocator import empty
from khop.kernels.cpu.compiler.launch import count_chunks, get_chunk_range, inline_function, kernel
from khop.kernels.cpu.compiler.memory_access import (
    load,
    load_scalar,
    prefetch,
    reduce_sum_batch,
    store,
)
from khop.kernels.cpu.compiler.processor import LANES, NUM_REGISTERS
from khop.kernels.cpu.compiler.tiles import tiled
from khop.kernels.cpu.compiler.vector import (
    exp,
    get_lane_indices,
    where_equal,
    where_greater,
    zeros,
)
from khop.kernels.cpu.random_numbers import hash_counter
from khop.kernels.cpu.segment_reduce import BLOCK_SIZE, accumulate_terms

MAX_WINDOW_SIZE = (BLOCK_SIZE - 1) // 2
# All updates of a step are computed from the same table, so many updates to one row would
# overshoot. If a row has n > _MAX_STALE_UPDATES updates, each is scaled by _MAX_STALE_UPDATES / n.
_MAX_STALE_UPDATES = 8
_TILE_SIZES = (1, 2, 4, *([8] if NUM_REGISTERS > 16 else []))


class SkipGramBatch(NamedTuple):
    """The table rows that each position of each walk updates, and the update to each row.

    The rows are the node's embedding, its context embedding and the negatives' context embeddings.
    """

    rows: np.ndarray  # [walks, length, 2 + negatives], -1 after a walk's end
    updates: np.ndarray  # [walks, length, 2 + negatives, width]


class ContextWindow(NamedTuple):
    table: np.ndarray
    contexts: np.ndarray  # The table rows of the center node and then of the negatives.
    walk_vectors: np.ndarray  # The window's embeddings, with this walk's updates so far.
    coefficients: np.ndarray  # [contexts, BLOCK_SIZE]


@tiled(*_TILE_SIZES)
def _accumulate_scores(
    zero_vector: Any, column: int, column_count: int, window: ContextWindow, partials: np.ndarray
) -> None:
    width = window.table.shape[1]
    for k in range(window.contexts.size):
        context = load(
            zero_vector,
            window.table,
            load_scalar(window.contexts, k) * width + column,
            column_count,
        )
        for j in range(len(window.walk_vectors)):
            terms = context * load(
                zero_vector, window.walk_vectors, j * width + column, column_count
            )
            accumulate_terms(terms, column == 0, partials, k * BLOCK_SIZE + j)


@tiled(*_TILE_SIZES)
def _update_window(
    zero_vector: Any, column: int, column_count: int, window: ContextWindow, updates: np.ndarray
) -> None:
    table, contexts, walk_vectors, coefficients = window
    width = table.shape[1]
    for k in range(contexts.size):
        update = zero_vector
        for j in range(len(walk_vectors)):
            update += load_scalar(coefficients, k * BLOCK_SIZE + j) * load(
                zero_vector, walk_vectors, j * width + column, column_count
            )
        store(update, updates, k * width + column, column_count)
    for j in range(len(walk_vectors)):
        row = load(zero_vector, walk_vectors, j * width + column, column_count)
        for k in range(contexts.size):
            offset = load_scalar(contexts, k) * width + column
            row += load_scalar(coefficients, k * BLOCK_SIZE + j) * load(
                zero_vector, table, offset, column_count
            )
        store(row, walk_vectors, j * width + column, column_count)


@inline_function
def _compute_coefficients(
    window: ContextWindow, center: int, learning_rate: float, partials: np.ndarray
) -> None:
    """Write `learning_rate` × (label - sigmoid(score)) to `window.coefficients`.

    The scores are read from `partials`. The coefficient is 0 at the position `center`, and for a
    negative that equals the center node.
    """
    zero_vector, contexts = zeros(partials, 1), window.contexts
    for k in range(contexts.size):
        step = learning_rate if k == 0 or contexts[k] != contexts[0] else 0.0
        for j in range(0, len(window.walk_vectors), LANES):
            score = reduce_sum_batch(partials, (k * BLOCK_SIZE + j) * LANES)
            exp_negative = exp(0 - abs(score))
            probability = where_greater(score, 0, 1, exp_negative) / (1 + exp_negative)
            coefficient = where_equal(
                center - j,
                get_lane_indices(zero_vector),
                0,
                ((0.0 if k else 1.0) - probability) * step,
            )
            store(coefficient, window.coefficients, k * BLOCK_SIZE + j, LANES)


@inline_function
def _add_scaled_row(
    a: np.ndarray, i: int, factor: float, b: np.ndarray, j: int, out: Any, k: int
) -> None:
    """Set out[k] = a[i] + factor × b[j], where each array is viewed as [rows, width]."""
    zero_vector, width = zeros(a, 1), a.shape[-1]
    for column in range(0, width, LANES):
        column_count = min(LANES, width - column)
        scaled = load(zero_vector, b, j * width + column, column_count) * factor
        store(
            load(zero_vector, a, i * width + column, column_count) + scaled,
            out,
            k * width + column,
            column_count,
        )


@inline_function
def _prefetch_row(table: np.ndarray, row: int) -> None:
    for offset in range(row * table.shape[1], (row + 1) * table.shape[1], LANES):
        prefetch(zeros(table, 1), table, offset)


@kernel
def _compute_updates(
    chunk: int,
    num_chunks: int,
    table: np.ndarray,
    batch: SkipGramBatch,
    window_size: int,
    learning_rate: float,
    seed: int,
    workspace: tuple[np.ndarray, np.ndarray, np.ndarray],
) -> None:
    walk_vectors = workspace[0][chunk]
    coefficients = workspace[1][chunk]
    partials = workspace[2][chunk]
    chunk_start, chunk_stop = get_chunk_range(chunk, num_chunks, len(batch.rows))
    for walk in range(chunk_start, chunk_stop):
        rows, updates, length = batch.rows[walk], batch.updates[walk], np.int64(0)
        while length < len(rows) and rows[length, 0] >= 0:
            _add_scaled_row(
                table, rows[length, 0], 0.0, table, rows[length, 0], walk_vectors, length
            )
            length += 1
        for position in range(length):
            for row in rows[min(position + 1, length - 1), 1:]:
                _prefetch_row(table, row)
            # A random radius gives nearer nodes more weight.
            radius = 1 + int(
                np.int64(hash_counter(seed, walk * len(rows) + position) % np.uint64(window_size))
            )
            low, high = max(position - radius, 0), min(position + radius + 1, int(length))
            window = ContextWindow(table, rows[position][1:], walk_vectors[low:high], coefficients)
            _accumulate_scores(table, 0, table.shape[1], (window, partials))
            _compute_coefficients(window, position - low, learning_rate, partials)
            _update_window(table, 0, table.shape[1], (window, updates[position][1:]))
        for position in range(length):
            _add_scaled_row(
                walk_vectors, position, -1.0, table, rows[position, 0], updates[position], 0
            )


@kernel
def _apply_updates(
    chunk: int, num_chunks: int, table: np.ndarray, batch: SkipGramBatch, update_counts: np.ndarray
) -> None:
    rows = batch.rows
    for stage in range(3):
        for entry in range(rows.size):
            row = load_scalar(rows, entry)
            # Rows are assigned to chunks in groups of 16, which is one cache line of
            # `update_counts`, to avoid false sharing.
            if row < 0 or (row >> 4) % num_chunks != chunk:
                continue
            if stage == 0:
                update_counts[row] += 1
            elif stage == 1:
                factor = min(1.0, _MAX_STALE_UPDATES / update_counts[row])
                _add_scaled_row(table, row, factor, batch.updates, entry, table, row)
            else:
                update_counts[row] = 0


class SkipGram:
    """A skip-gram model with two embeddings per node.

    The node embedding is `table[node]`, and the context embedding is `table[num_nodes + node]`.
    """

    def __init__(self, vectors: np.ndarray, window_size: int) -> None:
        self.num_nodes, self.window_size = len(vectors), window_size
        self.table = empty((2 * self.num_nodes, vectors.shape[1]), np.float32)
        self.table[: self.num_nodes], self.table[self.num_nodes :] = vectors, 0
        self._update_counts = np.zeros(len(self.table), np.int32)

    def train_step(
        self, walks: np.ndarray, negatives: np.ndarray, learning_rate: float, seed: int
    ) -> None:
        """Take one SGD step on `walks` [walks, length] with `negatives` [walks, length, k]."""
        width, num_contexts = self.table.shape[1], 1 + negatives.shape[2]
        rows = np.concatenate([walks[..., None], walks[..., None], negatives], 2, dtype=np.int32)
        rows[..., 1:] += self.num_nodes
        rows[walks < 0] = -1
        batch = SkipGramBatch(rows, empty((*rows.shape, width), np.float32))
        num_chunks = count_chunks(8 * rows.size, 1)
        workspace = (
            empty((num_chunks, walks.shape[1], width), np.float32),
            empty((num_chunks, num_contexts, BLOCK_SIZE), np.float32),
            empty((num_chunks, num_contexts, BLOCK_SIZE * LANES), np.float32),
        )
        workspace[2][:] = 0
        _compute_updates(
            num_chunks,
            num_chunks,
            self.table,
            batch,
            self.window_size,
            learning_rate,
            seed,
            workspace,
        )
        _apply_updates(num_chunks, num_chunks, self.table, batch, self._update_counts)
