"""Dropout masks as a hash of (seed, row, column), so that the backward pass can recompute them."""

from typing import Any

import numpy as np

from khop.kernels.cpu.compiler.launch import inline_function
from khop.kernels.cpu.compiler.vector import RANDOM_BITS, hash_lanes, where_greater


@inline_function
def draw_dropout_scales(like: Any, key: np.uint64, column: int, rate: float) -> Any:
    """Return one register of scales: 0 with probability `rate`, else 1 / (1 - rate)."""
    return where_greater(rate * 2**RANDOM_BITS, hash_lanes(like, key, column), 0, 1 / (1 - rate))


@inline_function
def draw_dropout_scale(key: np.uint64, rate: float) -> float:
    """Return one scale: 0 with probability `rate`, else 1 / (1 - rate)."""
    return (
        ((key >> np.uint64(64 - RANDOM_BITS)) >= rate * 2**RANDOM_BITS) / (1 - rate)
        if rate < 1
        else 0.0
    )
