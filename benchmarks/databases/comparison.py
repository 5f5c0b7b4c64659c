"""`khop fit rows` against RelBench's recipe and Kumo: python -m benchmarks.databases.comparison

Each library goes from Parquet files to test predictions in a fresh process, with its defaults.
The other libraries get huge pages, which make PyTorch's allocator faster. One that reaches
--timeout is stopped: it has no score, and its time is a lower bound.
"""

import argparse
import re
from collections.abc import Iterator
from itertools import product

from benchmarks.databases.accuracy import score_forecast
from benchmarks.databases.forecasts import FORECASTS
from benchmarks.environments import install_environment
from benchmarks.measure import print_table, run_command

TASKS = ["f1-dnf", "f1-top3", "f1-position", "cdnow-buys", "cdnow-spend"]
LIBRARIES = ["relbench", "kumo"]
TIMEOUT_MESSAGE = "ended with status 124"  # The exit status of coreutils' `timeout`.


def run_library(library: str, task: str, seed: int, timeout: int) -> tuple[float, float | None]:
    """Return the seconds that count against `library`, and its score, or None after a timeout."""
    script = install_environment(library), "-m", f"benchmarks.databases.{library}_script"
    try:
        usage = run_command("timeout", timeout, *script, task, seed, THP_MEM_ALLOC_ENABLE="1")
        seconds, output = usage.seconds, usage.output
        score = float(re.findall(r"Test score: (\S+)", output)[-1])
    except RuntimeError as error:
        if TIMEOUT_MESSAGE not in str(error):
            raise
        seconds, output, score = timeout, str(error), None
    return seconds - sum(map(float, re.findall(r"Excluded seconds: (\S+)", output))), score


def compare_libraries(task: str, seed: int, libraries: list[str], timeout: int) -> Iterator[list]:
    run, metric = score_forecast(FORECASTS[task], seed, "test"), FORECASTS[task].metric
    yield [task, seed, "khop", f"{metric} {run.score:.4f}", f"{run.usage.seconds:.1f} s", ""]
    for library in libraries:
        seconds, score = run_library(library, task, seed, timeout)
        bound, text = ("> ", "timeout") if score is None else ("", f"{metric} {score:.4f}")
        ratio = seconds / run.usage.seconds
        yield [task, seed, library, text, f"{bound}{seconds:.1f} s", f"{bound}{ratio:.1f}×"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=LIBRARIES)
    parser.add_argument("--timeout", type=int, default=0, help="seconds per run; default: none")
    arguments = parser.parse_args()
    print_table(
        "Whole command",
        ["Task", "Seed", "Library", "Test score", "Time", "khop's speed-up (target ≥ 3×)"],
        (
            row
            for task, seed in product(arguments.tasks, arguments.seeds)
            for row in compare_libraries(task, seed, arguments.libraries, arguments.timeout)
        ),
    )


if __name__ == "__main__":
    main()
