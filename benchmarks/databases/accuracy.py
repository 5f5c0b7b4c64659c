"""Accuracy of `khop fit rows` on public databases: python -m benchmarks.databases.accuracy

Each row runs the command with its defaults, once per seed. A frozen task has no row after its
date, and no test label, so that earlier test labels cannot be inputs either.
"""

import argparse
import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl

from benchmarks.databases.forecasts import FORECASTS, Forecast, read_schema
from benchmarks.environments import KHOP_ENVIRONMENT
from benchmarks.measure import DATA, Usage, print_table

ACM_TARGET = 0.91


@dataclass(frozen=True)
class ScoredRun:
    score: float
    usage: Usage


def run_fit(database: Path, output_path: Path, *options: object) -> Usage:
    arguments = "--database", database, "--out", output_path, "--force", *options
    return KHOP_ENVIRONMENT.run_python("-m", "khop", "fit", "rows", *arguments)


def write_frozen_task(forecast: Forecast, directory: Path) -> tuple[Path, Path]:
    """Return the paths of the database up to `frozen_at`, and of the labels without test labels."""
    database, labels_path = directory / "database", directory / "labels.parquet"
    database.mkdir()
    shutil.copy(forecast.directory / "schema.json", database)
    for name, schema in read_schema(forecast.directory).items():
        table = pl.read_parquet(forecast.directory / f"{name}.parquet")
        if schema["time_column"]:
            table = table.filter(pl.col(schema["time_column"]) <= forecast.frozen_at)
        table.write_parquet(database / f"{name}.parquet")
    known_labels = pl.when(pl.col("split") != "test").then(pl.col("label", "split"))
    pl.read_parquet(forecast.labels_path).with_columns(known_labels).write_parquet(labels_path)
    return database, labels_path


def score_forecast(forecast: Forecast, seed: int, split: str, *options: object) -> ScoredRun:
    """Fit on the task's table of labels, and score `split` in predictions.csv."""
    with TemporaryDirectory() as directory:
        database, labels_path = forecast.directory, forecast.labels_path
        if forecast.frozen_at:
            database, labels_path = write_frozen_task(forecast, Path(directory))
        options += "--labels", labels_path
        options += ("--metric", "mae") if forecast.metric == "mae" else ()
        usage = run_fit(database, Path(directory, "run"), "--seed", seed, *options)
        predictions = pl.read_csv(Path(directory, "run", "predictions.csv"))
    y_pred = predictions["label_predicted" if forecast.metric == "mae" else "label_probability_1"]
    rows = pl.read_parquet(forecast.labels_path).with_columns(y_pred=y_pred).filter(split=split)
    return ScoredRun(forecast.compute_score(rows["label"], rows["y_pred"]), usage)


def score_acm(seed: int, split: str, *options: object) -> ScoredRun:
    with TemporaryDirectory() as directory:
        options += "--table", "papers", "--label", "label", "--seed", seed
        usage = run_fit(DATA / "acm", Path(directory, "run"), *options)
        metrics = json.loads(Path(directory, "run", "metrics.json").read_text())
    return ScoredRun(metrics[split]["accuracy"], usage)


def measure_accuracy(name: str, seeds: list[int], split: str, options: list[str]) -> list[str]:
    if forecast := FORECASTS.get(name):
        metric, target, sign = forecast.metric, forecast.target, forecast.sign
        runs = [score_forecast(forecast, seed, split, *options) for seed in seeds]
    else:
        metric, target, sign = "accuracy", ACM_TARGET, 1
        runs = [score_acm(seed, split, *options) for seed in seeds]
    scores = np.array([run.score for run in runs])
    is_met = "yes" if sign * scores.mean() >= sign * target else "no"
    return [
        name,
        metric,
        f"{scores.mean():.4f} ± {scores.std():.4f}",
        *([str(target), is_met] if split == "test" else ["", ""]),
        f"{np.mean([run.usage.seconds for run in runs]):.1f} s",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other options are passed to khop."
    )
    names = [*FORECASTS, "acm"]
    parser.add_argument("--tasks", nargs="+", choices=names, default=names)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--split", choices=["test", "val"], default="test", help="tune on val only")
    arguments, options = parser.parse_known_args()
    print_table(
        f"Accuracy on the {arguments.split} split: mean and standard deviation over seeds",
        ["Task", "Metric", "khop", "Target", "Met", "Whole command"],
        (
            measure_accuracy(name, arguments.seeds, arguments.split, options)
            for name in arguments.tasks
        ),
    )


if __name__ == "__main__":
    main()
