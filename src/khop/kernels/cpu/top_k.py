"""The k highest scores of each row."""

import numpy as np

from khop.kernels.cpu.compiler.launch import count_chunks, get_chunk_range, inline_function, kernel
from khop.kernels.cpu.compiler.memory_access import load_scalar

# The number of scores per vectorized comparison. Most blocks have no score above the threshold.
_BLOCK_SIZE = 128


@inline_function
def _replace_heap_root(scores: np.ndarray, indices: np.ndarray, score: float, index: int) -> None:
    """Replace the root of the min-heap (`scores`, `indices`) with (`score`, `index`).

    Among equal scores, the entry with the highest index is closest to the root.
    """
    parent = 0
    while 2 * parent + 1 < len(scores):
        child = 2 * parent + 1
        if child + 1 < len(scores):
            is_tied = scores[child + 1] == scores[child] and indices[child + 1] > indices[child]
            if scores[child + 1] < scores[child] or is_tied:
                child += 1
        if scores[child] >= score:
            break
        scores[parent], indices[parent] = scores[child], indices[child]
        parent = child
    scores[parent], indices[parent] = score, index


@kernel
def _select_top_k(
    chunk: int, num_chunks: int, matrix: np.ndarray, scores: np.ndarray, indices: np.ndarray
) -> None:
    chunk_start, chunk_stop = get_chunk_range(chunk, num_chunks, len(matrix))
    for row in range(chunk_start, chunk_stop):
        values, heap = matrix[row], scores[row]
        for start in range(0, len(values), _BLOCK_SIZE):
            threshold, has_candidate = heap[0], start + _BLOCK_SIZE > len(values)
            if not has_candidate:
                for column in range(_BLOCK_SIZE):
                    has_candidate |= load_scalar(values, start + column) > threshold
            for column in range(
                start, min(start + _BLOCK_SIZE, len(values)) if has_candidate else 0
            ):
                if values[column] > heap[0]:
                    _replace_heap_root(heap, indices[row], values[column], column)


def select_top_k(matrix: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the `k` highest scores of each row, descending and padded with -∞, and their columns.

    Ties go to the lower column index.
    """
    scores = np.full((len(matrix), k), -np.inf, np.float32)
    indices, num_chunks = np.zeros(scores.shape, np.int64), count_chunks(matrix.size // 16)
    _select_top_k(num_chunks, num_chunks, np.ascontiguousarray(matrix, np.float32), scores, indices)
    order = np.lexsort((indices, -scores))
    return np.take_along_axis(scores, order, 1), np.take_along_axis(indices, order, 1)
