"""Compare khop's full-batch training step with PyG's eager and compiled steps.

Each model has a separate process, so that they compile concurrently. A lock serialises timing.
"""

import gc
import multiprocessing
import os
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import torch

from benchmarks.gpu.timing import load_graph, measure_seconds
from benchmarks.graphs import CASES
from benchmarks.libraries import khop, pyg
from benchmarks.measure import format_time
from benchmarks.worker import create_training_step

MODELS = ("gcn", "sage", "gat", "gatv2", "dot")
HEADER = ["Graph", "Model", "khop", "PyG", "PyG compiled", "Speed-up", "khop's peak", "vs PyG"]
THREADS_PER_PROCESS = 3
Step = Callable[[], None]


def measure_steps(graph_names: list[str]) -> Iterator[list[str]]:
    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(len(MODELS), context, _configure_process)
    with context.Manager() as manager, pool:
        barrier, lock = manager.Barrier(len(MODELS)), manager.Lock()
        for name in graph_names:
            yield from pool.map(partial(_measure_case, name, barrier, lock), MODELS)


def _configure_process() -> None:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = str(THREADS_PER_PROCESS)
    torch.set_num_threads(THREADS_PER_PROCESS)
    warnings.simplefilter("ignore", UserWarning)


def _measure_case(name: str, barrier: Any, lock: Any, model: str) -> list[str]:
    try:
        edges, x, y = load_graph(name)
        arguments = edges, model, CASES[name].widths, x, y
        torch.compiler.reset()
        (x[:64].T @ x[:64].requires_grad_()).sum().backward()  # Allocates cuBLAS's workspaces.
        khop_step = _prepare_step(khop, *arguments)
        compiled_step = _prepare_step(pyg, *arguments, compiled=True)
    finally:
        barrier.wait()
    with lock:  # Eager PyG takes too much memory to warm up concurrently.
        steps = khop_step, _prepare_step(pyg, *arguments), compiled_step
        seconds, peaks = zip(*(_measure_step(*step) for step in steps), strict=True)
    speedup, memory_ratio = min(seconds[1:]) / seconds[0], peaks[0] / min(peaks[1:])
    columns = f"{speedup:.2f}×", f"{peaks[0] / 1e6:,.0f} MB", f"{memory_ratio:.2f}×"
    return [name, model, *map(format_time, seconds), *columns]


def _prepare_step(*arguments: Any, **options: Any) -> tuple[Step, int]:
    """Return a warmed-up step, and the bytes of its graph, weights and optimiser state."""
    gc.collect()
    baseline = torch.cuda.memory_allocated()
    (step := create_training_step(*arguments, **options))()
    gc.collect()
    torch.cuda.empty_cache()
    return step, torch.cuda.memory_allocated() - baseline


def _measure_step(step: Step, retained_bytes: int) -> tuple[float, int]:
    """Return the seconds per call of `step`, and its peak memory excluding the inputs."""
    baseline = torch.cuda.memory_allocated() - retained_bytes
    torch.cuda.reset_peak_memory_stats()
    result = measure_seconds(step), torch.cuda.max_memory_allocated() - baseline
    torch.cuda.empty_cache()
    return result
