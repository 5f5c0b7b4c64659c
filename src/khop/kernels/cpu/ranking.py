"""Ranks among all candidates, for a batch of queries."""

import numpy as np

from khop.kernels.cpu.compiler.launch import count_chunks, get_chunk_range, kernel
from khop.kernels.cpu.compiler.memory_access import load_scalar


@kernel
def _count_not_below(
    chunk: int,
    num_chunks: int,
    matrix: np.ndarray,
    rows: np.ndarray,
    thresholds: np.ndarray,
    out: np.ndarray,
) -> None:
    chunk_start, chunk_stop = get_chunk_range(chunk, num_chunks, len(rows))
    for index in range(chunk_start, chunk_stop):
        scores, threshold, count = matrix[rows[index]], thresholds[index], np.int32(0)
        for column in range(len(scores)):
            count = np.int32(count + (not load_scalar(scores, column) < threshold))
        out[index] = count


def count_not_below(matrix: np.ndarray, rows: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Return, for each i, how many scores in `matrix[rows[i]]` are not below `thresholds[i]`."""
    out, num_chunks = np.empty(len(rows), np.int64), count_chunks(len(rows) * matrix.shape[1] // 16)
    _count_not_below(num_chunks, num_chunks, matrix, rows, thresholds, out)
    return out
