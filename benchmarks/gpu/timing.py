"""Timing work on a GPU, and loading the benchmark graphs onto it."""

import time
from collections.abc import Callable
from statistics import median

import numpy as np
import torch
from torch import Tensor

from benchmarks.graphs import prepare_graph
from benchmarks.libraries import Edges

ROUNDS, SECONDS_PER_ROUND = 7, 0.05


def measure_seconds(function: Callable[[], object]) -> float:
    """Return the median wall time of `function`, including host overhead."""

    def time_calls(call_count: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(call_count):
            function()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / call_count

    function()
    call_count = 1 + int(SECONDS_PER_ROUND / time_calls(2))
    return median(time_calls(call_count) for _ in range(ROUNDS))


def measure_device_seconds(function: Callable[[], object]) -> float:
    """Return the device time of `function`, measured by replaying it as a CUDA graph."""
    from khop.training.cuda_graph import CudaGraphStep

    return measure_seconds(CudaGraphStep(lambda: [function() for _ in range(5)][-1])) / 5


def load_graph(name: str) -> tuple[Edges, Tensor, Tensor]:
    arrays = {key: torch.from_numpy(x).cuda() for key, x in np.load(prepare_graph(name)).items()}
    x, y = arrays.pop("x"), arrays.pop("y")
    return Edges(**arrays, num_nodes=len(x)), x, y
