"""A table gives the same predictions in every file format that pandas and Polars write."""

import os
from datetime import time
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest

import khop

NUM_NODES = 60
SMALL_MODEL = {"model": "sage", "epochs": 3, "hidden": 8}
PANDAS_WRITERS = {
    "csv": "to_csv",
    "csv.gz": "to_csv",
    "parquet": "to_parquet",
    "feather": "to_feather",
    "json": "to_json",
    "xlsx": "to_excel",
}
POLARS_WRITERS = {
    "csv": "write_csv",
    "parquet": "write_parquet",
    "arrow": "write_ipc",
    "arrows": "write_ipc_stream",
    "json": "write_json",
    "jsonl": "write_ndjson",
    "xlsx": "write_excel",
}


def create_nodes():
    """Create a node table with shuffled ids, a column of each kind, and missing values."""
    rng = np.random.default_rng(0)

    def sample_values(*values):
        return [values[index] for index in rng.integers(len(values), size=NUM_NODES)]

    def sample_durations(max_seconds):
        return pd.to_timedelta(rng.integers(max_seconds, size=NUM_NODES), unit="s")

    words = ["graph", "table", "node", "edge", "fast", "small", "Zoë", "blue", 'a "b"', "new,"]
    nodes = pd.DataFrame(
        {
            "node_id": rng.permutation(NUM_NODES),
            "label": sample_values("yes", "no"),
            "flag": sample_values(True, False),
            "optional_flag": pd.array(sample_values(True, False, None), dtype="boolean"),
            "amount": np.where(rng.random(NUM_NODES) < 0.1, np.nan, rng.normal(size=NUM_NODES)),
            "visits": pd.array(sample_values(*range(9), None), dtype="Int64"),
            "fee": sample_values(Decimal("1.50"), Decimal("2.25"), Decimal("9.00")),
            "colour": pd.Categorical(sample_values("red", "dark blue", "green")),
            "area": sample_values("01234", "20095", "80331"),
            "seen": pd.Timestamp("2024-01-01") + sample_durations(10**7),
            "born": (pd.Timestamp("1950-01-01") + sample_durations(10**9)).date,
            "zoned": pd.Timestamp("2024-01-01", tz="Europe/Paris") + sample_durations(10**7),
            "wait": sample_durations(10**6) - pd.Timedelta(days=1),
            "delay": pd.to_timedelta(rng.integers(30, size=NUM_NODES), unit="D"),
            "opens": sample_values(time(8), time(9, 30), time(17, 15, 5)),
            "genres": sample_values("a|b", "b", "c|a"),
            "tags": sample_values(["a", "b c"], ["a"], ["d", "a"]),
            "title": [" ".join(rng.choice(words, 5)) for _ in range(NUM_NODES)],
            "vector": rng.normal(size=(NUM_NODES, 3)).tolist(),
            "scalars": list(map(list, rng.normal(size=(NUM_NODES, 3)))),
            "array": list(rng.normal(size=(NUM_NODES, 20))),
            "email": [f"user{index}@example.org" for index in range(NUM_NODES)],
        }
    )
    nodes.loc[3, ["seen", "wait", "colour", "title", "vector"]] = None
    return nodes


NODES = create_nodes()
EDGES = pd.DataFrame(
    np.random.default_rng(1).integers(NUM_NODES, size=(150, 2)), columns=["u", "v"]
)


@pytest.fixture(scope="module")
def fit_model():
    models = {}

    def fit_model(dropped_columns):
        if dropped_columns not in models:
            data = khop.read(EDGES, NODES.drop(columns=list(dropped_columns)))
            models[dropped_columns] = khop.NodePredictor(label="label", **SMALL_MODEL).fit(data)
        return models[dropped_columns]

    return fit_model


def assert_same_predictions(model, edges, nodes):
    actual, expected = model.predict(khop.read(edges, nodes)), model.predictions_
    assert actual[:, 0].to_list() == expected[:, 0].to_list()
    assert np.allclose(actual[:, -1], expected[:, -1], atol=1e-5)


def test_node_table_covers_every_column_kind():
    kinds = khop.inspect(khop.read(EDGES, NODES), label="label").to_dict()["columns"]
    expected = {"boolean", "number", "date", "vector", "tokens", "text", "category", "identifier"}
    assert set(kinds.values()) == expected


@pytest.mark.parametrize("suffix", PANDAS_WRITERS)
@pytest.mark.filterwarnings("ignore:.*epoch.*")
def test_file_written_by_pandas_gives_same_predictions(suffix, fit_model, tmp_path):
    unsupported = ("zoned",) if suffix == "xlsx" else ()
    paths = tmp_path / f"edges.{suffix}", tmp_path / f"nodes.{suffix}"
    for frame, path in zip((EDGES, NODES.drop(columns=list(unsupported))), paths, strict=True):
        getattr(frame, PANDAS_WRITERS[suffix])(path)
    assert_same_predictions(fit_model(unsupported), *paths)


@pytest.mark.parametrize("suffix", POLARS_WRITERS)
def test_file_written_by_polars_gives_same_predictions(suffix, fit_model, tmp_path):
    nested = "wait", "delay", "tags", "vector", "scalars", "array"
    unsupported = {"csv": nested, "xlsx": ("zoned",)}.get(suffix, ())
    paths = tmp_path / f"edges.{suffix}", tmp_path / f"nodes.{suffix}"
    for frame, path in zip((EDGES, NODES.drop(columns=list(unsupported))), paths, strict=True):
        getattr(pl.from_pandas(frame), POLARS_WRITERS[suffix])(path)
    assert_same_predictions(fit_model(unsupported), *paths)


def test_csv_file_and_frame_give_the_same_model(fit_model, tmp_path):
    NODES.to_csv(tmp_path / "nodes.csv")
    model = khop.NodePredictor(label="label", **SMALL_MODEL).fit(
        khop.read(EDGES, tmp_path / "nodes.csv")
    )
    assert np.allclose(model.predictions_[:, -1], fit_model(()).predictions_[:, -1], atol=1e-4)
    assert_same_predictions(model, EDGES, NODES)


@pytest.mark.skipif("KHOP_DATA" not in os.environ, reason="needs the public data sets")
def test_tolokers_saved_by_pandas_gives_the_same_result(tmp_path):
    originals = [
        Path(os.environ["KHOP_DATA"], "tolokers", f"{n}.csv.gz") for n in ("edges", "nodes")
    ]
    copies = [tmp_path / "edges.csv", tmp_path / "nodes.csv"]
    for original, copy in zip(originals, copies, strict=True):
        pd.read_csv(original).to_csv(copy)
    expected, actual = (
        khop.NodePredictor(label="label", **SMALL_MODEL).fit(khop.read(*paths)).predictions_
        for paths in (originals, copies)
    )
    assert actual.equals(expected)
