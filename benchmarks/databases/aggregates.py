"""Point-in-time aggregates against Featuretools: python -m benchmarks.databases.aggregates

For each example, both compute the count, sums and means of its entity's events over all time and
three windows, and the minima and maxima over all time. The results must be equal. Both start from
tables in memory, so the times include indexing and sorting, but not imports or loading kernels.
"""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl

from benchmarks.databases.forecasts import FORECASTS, read_schema
from benchmarks.environments import Environment
from benchmarks.measure import format_time, parse_names, print_table
from khop.kernels.cpu.window_aggregates import Events, Queries, aggregate_windows, list_statistics
from khop.preprocessing.dates import DAY

# Featuretools' cost grows with the number of distinct cutoffs, so one task has few and one many.
EVENT_COLUMNS = {
    "cdnow-buys": ("purchases", ["cds", "amount"]),
    "f1-top3": ("results", ["grid", "position", "points", "laps"]),
}
WINDOW_MULTIPLES = [1, 3, 12]
STATISTICS = {"count", "sum", "mean", "min", "max"}


def read_tables(task: str) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the examples and the events. Both start with the columns `entity` and `time`."""
    forecast, (table, columns) = FORECASTS[task], EVENT_COLUMNS[task]
    key = read_schema(forecast.directory)[forecast.entity_table]["primary_key"]
    keys = pl.col(key).alias("entity"), pl.col("date").cast(pl.Datetime("ns")).alias("time")
    events = pl.read_parquet(forecast.directory / f"{table}.parquet")
    return (
        pl.read_parquet(forecast.labels_path).select(keys),
        events.select(*keys, pl.col(columns).cast(pl.Float64)),
    )


def compute_features(examples: pl.DataFrame, events: pl.DataFrame, windows: list[int]) -> dict:
    """Return khop's aggregates under the names that `featuretools_script.py` gives them."""
    columns = events.columns[2:]
    ids, entities = np.unique(np.r_[events["entity"], examples["entity"]], return_inverse=True)
    owners, groups = np.split(entities, [len(events)])
    times, cutoffs = (t["time"].dt.epoch("s").to_numpy().astype(float) for t in (events, examples))
    order = np.lexsort([times, owners])
    indptr = np.searchsorted(owners[order], np.arange(len(ids) + 1))
    names = {
        index: f"{name.upper()}(events{f'.{columns[column]}' if column >= 0 else ''}) "
        f"{windows[window] if window >= 0 else 'all'}"
        for index, (name, window, column) in enumerate(list_statistics(len(windows), len(columns)))
        if name in STATISTICS
    }
    matrix = aggregate_windows(
        Events(indptr, order.astype(np.int32), times[order]),
        events.select(pl.col(columns).cast(pl.Float32)).to_numpy(order="c", writable=True),
        Queries.from_unsorted(groups, cutoffs),
        np.array(windows, float) * DAY,
        np.array(list(names)),
    )
    return dict(zip(names.values(), matrix.T, strict=True))


def compare_aggregates(task: str) -> list[str]:
    examples, events = read_tables(task)
    windows = [FORECASTS[task].window_days * multiple for multiple in WINDOW_MULTIPLES]
    compute_features(examples, events, windows)
    start = time.perf_counter()
    features = compute_features(examples, events, windows)
    seconds = time.perf_counter() - start
    with TemporaryDirectory() as directory:
        examples.write_parquet(Path(directory, "examples.parquet"))
        events.write_parquet(Path(directory, "events.parquet"))
        script = "-m", "benchmarks.databases.featuretools_script", directory, *windows
        featuretools_seconds = Environment("featuretools").run_python(*script).parse_last_number()
        expected = pl.read_parquet(Path(directory, "features.parquet"))
    np.testing.assert_equal(sorted(features), sorted(expected.columns))
    for name, values in features.items():
        np.testing.assert_allclose(values, expected[name], rtol=1e-5, atol=1e-4, err_msg=name)
    return [
        task,
        f"{len(examples):,} at {examples['time'].n_unique()} cutoffs",
        str(len(features)),
        *map(format_time, (seconds, featuretools_seconds)),
        f"{featuretools_seconds / seconds:,.0f}×",
    ]


def main() -> None:
    tasks = parse_names(__doc__, list(EVENT_COLUMNS)) or EVENT_COLUMNS
    print_table(
        "Aggregates with cutoff times",
        ["Task", "Examples", "Equal features", "khop", "Featuretools", "Speed-up (target ≥ 10×)"],
        map(compare_aggregates, tasks),
    )


if __name__ == "__main__":
    main()
