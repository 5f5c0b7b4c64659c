"""Time one model with one library, in that library's environment. Prints a JSON line per result.

python -m benchmarks.worker LIBRARY GRAPH_FILE SECONDS MODEL WIDTH...
"""

import json
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType

import numpy as np
import torch
import torch._dynamo  # Optimisers import it lazily, which must not count as a step's memory.
from torch import Tensor
from torch.nn.functional import cross_entropy

from benchmarks.libraries import Edges

MAX_REPEATS = 20


def read_resident_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure_median_seconds(function: Callable[[], object], budget_seconds: float) -> float:
    """Return the median time of `function`, repeated for `budget_seconds` after one warm-up."""
    function()
    times: list[float] = []
    while not times or (sum(times) < budget_seconds and len(times) < MAX_REPEATS):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def iterate_aggregations(module: ModuleType, edges: Edges, widths: list[int]) -> Iterator[Callable]:
    """Yield one aggregation function per width.

    `widths` must be ascending, so that the process's peak memory is that of the current width.
    """
    graph = module.build_graph(edges, "aggregate")
    for width in widths:
        yield partial(module.aggregate, graph, torch.rand(edges.num_nodes, width))


def create_training_step(
    module: ModuleType,
    edges: Edges,
    model: str,
    widths: list[int],
    x: Tensor,
    y: Tensor,
    compiled: bool = False,
) -> Callable[[], None]:
    graph = module.build_graph(edges, model)
    network = module.build_network(model, widths).to(x.device)
    if compiled:  # Under torch.compile, PyG supports edge_index but not CSR.
        graph, network = module.to_edge_list(graph, model), torch.compile(network, dynamic=False)
    optimizer = torch.optim.Adam(network.parameters())

    def step() -> None:
        optimizer.zero_grad()
        cross_entropy(network(graph, x), y).backward()
        optimizer.step()

    return step


def iterate_timed_functions(
    module: ModuleType, edges: Edges, model: str, widths: list[int], x: Tensor, y: Tensor
) -> Iterator[Callable]:
    if model == "aggregate":
        return iterate_aggregations(module, edges, widths)
    return iter([create_training_step(module, edges, model, widths, x, y)])


def main(library: str, path: str, budget_seconds: str, model: str, *sizes: str) -> None:
    module = import_module(f"benchmarks.libraries.{library}")
    torch.manual_seed(0)
    widths = [int(size) for size in sizes]
    arrays = {name: torch.from_numpy(array) for name, array in np.load(path).items()}
    x, y = arrays.pop("x"), arrays.pop("y")
    edges = Edges(**arrays, num_nodes=len(x))

    # Warm up, so that lazily loaded modules such as Numba's compiler are not measured.
    pair = torch.arange(8) % 2
    warmup_edges = Edges(pair, 1 - pair, torch.arange(8) // 2, num_nodes=2)
    measure_median_seconds(
        next(iterate_timed_functions(module, warmup_edges, model, widths, x[:2], y[:2])), 0
    )

    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak to the current resident size.
    baseline = read_resident_bytes("VmRSS")
    for function in iterate_timed_functions(module, edges, model, widths, x, y):
        seconds = measure_median_seconds(function, float(budget_seconds))
        del function  # Frees this width's input before the next is allocated.
        print(
            json.dumps({"seconds": seconds, "peak_bytes": read_resident_bytes("VmHWM") - baseline})
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
