"""Suites that time a call inside a process: `aggregate` alone, and training steps."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, product
from statistics import geometric_mean

from benchmarks.environments import (
    DGL,
    DGL_TUNED,
    ENVIRONMENTS,
    KHOP_ENVIRONMENT,
    PYG,
    PYG_TUNED,
    Environment,
)
from benchmarks.graphs import CASES, prepare_graph
from benchmarks.measure import Usage, format_usage, print_table
from benchmarks.selection import Selection

AGGREGATE_WIDTHS = (7, 16, 33, 40, 64, 100, 128, 255, 256, 512)
GRAPH_NETWORK_WIDTH = 64  # Wider per-edge features exhaust the memory.
EXCLUDED_FROM_MEANS = {"cora"}  # "cora-sized" has the same dimensions.


@dataclass(frozen=True)
class Comparison:
    model: str
    graph: str
    usage: dict[Environment, Usage | None]  # None means out of memory.

    def compute_ratios(self, references: Sequence[Environment]) -> tuple[float, float] | None:
        """Return khop's speed-up and peak memory ratio, relative to the best of `references`."""
        khop_result = self.usage.get(KHOP_ENVIRONMENT)
        usages = [usage for reference in references if (usage := self.usage.get(reference))]
        if not khop_result or not usages:
            return None
        min_seconds = min(usage.seconds for usage in usages)
        min_peak_bytes = min(usage.peak_bytes for usage in usages)
        return min_seconds / khop_result.seconds, khop_result.peak_bytes / min_peak_bytes

    def format_row(self) -> list[str]:
        usages = [
            format_usage(usage) if usage else "out of memory" for usage in self.usage.values()
        ]
        ratios = [f"{ratio:.2f}×" for ratio in self.compute_ratios(ENVIRONMENTS[1:]) or ()]
        return [self.model, self.graph, *usages, *(ratios or ["", ""])]


@dataclass(frozen=True)
class Suite:
    title: str
    models: tuple[str, ...]
    targets: dict[tuple[Environment, ...], float]  # Minimum geometric mean speed-up.
    min_speedup: float
    memory_target: tuple[str, float] | None = None  # A graph name and its maximum memory ratio.
    graphs: tuple[str, ...] = tuple(CASES)

    def __call__(self, selection: Selection) -> None:
        pairs = list(
            product(selection.select_models(self.models), selection.select_graphs(self.graphs))
        )
        environments = selection.select_environments([KHOP_ENVIRONMENT, *chain(*self.targets)])
        rows: list[Comparison] = []

        def measure_rows() -> Iterator[list[str]]:
            for model, graph in pairs:
                for row in measure_model(model, graph, environments, selection.seconds):
                    rows.append(row)
                    yield row.format_row()

        if pairs:
            header = ["Model", "Graph", *map(str, environments), "Speed-up", "Memory"]
            print_table(self.title, header, measure_rows())
        if summary := list(self.summarize(rows)):
            print_table(f"{self.title}: targets", ["Ratio", "Measured", "Target", "Met"], summary)

    def summarize(self, rows: Sequence[Comparison]) -> Iterator[list[str]]:
        included_rows = [row for row in rows if row.graph not in EXCLUDED_FROM_MEANS]
        for references, target in self.targets.items():
            if speedups := [
                ratios[0] for row in included_rows if (ratios := row.compute_ratios(references))
            ]:
                reference_names = " and ".join(
                    str(reference) for reference in references if reference in rows[0].usage
                )
                mean = geometric_mean(speedups)
                yield format_target_row(
                    f"Geometric mean of {len(speedups)} rows against {reference_names}",
                    mean,
                    "≥",
                    target,
                )
                yield format_target_row(
                    f"Worst row against {reference_names}", min(speedups), "≥", self.min_speedup
                )
        for row in included_rows:
            if (
                self.memory_target
                and row.graph == self.memory_target[0]
                and (ratios := row.compute_ratios(ENVIRONMENTS[1:]))
            ):
                yield format_target_row(
                    f"Memory of {row.model}, {row.graph}", ratios[1], "≤", self.memory_target[1]
                )


def format_target_row(name: str, ratio: float, operator: str, target: float) -> list[str]:
    is_met = ratio >= target if operator == "≥" else ratio <= target
    return [name, f"{ratio:.2f}×", f"{operator} {target:g}×", "yes" if is_met else "no"]


def measure_model(
    model: str, graph: str, environments: Sequence[Environment], seconds: float
) -> Iterator[Comparison]:
    """Run the libraries sequentially. All `aggregate` widths share one process and `seconds`."""
    widths, names = CASES[graph].widths, [model]
    if model == "aggregate":
        widths, names = AGGREGATE_WIDTHS, [f"sum, width {width}" for width in AGGREGATE_WIDTHS]
    elif model == "graphnetwork":
        widths = (widths[0], *[GRAPH_NETWORK_WIDTH] * (len(widths) - 2), widths[-1])
    arguments = prepare_graph(graph), seconds / len(names), model, *widths
    results = [
        run_worker(environment, arguments) or [None] * len(names) for environment in environments
    ]
    for name, *usages in zip(names, *results, strict=True):
        yield Comparison(name, graph, dict(zip(environments, usages, strict=True)))


def run_worker(environment: Environment, arguments: Sequence[object]) -> list[Usage] | None:
    try:
        output = environment.run_python(
            "-m", "benchmarks.worker", environment.library, *arguments
        ).output
    except MemoryError:
        return None
    return [Usage(**json.loads(line)) for line in output.splitlines() if line.startswith("{")]


UNTUNED, TUNED = (DGL, PYG), (DGL_TUNED, PYG_TUNED)
SUITES = {
    "aggregate": Suite(
        "Aggregation alone",
        ("aggregate",),
        {(DGL,): 2, (DGL_TUNED,): 2},
        min_speedup=1,
        graphs=("sparse", "dense", "tolokers"),
    ),
    "convolution": Suite(
        "Training step, convolutions",
        ("gcn", "sage"),
        {UNTUNED: 4, TUNED: 2.5},
        min_speedup=1.5,
        memory_target=("sparse", 0.7),
    ),
    "attention": Suite(
        "Training step, attention",
        ("gat", "gatv2", "dot"),
        {TUNED: 5},
        min_speedup=2,
        memory_target=("dense", 0.25),
    ),
    "family": Suite(
        "Training step, other layers",
        ("gin", "graphnetwork", "relational"),
        {TUNED: 2},
        min_speedup=2,
        graphs=tuple(name for name in CASES if name not in EXCLUDED_FROM_MEANS),
    ),
}
