"""Hashes that are stable across processes and releases."""

import numpy as np


def hash_int64(keys: np.ndarray) -> np.ndarray:
    """Return a bijective hash of the 64-bit integers `keys`, using SplitMix64's multipliers."""
    hashes = keys.astype(np.uint64)
    for multiplier in 0xBF58476D1CE4E5B9, 0x94D049BB133111EB:
        hashes *= np.uint64(multiplier)
        hashes ^= hashes >> np.uint64(31)
    return hashes


def hash_with_seed(keys: np.ndarray, seed: int) -> np.ndarray:
    """Return a hash of `keys` whose order is a different random permutation for each `seed`."""
    return hash_int64(hash_int64(keys) + hash_int64(np.array([seed + 1], np.uint64)))
