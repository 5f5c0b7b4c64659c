"""python -m benchmarks.end_to_end [tiny] [real] [large] [tables] [nodes] [embed] [links] [graphs]

A method is timed in a warm process, and a command in a fresh one. PyG's command time is the sum of
its step, its imports and, for a fit, saving the model.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.end_to_end.inputs import prepare_files
from benchmarks.end_to_end.khop_steps import build_commands
from benchmarks.environments import KHOP_ENVIRONMENT, PYG_TUNED, Environment
from benchmarks.measure import format_time, parse_names, print_table

INPUTS = "tiny", "real", "large"
GROUPS = {
    "tables": ["read", "inspect", "prepare"],
    "nodes": ["fit_nodes", "save_nodes", "predict_nodes", "explain"],
    "embed": ["embed"],
    "links": ["fit_links", "save_links", "load_links", "top_k", "score_pairs"],
    "graphs": ["fit_graphs", "save_graphs", "predict_graphs"],
}


def measure_min_seconds(environment: Environment, *arguments: object) -> float:
    times = [environment.run_python(*arguments).seconds]
    while sum(times) < 4 and len(times) < 3:
        times.append(environment.run_python(*arguments).seconds)
    return min(times)


def build_import_script(module: str) -> str:
    """Return a script that imports `module` without garbage collection or cleanup at exit."""
    return f"import gc, os; gc.disable(); import {module}; os._exit(0)"


def measure_methods(
    environment: Environment, name: str, directory: str, steps: list[str]
) -> dict[str, float]:
    usage = environment.run_python(
        "-m", "benchmarks.end_to_end.worker", environment.library, name, directory, *steps
    )
    return json.loads(usage.output.splitlines()[-1])


def format_comparison(khop_result: float, pyg_result: float) -> list[str]:
    return [format_time(khop_result), format_time(pyg_result), f"{pyg_result / khop_result:.1f}×"]


def measure_rows(name: str, steps: list[str], import_seconds: float) -> Iterator[list[str]]:
    with TemporaryDirectory() as directory, TemporaryDirectory() as pyg_directory:
        commands = build_commands(prepare_files(name), Path(directory))
        khop_result = measure_methods(KHOP_ENVIRONMENT, name, directory, steps)
        pyg_result = measure_methods(PYG_TUNED, name, pyg_directory, steps)
        for step in steps:
            row = [
                step.replace("_", " "),
                name,
                *format_comparison(khop_result[step], pyg_result[step]),
            ]
            if step in commands:
                save_seconds = pyg_result[step.replace("fit", "save")] if "fit" in step else 0
                command_seconds = measure_min_seconds(
                    KHOP_ENVIRONMENT, "-m", "khop", *commands[step].split()
                )
                row += format_comparison(
                    command_seconds, import_seconds + pyg_result[step] + save_seconds
                )
            yield row


if __name__ == "__main__":
    selected = parse_names(__doc__, [*INPUTS, *GROUPS])
    names = [name for name in INPUTS if name in selected] or INPUTS
    groups = [steps for name, steps in GROUPS.items() if name in selected] or GROUPS.values()
    import_seconds = measure_min_seconds(
        PYG_TUNED, "-c", build_import_script("benchmarks.end_to_end.pyg_steps")
    )
    startup_seconds = {
        "khop --help (target: 0.3 s)": measure_min_seconds(
            KHOP_ENVIRONMENT, "-m", "khop", "--help"
        ),
        "import torch (a tiny prediction may take 1 s more)": measure_min_seconds(
            KHOP_ENVIRONMENT, "-c", build_import_script("torch")
        ),
        "import pandas and PyG": import_seconds,
    }
    print_table(
        "Startup",
        ["Command", "Time"],
        ([command, format_time(seconds)] for command, seconds in startup_seconds.items()),
    )
    header = ["Step", "Input", "Method", "PyG", "Speed-up", "Command", "PyG", "Speed-up"]
    rows = (
        row
        for name in names
        for steps in groups
        for row in measure_rows(name, steps, import_seconds)
    )
    print_table("Every step (target: 2×)", header, rows)
