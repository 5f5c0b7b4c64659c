"""An open-addressing hash table from ids to indices, in an array that can be memory-mapped.

An id is represented by a 96-bit hash. Among a billion ids, the probability of a collision is 10⁻¹¹.
Saved stores and models contain these hashes, so the hash function must not change.
"""

import numpy as np

from khop.kernels.cpu.compiler.launch import count_chunks, get_chunk_range, kernel
from khop.kernels.cpu.compiler.memory_access import prefetch
from khop.kernels.cpu.compiler.vector import zeros
from khop.kernels.cpu.random_numbers import hash_counter

_PREFETCH_DISTANCE = 16
_LOW_MASK = (1 << 32) - 1


@kernel
def _hash_strings(
    chunk: int, num_chunks: int, text: np.ndarray, offsets: np.ndarray, out: np.ndarray
) -> None:
    chunk_start, chunk_stop = get_chunk_range(chunk, num_chunks, len(out))
    for row in range(chunk_start, chunk_stop):
        start, stop = offsets[row], offsets[row + 1]
        first_hash, second_hash = hash_counter(1, stop - start), hash_counter(2, stop - start)
        for word_start in range(start, stop, 8):
            word = np.uint64(0)
            for byte in range(word_start, min(word_start + 8, stop)):
                word = word << np.uint64(8) | np.uint64(text[byte])
            first_hash, second_hash = (
                hash_counter(first_hash ^ word, 1),
                hash_counter(second_hash + word, 2),
            )
        out[row, 0], out[row, 1] = np.int64(first_hash), np.int64(second_hash) & ~_LOW_MASK


def hash_strings(text: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Hash the byte strings `text[offsets[i] : offsets[i + 1]]` to int64 [ids, 2].

    The low 32 bits of the second column are 0.
    """
    out = np.empty((len(offsets) - 1, 2), np.int64)
    num_chunks = count_chunks(8 * len(out))
    _hash_strings(num_chunks, num_chunks, text, offsets, out)
    return out


@kernel
def _probe_table(
    chunk: int, num_chunks: int, table: np.ndarray, keys: np.ndarray, num_keys: int, out: np.ndarray
) -> None:
    chunk_start, chunk_stop = get_chunk_range(chunk, num_chunks, len(keys))
    mask, words = len(table) - 1, table.view(np.float64)
    for row in range(chunk_start, chunk_stop):
        prefetch(
            zeros(words, 1),
            words,
            2 * (keys[min(row + _PREFETCH_DISTANCE, chunk_stop - 1), 0] & mask),
        )
        first_hash, second_hash = keys[row, 0], keys[row, 1]
        out[row] = -1
        for probe in range(len(table)):
            slot = (first_hash + probe) & mask
            stored_index = table[slot, 1] & _LOW_MASK
            if not stored_index:
                if num_keys >= 0:
                    out[row], num_keys = num_keys, num_keys + 1
                    table[slot, 0], table[slot, 1] = first_hash, second_hash | num_keys
                break
            if table[slot, 0] == first_hash and table[slot, 1] - stored_index == second_hash:
                out[row] = stored_index - 1
                break


def probe_table(table: np.ndarray, keys: np.ndarray, num_keys: int = -1) -> np.ndarray:
    """Return the index of each of `keys` in `table`, or -1 if the key is absent.

    If `num_keys` is not negative, it is the number of keys in `table`, and absent keys are inserted
    with consecutive indices starting at `num_keys`. `table` is int64 [capacity, 2] and initialized
    to zeros, where the capacity is a power of 2.
    """
    out = np.empty(len(keys), np.int32)
    num_chunks = count_chunks(8 * len(keys)) if num_keys < 0 else 1
    _probe_table(num_chunks, num_chunks, table, keys, num_keys, out)
    return out
