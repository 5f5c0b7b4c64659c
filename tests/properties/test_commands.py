"""Commands succeed on valid tables. On arbitrary tables they succeed or exit with status 2."""

import io
import json
import re
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from khop.cli import run
from tests.properties import generators
from tests.properties.generators import (
    choose_variant,
    enter_temporary_directory,
    parametrize_seeds,
    write_table,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
FAST_OPTIONS = ["--epochs=1", "--hidden=8"]
parametrize_validity = pytest.mark.parametrize("is_valid", [True, False], ids=["valid", "any"])
SMILES = ["C", "CCO", "c1ccccc1", "[Na+].[Cl-]", "[H][H]", "*", "C[C@H](N)O", "C1CC", "", "é", None]


def run_cli(*argv, must_succeed=False):
    """Run the command `argv`. Return its stdout, or None if it rejected the input."""
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as errors:
        status = run(argv)
    if status:
        assert not must_succeed, errors.getvalue()
        assert status == 2
        assert "khop: " in errors.getvalue()
        assert not re.search("store is (damaged|corrupt)", errors.getvalue())
    return None if status else out.getvalue()


def fit_run(*argv, is_valid):
    """Return whether the command `argv` wrote a run directory, which it must if `is_valid`."""
    return run_cli(*argv, "--out=run", must_succeed=is_valid) is not None


def parse_strict_json(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def write_inputs(**frames):
    return [f"--{name}={write_table(frame, name, 'parquet')}" for name, frame in frames.items()]


def predict_table(*argv):
    """Run `khop predict` with `argv`, assert that it succeeds, and return its output table."""
    run_cli("predict", "run", *argv, "--out=out.parquet", "--force", must_succeed=True)
    return pl.read_parquet("out.parquet")


def assert_valid_predictions(table, ids):
    assert table.to_series().to_list() == ids
    float_columns = [column for column in table.get_columns()[1:] if column.dtype.is_float()]
    assert all(column.is_finite().all() for column in float_columns)
    probabilities = [
        column.to_numpy() for column in float_columns if "_probability_" in column.name
    ]
    assert all(((p >= 0) & (p <= 1)).all() for p in probabilities)
    metrics = parse_strict_json(Path("run/metrics.json").read_text())
    if probabilities and "accuracy" in metrics.get("val", {}):
        np.testing.assert_allclose(np.sum(probabilities, axis=0), 1, atol=1e-3)


@parametrize_validity
@parametrize_seeds(25)
def test_node_predictions_are_valid(is_valid, rng):
    case = generators.make_case(rng, is_valid)
    model = rng.choice(["gcn", "sage", "gin", "gat", "auto"])
    ids = case.nodes.to_series().to_list()
    with enter_temporary_directory():
        tables = write_inputs(edges=case.edges, nodes=case.nodes)
        options = case.options + case.label
        if (description := run_cli("inspect", *tables, *options, "--json")) is not None:
            assert parse_strict_json(description)["nodes"] == len(ids)
        assert (run_cli("inspect", *tables, *options) is None) == (description is None)
        if not fit_run(
            "fit", "nodes", *tables, *options, *FAST_OPTIONS, f"--model={model}", is_valid=is_valid
        ):
            return
        assert_valid_predictions(predict_table(*tables), ids)
        parse_strict_json(run_cli("explain", "run", *tables, f"--node={rng.choice(ids)}", "--json"))

        modified_columns = case.nodes.to_dict() | {
            rng.choice(case.nodes.columns[1:]): generators.sample_column(rng, len(ids))
        }
        tables = write_inputs(
            edges=case.edges[: rng.choice([0, 1, 50])], nodes=pl.DataFrame(modified_columns)
        )
        if run_cli("predict", "run", *tables, "--out=new.parquet") is not None:
            assert_valid_predictions(pl.read_parquet("new.parquet"), ids)


@parametrize_validity
@parametrize_seeds(15)
def test_store_predictions_match_table_predictions(is_valid, rng):
    case = generators.make_case(rng, is_valid)
    ids = case.nodes.to_series().to_list()
    with enter_temporary_directory():
        tables = write_inputs(edges=case.edges, nodes=case.nodes)
        options = case.options + case.label
        description = run_cli("inspect", *tables, *options, "--json")
        if run_cli("prepare", *tables, *options, "--out=store[1]", must_succeed=is_valid) is None:
            return
        assert run_cli("inspect", "--store=store[1]", "--json") == description
        if not fit_run(
            "fit", "nodes", "--store=store[1]", "--model=sage", *FAST_OPTIONS, is_valid=is_valid
        ):
            return
        assert_valid_predictions(stored := predict_table("--store=store[1]"), ids)
        for column, expected in zip(stored, predict_table(*tables), strict=True):
            if column.dtype.is_float() and "_probability_" in column.name:
                np.testing.assert_allclose(column, expected, atol=1e-4)


@parametrize_validity
@parametrize_seeds(15)
def test_link_predictions_are_valid(is_valid, rng):
    case, model = generators.make_case(rng, is_valid), rng.choice(["gcn", "sage", "auto"])
    pairs = pl.DataFrame(case.edges.get_columns()[:2])
    with enter_temporary_directory():
        time = "when" if is_valid else case.edges.columns[-1]
        if is_valid:
            # Duplicates share a time, so that the latest rows always contain new links.
            links = list(map(frozenset, pairs.rows()))
            case.edges = case.edges.with_columns(when=pl.Series([-links.index(x) for x in links]))
        tables = write_inputs(edges=case.edges, nodes=case.nodes)
        options = case.options + choose_variant(rng, [], [f"--time={time}"])
        if rng.random() < 0.4:
            tables, options = tables[:1], options[1:] + rng.choice([[], ["--bipartite"]])
        if not fit_run(
            "fit", "links", *tables, *options, *FAST_OPTIONS, f"--model={model}", is_valid=is_valid
        ):
            return
        parse_strict_json(Path("run/metrics.json").read_text())
        scored = predict_table(*tables, *write_inputs(pairs=case.edges))
        assert [row[:2] for row in scored.rows()] == pairs.rows()
        assert scored.get_columns()[-1].is_finite().all()
        if "--relation" not in str(options):
            top_links = predict_table(*tables, "--top=2")
            assert {row[:2] for row in top_links.rows()}.isdisjoint(pairs.rows())
            assert top_links.get_columns()[-1].is_finite().all()
            link_options = [f"--link={node}" for node in rng.choice(pairs.rows())]
            if explanation := run_cli(
                "explain", "run", *tables, *link_options, "--json", must_succeed=is_valid
            ):
                parse_strict_json(explanation)


@parametrize_validity
@parametrize_seeds(12)
def test_embeddings_are_finite(is_valid, rng):
    case, method = generators.make_case(rng, is_valid), rng.choice(["gnn", "deepwalk", "node2vec"])
    if is_valid and "--edge-features" in str(case.options):  # The other methods reject it.
        method = "gnn"
    with enter_temporary_directory():
        tables = write_inputs(edges=case.edges, nodes=case.nodes)
        options = [
            *case.options,
            f"--method={method}",
            "--dim=4",
            *["--epochs=1"] * (method == "gnn"),
        ]
        if not fit_run("embed", *tables, *options, is_valid=is_valid):
            return
        for table in pl.read_parquet("run/embeddings.parquet"), predict_table(*tables):
            ids, vectors = table
            assert ids.to_list() == case.nodes.to_series().to_list()
            assert vectors.to_numpy().shape == (len(ids), 4)
            assert np.isfinite(vectors.to_numpy()).all()


@parametrize_validity
@parametrize_seeds(20)
def test_graph_predictions_are_valid(is_valid, rng):
    ids = generators.sample_ids(rng, is_valid)
    key = choose_variant(rng, "graph_id", *generators.COLUMN_NAMES, probability=0.3)
    graphs, options = generators.make_label_table(rng, key, ids, is_valid)
    input_type = rng.choice(["edges", "records", "molecules"])
    model = rng.choice(["gin", "gcn", "auto"])
    sizes = [1, 3, 4] if is_valid else [0, 1, 3, 4]
    node_rows = [(graph, str(node)) for graph in ids for node in range(rng.choice(sizes))]
    nodes = pl.DataFrame(node_rows, {key: pl.String, "node_id": pl.String}, orient="row")
    frames = {"graphs": graphs, "nodes": generators.add_random_columns(rng, nodes, 2, is_valid)}
    if is_valid and input_type != "molecules":  # A random column may be named ID.
        options.append("--id=node_id")
    if input_type == "edges":
        connected = node_rows if is_valid else choose_variant(rng, node_rows, [], node_rows[:1])
        rows = [(graph, "0", node) for graph, node in connected]
        frames["edges"] = pl.DataFrame(rows, dict.fromkeys([key, "from", "to"], str), orient="row")
    elif input_type == "records":
        model = rng.choice(["gct", "transformer", "auto"])
        if is_valid:
            roles = rng.choices(["diagnosis", "drug"], k=len(node_rows))
            codes = pl.Series(rng.choices("pqrst", k=len(node_rows)))
            frames["nodes"] = frames["nodes"].with_columns(concept=codes, role=pl.Series(roles))
            options += ["--code=concept"] * (model == "gct")
        options += choose_variant(
            rng, [], [f"--node-type={frames['nodes'].columns[-1]}"], probability=0.4
        )
    else:
        pytest.importorskip("rdkit")
        pool = SMILES[:7] if is_valid else SMILES
        smiles = pl.Series([rng.choice(pool) for _ in ids], dtype=pl.String)
        if is_valid:  # Vary the ring size, since molecules with one scaffold share a split.
            smiles += pl.Series([f".C1C{'C' * (1 + index)}1" for index in range(len(ids))])
        frames = {"graphs": graphs.with_columns(smiles=smiles)}
        options += choose_variant(rng, [], ["--scaffold-split"])
    with enter_temporary_directory():
        tables = write_inputs(**frames)
        options = [*options, f"--graph-id={key}", f"--model={model}"]
        if not fit_run("fit", "graphs", *tables, *options, *FAST_OPTIONS, is_valid=is_valid):
            return
        table = predict_table(*tables)
        if input_type == "molecules":  # An invalid SMILES has a row, but no prediction.
            assert table.to_series().to_list() == ids
            table = table.filter(table.get_columns()[1].is_not_null())
            ids = table.to_series().to_list()
        assert_valid_predictions(table, ids)
        if explanation := run_cli(
            "explain", "run", *tables, f"--graph={ids[0]}", "--json", must_succeed=is_valid
        ):
            parse_strict_json(explanation)


@parametrize_seeds(150)
def test_corrupt_file_is_read_or_rejected_without_a_crash(rng):
    case = generators.make_case(rng)
    file_format = rng.choice([*generators.FILE_FORMATS, "xlsx"])
    endpoints = pl.DataFrame(dict(zip(("from", "to"), case.edges, strict=False)))
    frame = case.edges if file_format.startswith(("parquet", "arrow")) else endpoints
    with enter_temporary_directory():
        file = Path(write_table(frame, "edges", file_format))
        content = file.read_bytes()
        offset = rng.randrange(len(content) + 1)
        file.write_bytes(
            content[:offset] + rng.choice([b"", rng.randbytes(1) + content[offset + 1 :]])
        )
        description = run_cli("inspect", f"--edges={file}", "--json")
        assert description is None or parse_strict_json(description)["edges"] > 0
