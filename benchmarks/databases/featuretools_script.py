"""Aggregates in Featuretools: python -m benchmarks.databases.featuretools_script DIRECTORY DAYS...

DIRECTORY has the tables that `aggregates.py` writes, and gets features.parquet. Only primitives
that Featuretools passes to pandas' vectorized group-by are used. The output is the time in seconds.
"""

import sys
import time
from pathlib import Path

import featuretools as ft
import pandas as pd

WINDOW_PRIMITIVES = ["count", "sum", "mean"]
ALL_TIME_PRIMITIVES = [*WINDOW_PRIMITIVES, "min", "max"]


def compute_features(examples: pd.DataFrame, events: pd.DataFrame, windows: list[str]):
    types = dict.fromkeys(events.columns.drop(["entity", "time"]), "Double")
    entity_set = ft.EntitySet()
    entities = pd.concat([examples["entity"], events["entity"]]).drop_duplicates().to_frame()
    entity_set.add_dataframe(entities, "entities", index="entity")
    entity_set.add_dataframe(
        events, "events", index="id", make_index=True, time_index="time", logical_types=types
    )
    entity_set.add_relationship("entities", "entity", "events", "entity")
    entity_set.add_last_time_indexes()
    matrices = []
    for days in None, *windows:
        matrix, _ = ft.dfs(
            entityset=entity_set,
            target_dataframe_name="entities",
            agg_primitives=WINDOW_PRIMITIVES if days else ALL_TIME_PRIMITIVES,
            trans_primitives=[],
            max_depth=1,
            cutoff_time=examples,
            training_window=days and f"{days} days",
        )
        matrices.append(matrix.reset_index(drop=True).add_suffix(f" {days or 'all'}"))
    return pd.concat(matrices, axis=1)


def main() -> None:
    directory, windows = Path(sys.argv[1]), sys.argv[2:]
    examples, events = (pd.read_parquet(directory / f"{n}.parquet") for n in ("examples", "events"))
    start = time.perf_counter()
    features = compute_features(examples, events, windows)
    seconds = time.perf_counter() - start
    features.astype(float).to_parquet(directory / "features.parquet")
    print(seconds)


if __name__ == "__main__":
    main()
