"""Counter-based random numbers, and the binary search for sampling from cumulative weights."""

import numpy as np

from khop.kernels.cpu.compiler.launch import inline_function


@inline_function
def hash_counter(seed: int, counter: int) -> np.uint64:
    """Hash `seed` and `counter` with SplitMix64."""
    z = np.uint64(seed) + np.uint64(counter) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@inline_function
def draw_uniform(key: np.uint64, counter: int) -> float:
    """Return a uniform random number in [0, 1)."""
    return np.int64(hash_counter(key, counter) >> np.uint64(11)) * 2.0**-53


@inline_function
def bisect_right(values: np.ndarray, low: int, high: int, value: float) -> int:
    """Return the first index in [low, high) whose element exceeds `value`, or `high`."""
    while low < high:
        middle = (low + high) // 2
        if values[middle] > value:
            high = middle
        else:
            low = middle + 1
    return low
