"""Multi-output extremely randomized trees (Geurts et al., 2006) on a sparse matrix.

A split tests value / threshold > 1, so zeros always go to the left child. A node's candidate splits
are drawn from the nonzero entries of its rows, so no candidate uses a column that is zero in all of
those rows. One pass over these entries evaluates all candidates.
"""

from typing import NamedTuple

import numpy as np

from khop.kernels.cpu.compiler.launch import count_chunks, get_chunk_range, inline_function, kernel
from khop.kernels.cpu.compiler.memory_access import load_scalar
from khop.kernels.cpu.paths import CanonicalCSR, get_entry
from khop.kernels.cpu.random_numbers import hash_counter

_MAX_CANDIDATES = 32
_BLOCK_ELEMENTS = 1 << 17
# A threshold is this fraction of a sampled feature value, so that rounding errors in that value do
# not change the result of the split test.
_THRESHOLD_RATIO = 0.999


class TreeArrays(NamedTuple):
    """The nodes of all trees, concatenated."""

    roots: np.ndarray  # int64
    columns: np.ndarray  # int32
    thresholds: np.ndarray  # float32
    # int32: the left child relative to the root, or 0 at a leaf. The right child follows it.
    children: np.ndarray


class _ForestWorkspace(NamedTuple):
    """Temporary arrays, each with a leading chunk axis."""

    order: np.ndarray  # Row indices, partitioned so that the rows of each node are contiguous.
    row_ranges: np.ndarray  # Each node's start and stop in `order`.
    candidate_ids: np.ndarray  # For each column, the 1-based index of its candidate, or 0.
    columns: np.ndarray
    thresholds: np.ndarray
    sums: np.ndarray  # Target sums over the node's rows, then over each candidate's right child.


@inline_function
def _exceeds_threshold(x: CanonicalCSR, row: int, column: int, threshold: float) -> bool:
    return get_entry(x, row, column) / threshold > 1


@inline_function
def _draw_candidates(
    x: CanonicalCSR, samples: np.ndarray, key: np.uint64, workspace: _ForestWorkspace, chunk: int
) -> int:
    """Draw candidate splits, at most one per column, and return their number."""
    num_candidates = 0
    for attempt in range(_MAX_CANDIDATES):
        bits = np.int64(hash_counter(key, attempt) >> np.uint64(1))
        row = samples[bits % samples.size]
        num_entries = x.indptr[row + 1] - x.indptr[row]
        if num_entries:
            entry = x.indptr[row] + (bits >> 32) % num_entries
            if not workspace.candidate_ids[chunk, x.indices[entry]]:
                num_candidates += 1
                workspace.candidate_ids[chunk, x.indices[entry]] = num_candidates
                workspace.columns[chunk, num_candidates] = x.indices[entry]
                workspace.thresholds[chunk, num_candidates] = x.data[entry] * _THRESHOLD_RATIO
    return num_candidates


@inline_function
def _accumulate_sums(
    x: CanonicalCSR,
    targets: np.ndarray,
    samples: np.ndarray,
    workspace: _ForestWorkspace,
    chunk: int,
) -> None:
    sums = workspace.sums[chunk]
    candidate_ids = workspace.candidate_ids[chunk]
    thresholds = workspace.thresholds[chunk]
    sums[:] = 0
    for row in samples:
        for k in range(targets.shape[1]):
            sums[0, k] += targets[row, k]
        for entry in range(x.indptr[row], x.indptr[row + 1]):
            candidate = candidate_ids[x.indices[entry]]
            if candidate and x.data[entry] / thresholds[candidate] > 1:
                for k in range(targets.shape[1]):
                    sums[candidate, k] += targets[row, k]


@inline_function
def _find_best_split(sums: np.ndarray, num_candidates: int, min_samples_leaf: int) -> int:
    """Return the candidate with the largest variance reduction, or 0 if none reduces it."""
    best_candidate, best_gain, num_rows = 0, 1e-4, np.float64(sums[0, -1])
    for candidate in range(1, num_candidates + 1):
        right_count, gain = np.float64(sums[candidate, -1]), 0.0
        if min_samples_leaf <= right_count <= num_rows - min_samples_leaf:
            for k in range(sums.shape[1] - 1):
                gain += (sums[candidate, k] - sums[0, k] * right_count / num_rows) ** 2
            gain *= num_rows / (right_count * (num_rows - right_count))
        if gain > best_gain:
            best_candidate, best_gain = candidate, gain
    return best_candidate


@kernel
def _fit_trees(
    chunk: int,
    num_chunks: int,
    x: CanonicalCSR,
    targets: np.ndarray,
    min_samples_leaf: int,
    seed: int,
    trees: TreeArrays,
    workspace: _ForestWorkspace,
) -> None:
    order, row_ranges = workspace.order[chunk], workspace.row_ranges[chunk]
    chunk_start, chunk_stop = get_chunk_range(chunk, num_chunks, trees.roots.size)
    for root in trees.roots[chunk_start:chunk_stop]:
        for row in range(order.size):
            order[row] = row
        row_ranges[0, 0], row_ranges[0, 1], num_nodes = 0, order.size, 1
        for node in range(len(row_ranges)):
            start, stop = row_ranges[node, 0], row_ranges[node, 1]
            if node >= num_nodes or stop - start < 2 * min_samples_leaf:
                continue
            num_candidates = _draw_candidates(
                x, order[start:stop], hash_counter(seed, root + node), workspace, chunk
            )
            _accumulate_sums(x, targets, order[start:stop], workspace, chunk)
            for column in workspace.columns[chunk, 1 : num_candidates + 1]:
                workspace.candidate_ids[chunk, column] = 0
            best_candidate = _find_best_split(
                workspace.sums[chunk], num_candidates, min_samples_leaf
            )
            if not best_candidate:
                continue
            column = workspace.columns[chunk, best_candidate]
            threshold = workspace.thresholds[chunk, best_candidate]
            boundary = start
            for index in range(start, stop):
                if not _exceeds_threshold(x, order[index], column, threshold):
                    order[index], order[boundary] = order[boundary], order[index]
                    boundary += 1
            trees.columns[root + node], trees.thresholds[root + node] = column, threshold
            trees.children[root + node] = num_nodes
            row_ranges[num_nodes, 0], row_ranges[num_nodes, 1] = start, boundary
            row_ranges[num_nodes + 1, 0], row_ranges[num_nodes + 1, 1] = boundary, stop
            num_nodes += 2


def fit_trees(
    x: CanonicalCSR,
    num_features: int,
    residuals: np.ndarray,
    num_trees: int,
    min_samples_leaf: int,
    seed: int,
) -> TreeArrays:
    """Fit `num_trees` trees to `residuals` [rows, outputs]."""
    num_rows = len(residuals)
    max_nodes = 2 * (num_rows // min_samples_leaf) + 1
    num_chunks = min(num_trees, count_chunks(num_trees * num_rows * 100, 2))
    targets = np.column_stack([residuals, np.ones(num_rows)]).astype(np.float32, order="C")
    node_arrays = (
        np.zeros(num_trees * max_nodes, dtype) for dtype in (np.int32, np.float32, np.int32)
    )
    trees = TreeArrays(np.arange(num_trees) * max_nodes, *node_arrays)
    workspace = _ForestWorkspace(
        np.empty((num_chunks, num_rows), np.int64),
        np.empty((num_chunks, max_nodes, 2), np.int64),
        np.zeros((num_chunks, num_features + 1), np.uint8),
        np.empty((num_chunks, _MAX_CANDIDATES + 1), np.int32),
        np.empty((num_chunks, _MAX_CANDIDATES + 1), np.float32),
        np.empty((num_chunks, _MAX_CANDIDATES + 1, targets.shape[1]), np.float32),
    )
    _fit_trees(num_chunks, num_chunks, x, targets, min_samples_leaf, seed, trees, workspace)
    tree_sizes = trees.children.reshape(num_trees, max_nodes).max(1).astype(np.int64)
    tree_sizes += 1 + (tree_sizes > 0)
    used_node_mask = (np.arange(max_nodes) < tree_sizes[:, None]).ravel()
    return TreeArrays(
        tree_sizes.cumsum() - tree_sizes, *(field[used_node_mask] for field in trees[1:])
    )


@kernel
def _find_leaves(
    chunk: int, x: CanonicalCSR, trees: TreeArrays, buffers: np.ndarray, out: np.ndarray
) -> None:
    """Copy each block of rows of `x` to a dense buffer, and traverse every tree with the block."""
    (num_chunks, block_size, _), buffer = buffers.shape, buffers[chunk]
    for start in range(chunk * block_size, out.shape[1], num_chunks * block_size):
        stop = min(start + block_size, out.shape[1])
        for row in range(start, stop):
            for entry in range(x.indptr[row], x.indptr[row + 1]):
                buffer[row - start, x.indices[entry]] = x.data[entry]
        for tree, root in enumerate(trees.roots):
            nodes, has_internal_node = out[tree, start:stop], True
            nodes[:] = root
            while has_internal_node:
                has_internal_node = False
                for row in range(len(nodes)):
                    node = load_scalar(nodes, row)
                    child = load_scalar(trees.children, node)
                    value = load_scalar(
                        buffer, row * buffer.shape[1] + load_scalar(trees.columns, node)
                    )
                    goes_right = value / load_scalar(trees.thresholds, node) > 1
                    nodes[row] = root + child + goes_right if child else node
                    has_internal_node |= child != 0
        for row in range(start, stop):
            for column in x.indices[x.indptr[row] : x.indptr[row + 1]]:
                buffer[row - start, column] = 0


def find_leaves(x: CanonicalCSR, num_features: int, trees: TreeArrays) -> np.ndarray:
    """Return the node index in `trees` of the leaf of each row of `x`, as [rows, trees]."""
    if not 0 <= trees.columns.min() <= trees.columns.max() < num_features:
        raise ValueError(f"The trees must have feature indices from 0 to {num_features - 1}.")
    out = np.empty((trees.roots.size, x.indptr.size - 1), np.int32)
    block_size = min(max(_BLOCK_ELEMENTS // num_features, 8), 64)
    buffers = np.zeros((count_chunks(100 * out.size, 1), block_size, num_features), np.float32)
    _find_leaves(len(buffers), x, trees, buffers, out)
    return out.T
