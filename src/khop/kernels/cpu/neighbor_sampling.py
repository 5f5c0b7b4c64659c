"""Neighbor sampling, and relabeling of the sampled nodes.

Each kernel runs on the calling thread, so that several batches can be sampled concurrently.
"""

import math
from typing import NamedTuple

import numpy as np

from khop.kernels.cpu.compiler.launch import inline_function, kernel
from khop.kernels.cpu.compiler.memory_access import load_scalar
from khop.kernels.cpu.random_numbers import bisect_right, draw_uniform, hash_counter

MAX_FLOYD_FANOUT = 64  # Floyd's algorithm takes quadratic time in the fanout in the worst case.
# A direct-address table is faster than hashing up to this many slots per key.
_MAX_DIRECT_TABLE_RATIO = 8


class EdgeRanges(NamedTuple):
    """Nodes, and the range of each one's edges in a CSR matrix."""

    nodes: np.ndarray  # All three arrays are int64.
    starts: np.ndarray
    stops: np.ndarray


class SampledEdges(NamedTuple):
    indptr: np.ndarray  # Node i has the sampled edges from indptr[i] to indptr[i + 1].
    positions: np.ndarray
    inverse_probabilities: np.ndarray  # 1 / each edge's inclusion probability.
    sources: np.ndarray


@inline_function
def _sample_floyd(
    start: int, degree: int, num_samples: int, key: np.uint64, offset: int, out: SampledEdges
) -> None:
    positions, inverse_probabilities, bloom_filter = (
        out.positions[offset:],
        out.inverse_probabilities[offset:],
        0,
    )
    for i in range(num_samples):
        upper = degree - num_samples + i
        position = int(draw_uniform(key, i) * (upper + 1))
        if bloom_filter >> (position & 63) & 1:  # `position` may already be sampled.
            for earlier in range(i):
                if positions[earlier] == start + position:
                    position = upper
        bloom_filter |= 1 << (position & 63)
        positions[i], inverse_probabilities[i] = start + position, degree / num_samples


@inline_function
def _is_excluded(excluded: np.ndarray, low: int, high: int, edge_key: int) -> bool:
    position = bisect_right(excluded, low, high, edge_key)
    return position > low and excluded[position - 1] == edge_key


@inline_function
def _sift_down(priorities: np.ndarray, positions: np.ndarray, parent: int) -> None:
    """Restore the max-heap property of `priorities` below `parent`."""
    while 2 * parent + 1 < priorities.size:
        left, right = 2 * parent + 1, min(2 * parent + 2, priorities.size - 1)
        child = right if priorities[right] > priorities[left] else left
        if priorities[child] <= priorities[parent]:
            break
        priorities[parent], priorities[child] = priorities[child], priorities[parent]
        positions[parent], positions[child] = positions[child], positions[parent]
        parent = child


@kernel
def _sample_edges(
    _: int,
    ranges: EdgeRanges,
    fanout: int,
    seed: int,
    sources: np.ndarray,
    weights: np.ndarray,
    excluded: np.ndarray,
    priorities: np.ndarray,
    out: SampledEdges,
) -> None:
    offset = 0
    for row in range(ranges.nodes.size):
        node, start, stop = ranges.nodes[row], ranges.starts[row], ranges.stops[row]
        low = bisect_right(excluded, 0, excluded.size, (node << 32) - 1)
        high = bisect_right(excluded, low, excluded.size, (node + 1 << 32) - 1)
        key, num_samples = hash_counter(seed, node), min(fanout, stop - start)
        if not num_samples or (low == high and num_samples == stop - start):
            positions, inverse_probabilities = (
                out.positions[offset:],
                out.inverse_probabilities[offset:],
            )
            for i in range(num_samples):
                positions[i], inverse_probabilities[i] = start + i, 1
        elif low == high and num_samples <= MAX_FLOYD_FANOUT and not weights.size:
            _sample_floyd(start, stop - start, num_samples, key, offset, out)
        else:
            # Bottom-k sampling: keep the edges with the smallest exponential priorities.
            # The smallest rejected priority gives the inclusion probabilities
            # (Cohen & Kaplan, 2007).
            positions = out.positions[offset:]
            heap = priorities[:num_samples]
            num_candidates = 0
            threshold = np.inf
            for position in range(start, stop):
                if _is_excluded(excluded, low, high, node << 32 | sources[position]):
                    continue
                priority = -math.log(draw_uniform(key, position - start))
                priority /= weights[position] if weights.size else 1
                if num_candidates < num_samples:
                    positions[num_candidates], heap[num_candidates] = position, priority
                else:
                    if num_candidates == num_samples:
                        for parent in range(num_samples // 2 - 1, -1, -1):
                            _sift_down(heap, positions, parent)
                    threshold = min(threshold, max(priority, heap[0]))
                    if priority < heap[0]:
                        positions[0], heap[0] = position, priority
                        _sift_down(heap, positions, np.int64(0))
                num_candidates += 1
            num_samples = min(num_samples, num_candidates)
            for index in range(offset, offset + num_samples):
                if not weights.size:
                    out.inverse_probabilities[index] = num_candidates / num_samples
                elif threshold < np.inf:
                    out.inverse_probabilities[index] = -1 / math.expm1(
                        -weights[out.positions[index]] * threshold
                    )
                else:
                    out.inverse_probabilities[index] = 1
        offset += num_samples
        out.indptr[row + 1] = offset
    # The sources are loaded in a separate loop, so that the cache misses overlap.
    for edge in range(offset):
        out.sources[edge] = load_scalar(sources, load_scalar(out.positions, edge))


def sample_edges(
    ranges: EdgeRanges,
    fanout: int,
    seed: int,
    sources: np.ndarray,
    weights: np.ndarray | None,
    excluded: np.ndarray,
) -> SampledEdges:
    """Sample up to `fanout` edges of each node without replacement, by `weights` if given.

    `excluded` is sorted, and holds node << 32 | source for each edge that must not be sampled.
    """
    max_edges = int(np.minimum(ranges.stops - ranges.starts, fanout).sum())
    indptr = np.zeros(ranges.nodes.size + 1, np.int64)
    out = SampledEdges(
        indptr, *(np.empty(max_edges, dtype) for dtype in (np.int64, np.float32, np.int32))
    )
    weights = np.empty(0, np.float32) if weights is None else weights
    _sample_edges(
        1, ranges, fanout, seed, sources, weights, excluded, np.empty(min(max_edges, fanout)), out
    )
    return SampledEdges(indptr, *(array[: indptr[-1]] for array in out[1:]))


@kernel
def truncate_ranges(_: int, ranges: EdgeRanges, times: np.ndarray, cutoffs: np.ndarray) -> None:
    """Reduce `ranges.stops` in place to exclude the edges with a time after `cutoffs[row]`.

    `times` must be sorted within each range.
    """
    for row in range(cutoffs.size):
        ranges.stops[row] = bisect_right(times, ranges.starts[row], ranges.stops[row], cutoffs[row])


@kernel
def _relabel_keys(
    _: int,
    keys: np.ndarray,
    is_direct: bool,
    table: np.ndarray,
    unique: np.ndarray,
    out: np.ndarray,
) -> None:
    """Append the unseen `keys` to `unique`, and write the index of each key to `out`.

    `unique[0]` is the number of distinct keys so far, and `unique[1:]` holds those keys.
    """
    num_unique, mask = unique[0], table.size - 1
    for index in range(keys.size):
        slot = key = np.int64(load_scalar(keys, index))
        if not is_direct:
            slot = np.int64(hash_counter(0, key)) & mask
            while load_scalar(table, slot) and load_scalar(unique, load_scalar(table, slot)) != key:
                slot = (slot + 1) & mask
        # Branchless, because a branch here would be mispredicted half the time.
        code = load_scalar(table, slot)
        unique[np.uint64(num_unique + 1)] = key
        num_unique += code == 0
        table[np.uint64(slot)] = code = code + (code == 0) * num_unique
        out[index] = code - 1
    unique[0] = num_unique


def relabel_keys(
    existing_keys: np.ndarray, new_keys: np.ndarray, key_bound: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct keys, and the index of each of `new_keys` among them.

    The distinct keys are ordered by first occurrence, starting with `existing_keys`. All keys must
    be less than `key_bound`. The running time does not depend on `key_bound`.
    """
    num_keys = len(existing_keys) + len(new_keys)
    is_direct = key_bound <= _MAX_DIRECT_TABLE_RATIO * num_keys
    table = np.zeros(key_bound if is_direct else 2 << num_keys.bit_length(), np.int32)
    unique, inverse = np.empty(min(num_keys, key_bound) + 2, np.int64), np.empty(num_keys, np.int32)
    unique[0] = 0
    for keys in existing_keys, new_keys:
        _relabel_keys(1, keys, is_direct, table, unique, inverse)
    return unique[1 : 1 + unique[0]], inverse[: len(new_keys)]
