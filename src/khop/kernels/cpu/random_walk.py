"""Random walks. node2vec's bias uses rejection sampling, which needs no per-edge alias tables."""

from typing import NamedTuple

import numpy as np

from khop.kernels.cpu.compiler.launch import count_chunks, get_chunk_range, inline_function, kernel
from khop.kernels.cpu.random_numbers import bisect_right, draw_uniform, hash_counter

_MIN_TRIALS = 16


class WalkAdjacency(NamedTuple):
    """Each node's outgoing edges in CSR form, sorted by target."""

    indptr: np.ndarray  # int64
    indices: np.ndarray  # int32
    # float64: the cumulative sum of each node's edge weights, or empty if all weights are equal.
    cumulative_weights: np.ndarray


class Node2VecBias(NamedTuple):
    """Acceptance probabilities, by the next node's distance from the previous node."""

    distance_0: float
    distance_1: float
    distance_2: float


@inline_function
def _get_bias(adjacency: WalkAdjacency, bias: Node2VecBias, previous_node: int, node: int) -> float:
    if node == previous_node:
        return bias.distance_0
    if bias.distance_1 == bias.distance_2:
        return bias.distance_2
    start, stop = adjacency.indptr[previous_node], adjacency.indptr[previous_node + 1]
    position = bisect_right(adjacency.indices, start, stop, node)
    return (
        bias.distance_1
        if position > start and adjacency.indices[position - 1] == node
        else bias.distance_2
    )


@inline_function
def _sample_next_node(
    adjacency: WalkAdjacency, bias: Node2VecBias, previous_node: int, node: int, key: np.uint64
) -> int:
    start, stop = adjacency.indptr[node], adjacency.indptr[node + 1]
    # The trial limit keeps the cost of rejection sampling close to one pass over the edges.
    num_trials = max(_MIN_TRIALS, stop - start)
    for trial in range(num_trials):
        if adjacency.cumulative_weights.size:
            threshold = draw_uniform(key, 2 * trial) * adjacency.cumulative_weights[stop - 1]
            edge = bisect_right(adjacency.cumulative_weights, start, stop - 1, threshold)
        else:
            edge = start + int(draw_uniform(key, 2 * trial) * (stop - start))
        candidate = adjacency.indices[edge]
        if previous_node < 0 or draw_uniform(key, 2 * trial + 1) < _get_bias(
            adjacency, bias, previous_node, candidate
        ):
            return candidate
    # Every trial was rejected, so use weighted reservoir sampling over all the edges.
    total_weight = previous_sum = 0.0
    for edge in range(start, stop):
        cumulative_sum = (
            adjacency.cumulative_weights[edge]
            if adjacency.cumulative_weights.size
            else previous_sum + 1
        )
        weight = (cumulative_sum - previous_sum) * _get_bias(
            adjacency, bias, previous_node, adjacency.indices[edge]
        )
        total_weight, previous_sum = total_weight + weight, cumulative_sum
        if draw_uniform(key, 2 * num_trials + edge - start) * total_weight < weight:
            candidate = adjacency.indices[edge]
    return candidate


@kernel
def _sample_walks(
    chunk: int,
    num_chunks: int,
    adjacency: WalkAdjacency,
    bias: Node2VecBias,
    seed: int,
    walks: np.ndarray,
) -> None:
    chunk_start, chunk_stop = get_chunk_range(chunk, num_chunks, len(walks))
    length = walks.shape[1]
    # All walks take each step together, so that their cache misses overlap.
    for step in range(1, length):
        for row in range(chunk_start, chunk_stop):
            node = walks[row, step - 1]
            if node >= 0 and adjacency.indptr[node] < adjacency.indptr[node + 1]:
                previous_node = walks[row, step - 2] if step > 1 else np.int32(-1)
                key = hash_counter(seed, row * length + step)
                walks[row, step] = _sample_next_node(adjacency, bias, previous_node, node, key)


def sample_walks(
    adjacency: WalkAdjacency, bias: Node2VecBias, starts: np.ndarray, length: int, seed: int
) -> np.ndarray:
    """Return [len(starts), length] nodes, padded with -1 after a node without out-edges."""
    walks = np.full((len(starts), length), -1, np.int32)
    walks[:, 0] = starts
    num_chunks = max(count_chunks(8 * walks.size), len(starts) // 256)
    _sample_walks(num_chunks, num_chunks, adjacency, bias, seed, walks)
    return walks
