"""Time and memory of a churn forecast on generated shops: python -m benchmarks.databases.scale

The databases are generated on first use, as Parquet files under benchmarks/.cache. They declare no
schema, so the time includes its inference.
"""

import argparse
import json
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

from benchmarks.databases.accuracy import run_fit
from benchmarks.measure import CACHE, print_table
from khop.data.shop import CHURN_QUERY, generate_shop

ROW_COUNTS = [2_070_000, 20_700_000]  # These generate 1.99M and 20.1M rows.


def prepare_shop(row_count: int) -> Path:
    directory = CACHE / f"shop-{row_count}"
    if not directory.exists():
        temporary_directory = directory.with_suffix(".partial")
        temporary_directory.mkdir(parents=True, exist_ok=True)
        for name, table in generate_shop(row_count).items():
            table.write_parquet(temporary_directory / f"{name}.parquet")
        temporary_directory.rename(directory)
    return directory


def measure_shop(database: Path, options: list[str]) -> list[str]:
    row_count = sum(
        pl.scan_parquet(f).select(pl.len()).collect().item() for f in database.iterdir()
    )
    with TemporaryDirectory() as directory:
        usage = run_fit(database, Path(directory, "run"), "--query", CHURN_QUERY, *options)
        metrics = json.loads(Path(directory, "run", "metrics.json").read_text())
    return [
        f"{row_count:,}",
        f"{usage.seconds:.1f} s",
        f"{usage.seconds / row_count * 1e6:.1f} s",
        f"{usage.private_bytes / 1e9:.2f} GB",
        f"{metrics['test']['roc_auc']:.4f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other options are passed to khop."
    )
    parser.add_argument("--rows", nargs="+", type=int, default=ROW_COUNTS)
    arguments, options = parser.parse_known_args()
    databases = [prepare_shop(row_count) for row_count in arguments.rows]
    print_table(
        "Generated shops",
        ["Rows", "Time", "Per million rows", "Peak private memory (target < 4 GB)", "Test AUC"],
        (measure_shop(database, options) for database in databases),
    )


if __name__ == "__main__":
    main()
