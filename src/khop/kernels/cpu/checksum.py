"""A checksum that runs at memory bandwidth, to detect that an array was modified."""

import numpy as np

from khop.kernels.cpu.compiler.launch import count_chunks, get_chunk_range, kernel

_SALT_INCREMENT = np.uint64(0x9E3779B97F4A7C15)
_HALF_BITS = np.uint64(32)
_LOW_MASK = np.uint64(0xFFFFFFFF)


@kernel
def _sum_hashed_words(chunk: int, num_chunks: int, words: np.ndarray, sums: np.ndarray) -> None:
    chunk_start, chunk_stop = get_chunk_range(chunk, num_chunks, words.size)
    result, salt = np.uint64(0), np.uint64(chunk_start) * _SALT_INCREMENT
    for index in range(np.uint64(chunk_start), np.uint64(chunk_stop)):
        # This is XXH3's accumulation step. The salt depends on the index, so swapping two words
        # changes the sum.
        salt += _SALT_INCREMENT
        mixed = words[index] ^ salt ^ (salt >> np.uint64(29))
        result += (mixed & _LOW_MASK) * (mixed >> _HALF_BITS) + words[index]
    sums[chunk] = result


def compute_checksum(values: np.ndarray) -> tuple[int, bytes]:
    """Return the checksum of the 64-bit words of a contiguous array, and its trailing bytes."""
    raw_bytes = values.reshape(-1).view(np.uint8)
    num_word_bytes = raw_bytes.size - raw_bytes.size % 8
    words = raw_bytes[:num_word_bytes].view(np.uint64)
    sums = np.zeros(count_chunks(words.size // 4, 2), np.uint64)
    _sum_hashed_words(len(sums), len(sums), words, sums)
    return int(sums.sum()), raw_bytes[num_word_bytes:].tobytes()
