"""Print the time of each step as JSON.

python -m benchmarks.end_to_end.worker LIBRARY INPUT DIRECTORY STEP...
"""

import json
import sys
import time
from importlib import import_module
from pathlib import Path

from benchmarks.end_to_end.inputs import prepare_files

BUDGET_SECONDS, MAX_REPEATS = 2.0, 5


def measure_min_seconds(step) -> float:
    times: list[float] = []
    while sum(times) < BUDGET_SECONDS and len(times) < MAX_REPEATS:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return min(times)


if __name__ == "__main__":
    library, name, directory, *step_names = sys.argv[1:]
    module = import_module(f"benchmarks.end_to_end.{library}_steps")
    (warmup_directory := Path(directory, "warmup")).mkdir(exist_ok=True)
    warmup_steps = module.Steps(prepare_files("tiny"), warmup_directory)
    steps = module.Steps(prepare_files(name), Path(directory))
    for step in step_names:  # Excludes lazy imports from the timings.
        getattr(warmup_steps, step)()
    print(json.dumps({step: measure_min_seconds(getattr(steps, step)) for step in step_names}))
