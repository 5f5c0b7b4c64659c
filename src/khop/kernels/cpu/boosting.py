"""Fit and apply complete binary trees for boosting. Node i has the children 2i + 1 and 2i + 2."""

import numpy as np

from khop.kernels.cpu.compiler.launch import count_chunks, get_chunk_range, inline_function, kernel
from khop.kernels.cpu.compiler.memory_access import load, load_scalar, store
from khop.kernels.cpu.compiler.processor import LANES
from khop.kernels.cpu.compiler.vector import reduce_sum, zeros

L2_PENALTY = 10.0  # Equivalent to this many extra rows with zero residual in each leaf.
# This many rows traverse a tree together, one level at a time, to overlap their memory loads.
_ROW_BLOCK_SIZE = 64
# Consecutive rows often add to the same bin, so interleaving features hides the store's latency.
_FEATURE_BLOCK_SIZE = 4


@inline_function
def _accumulate_histograms(
    bins: np.ndarray, residuals: np.ndarray, row_nodes: np.ndarray, histograms: np.ndarray
) -> None:
    """Sum the rows of `residuals` by feature, node and bin, for one block of features."""
    _, num_nodes, num_bins, width = histograms.shape
    zero_vector, num_rows = zeros(residuals, 1), len(row_nodes)
    histograms[:] = 0
    for lane in range(0, width, LANES):
        for row in range(num_rows):
            term, node = load(zero_vector, residuals, row * width + lane, LANES), row_nodes[row]
            for feature in range(_FEATURE_BLOCK_SIZE):
                bin_index = load_scalar(bins, feature * num_rows + row)
                offset = ((feature * num_nodes + node) * num_bins + bin_index) * width + lane
                total = load(zero_vector, histograms, offset, LANES) + term
                store(total, histograms, offset, LANES)


@inline_function
def _write_gains(histogram: np.ndarray, weights: np.ndarray, gains: np.ndarray) -> None:
    """Write the gain of a split after each bin. The last column of `histogram` is the weight."""
    (num_bins, width), zero_vector, total_weight = histogram.shape, zeros(histogram, 1), 0.0
    for index in range(num_bins):
        total_weight += histogram[index, width - 1]
        weights[index], histogram[index, width - 1], gains[index] = total_weight, 0, 0
    for lane in range(0, width, LANES):
        total, left = zero_vector, zero_vector
        for index in range(num_bins):
            total += load(zero_vector, histogram, index * width + lane, LANES)
        for index in range(num_bins):
            left += load(zero_vector, histogram, index * width + lane, LANES)
            right, right_weight = total - left, total_weight - weights[index]
            gains[index] += reduce_sum(left * left) / (weights[index] + L2_PENALTY)
            gains[index] += reduce_sum(right * right) / (right_weight + L2_PENALTY)


@kernel
def _compute_split_gains(
    chunk: int,
    bins: np.ndarray,
    residuals: np.ndarray,
    row_nodes: np.ndarray,
    histograms: np.ndarray,
    weights: np.ndarray,
    gains: np.ndarray,
) -> None:
    for start in range(chunk * _FEATURE_BLOCK_SIZE, len(bins), len(weights) * _FEATURE_BLOCK_SIZE):
        _accumulate_histograms(bins[start:], residuals, row_nodes, histograms[chunk])
        for feature in range(_FEATURE_BLOCK_SIZE):
            for node in range(len(gains)):
                histogram = histograms[chunk, feature, node]
                _write_gains(histogram, weights[chunk], gains[node, start + feature])


def fit_tree(
    bins: np.ndarray,
    num_bins: int,
    residual: np.ndarray,
    depth: int,
    weight: np.ndarray | float = 1,
) -> tuple[np.ndarray, ...]:
    """Fit a tree of depth `depth` to `residual`, and return each internal node's feature and bin.

    `bins` is uint8 [features, rows], with values below `num_bins`. A row goes to the left child if
    its bin is at most the node's bin. A leaf predicts its sum of `residual` over that of `weight`.
    """
    (num_features, num_rows), num_outputs = bins.shape, residual.shape[1]
    bins = np.pad(bins, [(0, -num_features % _FEATURE_BLOCK_SIZE), (0, 0)])
    bins, width = np.ascontiguousarray(bins), (num_outputs // LANES + 1) * LANES
    terms = np.zeros((num_rows, width), np.float32)
    terms[:, :num_outputs], terms[:, -1] = residual, weight
    row_nodes, splits, num_chunks = np.zeros(num_rows, np.int64), [], count_chunks(bins.size, 1)
    for num_nodes in 2 ** np.arange(depth):
        gains = np.empty((num_nodes, len(bins), num_bins), np.float32)
        shape = num_chunks, _FEATURE_BLOCK_SIZE, num_nodes, num_bins, width
        scratch = np.empty(shape, np.float32), np.empty((num_chunks, num_bins))
        _compute_split_gains(num_chunks, bins, terms, row_nodes, *scratch, gains)
        best = gains[:, :num_features, :-1].reshape(num_nodes, -1).argmax(1)
        splits.append(np.divmod(best, num_bins - 1))
        _descend_level(num_chunks, num_chunks, bins, *splits[-1], row_nodes)
    return tuple(map(np.concatenate, zip(*splits, strict=True)))


@kernel
def _descend_level(
    chunk: int,
    num_chunks: int,
    bins: np.ndarray,
    features: np.ndarray,
    split_bins: np.ndarray,
    row_nodes: np.ndarray,
) -> None:
    """Move each row from its node, which is numbered within its level, to a child."""
    start, stop = get_chunk_range(chunk, num_chunks, len(row_nodes))
    nodes = row_nodes[start:stop]
    for row in range(len(nodes)):
        node = nodes[row]
        value = load_scalar(bins, load_scalar(features, node) * bins.shape[1] + start + row)
        nodes[row] = 2 * node + (value > load_scalar(split_bins, node))


def find_binned_leaves(
    bins: np.ndarray, features: np.ndarray, split_bins: np.ndarray
) -> np.ndarray:
    """Return each row's leaf in one tree from `fit_tree`, reading only the features it uses."""
    row_nodes, num_chunks = np.zeros(bins.shape[1], np.int64), count_chunks(bins.shape[1], 1)
    for level in range(len(features).bit_length()):
        nodes = slice(2**level - 1, 2 ** (level + 1) - 1)
        _descend_level(num_chunks, num_chunks, bins, features[nodes], split_bins[nodes], row_nodes)
    return row_nodes


@kernel
def _find_leaves(
    chunk: int,
    num_chunks: int,
    x: np.ndarray,
    features: np.ndarray,
    thresholds: np.ndarray,
    out: np.ndarray,
) -> None:
    chunk_start, chunk_stop = get_chunk_range(chunk, num_chunks, len(x))
    width = x.shape[1]
    num_internal_nodes = features.shape[1]
    for start in range(chunk_start, chunk_stop, _ROW_BLOCK_SIZE):
        for tree in range(len(features)):
            nodes = out[tree, start : min(start + _ROW_BLOCK_SIZE, chunk_stop)]
            tree_offset = tree * num_internal_nodes
            nodes[:] = 0
            while nodes[0] < num_internal_nodes:
                for row in range(len(nodes)):
                    offset = tree_offset + nodes[row]
                    value = load_scalar(x, (start + row) * width + load_scalar(features, offset))
                    nodes[row] = 2 * nodes[row] + 1 + (value > load_scalar(thresholds, offset))
            for row in range(len(nodes)):
                nodes[row] -= num_internal_nodes


def find_leaves(x: np.ndarray, features: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Return the leaf index of each row of `x` in each tree, as [trees, rows].

    A row goes to the right child if its value exceeds the node's threshold.
    """
    is_complete = features.shape == thresholds.shape and (features.shape[1] + 1).bit_count() == 1
    if not (is_complete and 0 <= features.min() <= features.max() < x.shape[1]):
        raise ValueError(
            f"The trees must be complete, with feature indices from 0 to {x.shape[1] - 1}."
        )
    out = np.empty((len(features), len(x)), np.int64)
    x, thresholds = (np.ascontiguousarray(array, np.float32) for array in (x, thresholds))
    num_chunks = count_chunks(4 * out.size)
    _find_leaves(
        num_chunks, num_chunks, x, np.ascontiguousarray(features, np.int64), thresholds, out
    )
    return out
