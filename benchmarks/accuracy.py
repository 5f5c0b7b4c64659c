"""Accuracy of `khop fit nodes` on public datasets: python -m benchmarks.accuracy

Each row runs the command once per seed, with the dataset's split or a 60/20/20 split
(50/25/25 for wiki).
"""

import argparse
import json
import shlex
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

import numpy as np
import polars as pl

from benchmarks.measure import DATA, KHOP_COMMAND, print_table, run_command


@dataclass(frozen=True)
class AccuracyCase:
    dataset: str
    edges: str
    nodes: str
    options: str
    target: float | None = None  # If None, the target is the best baseline.
    num_seeds: int = 3


CASES = {
    "cora-gcn": AccuracyCase(
        "cora", "edges.csv", "nodes.csv.gz", "--label label --model gcn", 0.815, 5
    ),
    "cora-gat": AccuracyCase(
        "cora", "edges.csv", "nodes.csv.gz", "--label label --model gat", 0.825, 5
    ),
    "cora": AccuracyCase("cora", "edges.csv", "nodes.csv.gz", "--label label", 0.835),
    "amazon_photo": AccuracyCase(
        "amazon_photo", "edges.csv", "nodes.parquet", "--label label", 0.960
    ),
    "tolokers": AccuracyCase("tolokers", "edges.csv.gz", "nodes.csv.gz", "--label label", 0.855),
    "minesweeper": AccuracyCase("minesweeper", "edges.csv", "nodes.csv.gz", "--label label", 0.970),
    "facebook_pages": AccuracyCase(
        "facebook_pages", "edges.csv", "target.csv", "--label page_type", 0.955
    ),
    "wiki": AccuracyCase("wiki", "edges.txt", "labels.txt", "", 0.700),
    "email_eu_core": AccuracyCase("email_eu_core", "edges.txt", "labels.txt", ""),
    "blogcatalog": AccuracyCase("blogcatalog", "edges.csv.gz", "groups.csv", ""),
    # f0 to f3 are fractions that sum to 1, so the other three would leak f0.
    "tolokers-regression": AccuracyCase(
        "tolokers",
        "edges.csv.gz",
        "nodes.csv.gz",
        "--label f0 --ignore f1 --ignore f2 --ignore f3 --ignore label",
    ),
}


def write_labels_with_split(labels: Path, seed: int, output_path: Path) -> Path:
    """Copy a headerless table of id and label to `output_path`, with a random 50/25/25 split."""
    table = pl.DataFrame(np.loadtxt(labels, str), ["id", "label"], orient="row")
    splits = np.resize(["train", "val", "train", "test"], len(table))
    table.with_columns(split=np.random.default_rng(seed).permutation(splits)).write_csv(output_path)
    return output_path


def run_fit(case: AccuracyCase, seed: int, effort: str) -> tuple[dict, float]:
    """Return the contents of metrics.json and the wall time in seconds."""
    with tempfile.TemporaryDirectory() as directory:
        output_path, nodes = Path(directory, "run"), DATA / case.dataset / case.nodes
        if case.dataset == "wiki":  # Its published results train on half of the nodes.
            nodes = write_labels_with_split(nodes, seed, Path(directory, "nodes.csv"))
        tables = ["--edges", DATA / case.dataset / case.edges, "--nodes", nodes]
        options = [
            *shlex.split(case.options),
            "--seed",
            seed,
            "--effort",
            effort,
            "--out",
            output_path,
        ]
        usage = run_command(*KHOP_COMMAND, "fit", "nodes", *tables, *options)
        return json.loads((output_path / "metrics.json").read_text()), usage.seconds


def measure_accuracy(name: str, num_seeds: int | None, effort: str, split: str) -> list[str]:
    case = CASES[name]
    runs, seconds = zip(
        *(run_fit(case, seed, effort) for seed in range(num_seeds or case.num_seeds)), strict=True
    )
    (metric,) = runs[0]["chosen_by"].values()
    sign = -1 if metric == "rmse" else 1
    scores = [run[split][metric] for run in runs]
    baselines = {
        baseline: mean(run["baselines"][baseline][split][metric] for run in runs)
        for baseline in runs[0]["baselines"]
    }
    best_baseline = max(baselines, key=lambda baseline: sign * baselines[baseline])
    return [
        name,
        metric,
        f"{mean(scores):.4f} ± {np.std(scores):.4f}",
        f"{case.target:.3f}" if case.target else "best baseline",
        "yes" if sign * mean(scores) >= sign * (case.target or baselines[best_baseline]) else "no",
        f"{baselines[best_baseline]:.4f} ({best_baseline})",
        f"{mean(seconds):.1f} s",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", type=int, help="default: 3, or 5 for a named model")
    parser.add_argument("--effort", default="standard")
    parser.add_argument("--split", choices=["test", "val"], default="test", help="tune on val only")
    arguments = parser.parse_args()
    print_table(
        f"Accuracy on the {arguments.split} split: mean and standard deviation over seeds",
        ["Dataset", "Metric", "khop", "Target", "Met", "Best baseline", "Whole command"],
        (
            measure_accuracy(name, arguments.seeds, arguments.effort, arguments.split)
            for name in arguments.sets
        ),
    )


if __name__ == "__main__":
    main()
