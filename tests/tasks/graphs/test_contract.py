"""Tests of `GraphPredictor` that apply to molecules, graph collections and records alike."""

import shlex
from dataclasses import fields
from pathlib import Path

import polars as pl
import pytest
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal

import khop
from khop.cli import run
from khop.options.graphs import GraphOptions
from khop.options.values import format_flag
from tests.tasks.graphs import datasets
from tests.tasks.graphs.datasets import fit_model, get_float_values

CASES = {
    "molecules": (datasets.make_molecules, {}),
    "rings and paths": (datasets.make_rings_and_paths, {"edge_features": "length"}),
    "visits": (datasets.make_visits, {"node_type": "type", "attend": "diagnosis:treatment"}),
}


@pytest.fixture(scope="module", params=CASES)
def case(request):
    make_tables, options = CASES[request.param]
    tables, options = make_tables(), options | {"epochs": 15, "lr": 0.01}
    return tables, options, fit_model(tables, **options)


def test_the_model_learns_the_label(case):
    metrics = case[2].metrics_
    assert metrics["test"].get("r2", metrics["test"].get("accuracy")) > 0.8


def test_a_loaded_model_reproduces_the_predictions_without_labels(case, tmp_path):
    tables, _, model = case
    model.save(tmp_path / "run")
    data = khop.read(**tables | {"graphs": tables["graphs"].drop("label", "split")})
    loaded = khop.load(tmp_path / "run")
    assert_frame_equal(loaded.predict(data), model.predictions_, check_exact=True)
    assert_frame_equal(loaded.embed(data), model.embed(data), check_exact=True)
    assert loaded.embed(data)["embedding"].to_numpy().shape == (len(tables["graphs"]), 16)
    assert loaded.summary() == model.summary()


def test_test_labels_do_not_affect_predictions(case):
    tables, options, model = case
    label = pl.when(split="test").then(pl.col("label").first()).otherwise("label")
    refitted = fit_model(tables | {"graphs": tables["graphs"].with_columns(label=label)}, **options)
    assert_frame_equal(refitted.predictions_, model.predictions_, check_exact=True)
    assert refitted.metrics_["test"] != model.metrics_["test"]


def test_predictions_are_invariant_to_row_order(case):
    tables, _, model = case
    shuffled = {
        name: table.sample(fraction=1, shuffle=True, seed=1) for name, table in tables.items()
    }
    predictions = model.predict(khop.read(**shuffled | {"graphs": tables["graphs"].reverse()}))
    assert_allclose(
        get_float_values(predictions)[::-1], get_float_values(model.predictions_), atol=1e-5
    )


def test_predictions_are_independent_of_the_batch(case):
    tables, _, model = case
    for row in 0, 17, -1:
        data = khop.read(**tables | {"graphs": tables["graphs"][row]})
        prediction = model.set_params(unknown_nodes="drop").predict(data)
        assert_allclose(
            get_float_values(prediction), get_float_values(model.predictions_[row]), atol=1e-5
        )
    model.set_params(unknown_nodes=None)


def test_reported_options_reproduce_the_network_from_the_command_line(case, tmp_path):
    tables, options, model = case
    table_arguments = []
    for name, table in tables.items():
        table.write_csv(tmp_path / f"{name}.csv")
        table_arguments += [f"--{name}", str(tmp_path / f"{name}.csv")]
    config = model._ensemble.networks[0].config
    column_options = options.keys() - {"epochs", "lr", *["attend"] * (config.model != "gct")}
    arguments = shlex.split(config.to_command_line())
    arguments += [f"{format_flag(name)}={options[name]}" for name in column_options]
    directory, output = str(tmp_path / "run"), str(tmp_path / "embeddings.parquet")
    arguments += ["--threads", "1", "--out", directory]
    assert run(["fit", "graphs", *table_arguments, *arguments]) == 0
    assert run(["predict", directory, *table_arguments, "--embeddings", "--out", output]) == 0
    assert_frame_equal(pl.read_parquet(output), model.embed(khop.read(**tables)), abs_tol=1e-5)


def test_every_option_is_documented():
    docs = Path(__file__).parents[3] / "docs"
    text = "".join((docs / name).read_text("utf-8") for name in ("reference.md", "graphs.md"))
    flags = [format_flag(field.name) for field in fields(GraphOptions)]
    assert [flag for flag in flags if f"`{flag}`" not in text] == []
