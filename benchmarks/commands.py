"""Suites that time `khop fit nodes` as a subprocess, from CSV files to predictions."""

from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.environments import KHOP_ENVIRONMENT, PYG_TUNED, Environment
from benchmarks.graphs import CASES, DROPOUT, find_tables
from benchmarks.measure import (
    COMPILE_MESSAGE,
    DATA,
    KHOP_COMMAND,
    Usage,
    format_time,
    print_table,
    run_command,
)
from benchmarks.selection import Selection
from benchmarks.steps import Comparison

EPOCHS = {"cora": 200, "tolokers": 100}
TARGET_SPEEDUPS = {"cora": 2, "tolokers": 4}
LR, WEIGHT_DECAY = 0.01, 5e-4


def build_fit_arguments(graph: str, output_path: Path, **options: object) -> list[str]:
    edges, nodes = find_tables(DATA / graph)
    options |= {"edges": edges, "nodes": nodes, "label": "label", "out": output_path}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    return ["fit", "nodes", "--force", *flags]


def measure_fit(environment: Environment, model: str, graph: str) -> Usage:
    widths, epochs = CASES[graph].widths, EPOCHS[graph]
    with TemporaryDirectory() as directory:
        output_path = Path(directory, "out")
        if environment != KHOP_ENVIRONMENT:
            settings = model, epochs, LR, WEIGHT_DECAY, *widths
            return environment.run_python(
                "-m", "benchmarks.pyg_script", *find_tables(DATA / graph), output_path, *settings
            )
        architecture_options = {
            "model": model,
            "hidden": widths[1],
            "depth": len(widths) - 1,
            "dropout": DROPOUT,
        }
        training_options = {"epochs": epochs, "lr": LR, "weight_decay": WEIGHT_DECAY}
        return environment.run_python(
            "-m",
            "khop",
            *build_fit_arguments(graph, output_path, **architecture_options, **training_options),
        )


def select_public_graphs(selection: Selection) -> list[str]:
    return [graph for graph in selection.select_graphs(list(EPOCHS)) if graph in EPOCHS]


def report_end_to_end_time(selection: Selection) -> None:
    """Compare the time and peak memory of `khop fit nodes` with those of `pyg_script.py`."""
    environments = [
        environment
        for environment in selection.select_environments([KHOP_ENVIRONMENT, PYG_TUNED])
        if environment.library != "dgl"
    ]

    def measure_row(model: str, graph: str) -> list[str]:
        row = Comparison(
            model,
            graph,
            {environment: measure_fit(environment, model, graph) for environment in environments},
        )
        return [*row.format_row(), f"≥ {TARGET_SPEEDUPS[graph]}×"]

    if pairs := list(
        product(selection.select_models(["gcn", "sage"]), select_public_graphs(selection))
    ):
        header = [
            "Model",
            "Graph",
            *map(str, environments),
            "Speed-up",
            "Memory",
            "Target speed-up",
        ]
        print_table("Whole command", header, (measure_row(*pair) for pair in pairs))


def report_first_run(selection: Selection) -> None:
    """Time the default model with an empty kernel cache, and again with another hidden size."""

    def measure_row(graph: str) -> list[str]:
        with TemporaryDirectory() as directory:
            cache, output_path = Path(directory, "cache"), Path(directory, "out")

            def fit_with_width(hidden: int) -> tuple[Usage, set[Path]]:
                arguments = build_fit_arguments(graph, output_path, hidden=hidden, epochs=5)
                usage = run_command(*KHOP_COMMAND, *arguments, NUMBA_CACHE_DIR=str(cache))
                return usage, set(cache.rglob("*.nbc"))

            (first_usage, compiled), (second_usage, compiled_after_second) = (
                fit_with_width(64),
                fit_with_width(44),
            )
        times = map(
            format_time,
            (first_usage.seconds, second_usage.seconds, first_usage.seconds - second_usage.seconds),
        )
        logged = "yes" if COMPILE_MESSAGE in first_usage.output else "no"
        return [
            graph,
            *times,
            logged,
            f"{len(compiled)}, then {len(compiled_after_second - compiled)}",
        ]

    graphs = select_public_graphs(selection)
    if graphs and KHOP_ENVIRONMENT in selection.select_environments([KHOP_ENVIRONMENT]):
        header = [
            "Graph",
            "First run",
            "Second run",
            "Difference (target < 20 s)",
            "Compilation logged",
        ]
        print_table(
            "First run", [*header, "Kernels compiled (target: then 0)"], map(measure_row, graphs)
        )
