"""Tests of duplicates, splits and index columns in collections of graphs and records."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import khop


def fit_graphs(tables, **options):
    defaults = {"label": "label", "effort": "quick", "hidden": 16, "epochs": 1, "threads": 1}
    return khop.GraphPredictor(**defaults | options).fit(khop.read(**tables))


def make_collection(graph_count, copy_count=1, with_edges=True):
    """Return tables of random graphs, each in `copy_count` copies with permuted node ids."""
    graphs, nodes, edges = [], [], []
    for index in range(graph_count):
        rng = np.random.default_rng(index)
        label, codes = int(rng.integers(2)), rng.choice(60, 5, replace=False)
        for copy in range(copy_count):
            name, ids = f"g{index}-{copy}", rng.permutation(5) + len(nodes)
            graphs.append((name, label))
            nodes += sorted((name, int(i), f"c{code}") for i, code in zip(ids, codes, strict=True))
            edges += [(name, int(ids[k]), int(ids[k + 1])) for k in rng.permutation(4)]
    tables = {
        "graphs": pl.DataFrame(graphs, ["graph_id", "label"], orient="row"),
        "nodes": pl.DataFrame(nodes, ["graph_id", "node_id", "code"], orient="row"),
    }
    if with_edges:
        tables["edges"] = pl.DataFrame(edges, ["graph_id", "source", "target"], orient="row")
    return tables


@pytest.mark.parametrize("with_edges", [False, True])
def test_duplicates_with_different_ids_are_in_one_split(with_edges):
    model = fit_graphs(make_collection(200, 3, with_edges), epochs=3)
    split = model.split_.to_numpy().reshape(200, 3)
    assert (split == split[:, :1]).all()
    assert model.metrics_["rows"] == {"train": 360, "val": 120, "test": 120}
    assert model.metrics_["test"]["roc_auc"] < 0.7


def test_graphs_that_differ_only_in_edges_are_not_duplicates():
    tables = make_collection(100, 3)
    offsets = np.random.default_rng(0).integers(5, size=1200)
    tables["edges"] = tables["edges"].with_columns(target=pl.col("source") // 5 * 5 + offsets)
    split = fit_graphs(tables).split_.to_numpy().reshape(100, 3)
    assert (split == split[:, :1]).all(1).mean() < 0.5


def test_split_is_stable_when_rows_are_added():
    before, after = (fit_graphs(make_collection(n, with_edges=False)).split_ for n in (500, 505))
    assert (after[:500].filter(before == "test") == "test").mean() >= 0.95


def test_last_column_of_saved_predictions_is_the_split(tmp_path):
    model = fit_graphs(make_collection(40))
    model.save(tmp_path / "run")
    last_column = pl.read_csv(tmp_path / "run" / "predictions.csv")[:, -1]
    assert last_column.equals(model.split_, check_names=True)


@pytest.mark.parametrize("table_name", ["nodes", "edges"])
def test_multiplicity_of_identical_rows_is_an_input_feature(table_name):
    def make_payments(counts):
        columns = {"graph_id": np.arange(len(counts)).repeat(counts), "amount": 50}
        columns |= {"source": "payer", "target": "payee"} if table_name == "edges" else {}
        graphs = {"graph_id": range(len(counts)), "label": np.array(counts) > 20}
        return {"graphs": graphs, table_name: pl.DataFrame(columns)}

    options = {"edge_features": "amount"} if table_name == "edges" else {}
    counts = np.random.default_rng(0).integers(1, 41, 120)
    model = fit_graphs(make_payments(counts), epochs=15, lr=0.01, **options)
    scores = model.predict(khop.read(**make_payments([1, 200])))["label_probability_true"]
    assert scores[0] < 0.3 < 0.7 < scores[1]


def save_with_index(tables, directory):
    paths = {name: directory / f"{name}.csv" for name in tables}
    for name, table in tables.items():
        pd.DataFrame(table.to_dict(as_series=False)).to_csv(paths[name])
    return paths


@pytest.mark.parametrize("with_edges", [False, True])
@pytest.mark.parametrize("names", [{}, {"graph_id": "visit", "node_id": "member"}])
def test_index_columns_are_neither_keys_nor_features(with_edges, names, tmp_path):
    tables = make_collection(40, with_edges=with_edges)
    tables["nodes"] = tables["nodes"].sample(fraction=1, shuffle=True, seed=0)
    tables = {name: table.rename(names, strict=False) for name, table in tables.items()}
    expected = fit_graphs(tables, label=()).predictions_
    actual = fit_graphs(save_with_index(tables, tmp_path), label=()).predictions_
    assert actual.columns == expected.columns
    assert_allclose(actual[:, -1], expected[:, -1], atol=1e-6)


def test_index_is_the_key_if_only_it_holds_the_ids(tmp_path):
    tables = make_collection(40)
    number = pl.col("graph_id").str.extract(r"(\d+)").cast(int)
    tables = {name: table.with_columns(number) for name, table in tables.items()}
    expected = fit_graphs(tables).predictions_
    tables["graphs"] = tables["graphs"].drop("graph_id")
    tables["nodes"] = tables["nodes"].drop("node_id")
    actual = fit_graphs(save_with_index(tables, tmp_path)).predictions_
    assert_allclose(actual[:, -1], expected[:, -1], atol=1e-6)


def test_graph_table_key_may_be_named_id():
    tables = make_collection(40)
    expected = fit_graphs(tables).predictions_
    tables["graphs"] = tables["graphs"].rename({"graph_id": "id"})
    tables["nodes"] = tables["nodes"].rename({"node_id": "id"})
    assert fit_graphs(tables).predictions_.equals(expected.rename({"graph_id": "id"}))


def test_predict_errors_mention_no_fit_option():
    model = fit_graphs(tables := make_collection(40))
    invalid_tables = [
        {"graphs": pl.concat([tables["graphs"]] * 2)},
        {"nodes": pl.concat([tables["nodes"]] * 2)},
        {"nodes": tables["nodes"].drop("code")},
    ]
    for invalid in invalid_tables:
        with pytest.raises(khop.DataError, match=r"is repeated|no column 'code'") as raised:
            model.predict(khop.read(**tables | invalid))
        assert "--" not in str(raised.value)


def test_rounded_node_ids_are_an_error_unless_a_node_table_lists_them():
    tables = make_collection(40)
    for name, columns in ("nodes", ["node_id"]), ("edges", ["source", "target"]):
        ids = pl.col(columns).cast(str).replace("0", "1.23457E+15")
        tables[name] = tables[name].with_columns(ids)
    assert len(fit_graphs(tables).predictions_) == 40
    del tables["nodes"]
    with pytest.raises(khop.DataError, match=r"'1\.23457E\+15' is an id that a spreadsheet has"):
        fit_graphs(tables)


def test_node_id_written_as_integer_and_as_float_is_an_error():
    edges = {"graph_id": ["a", "a", "b"], "source": ["1", "2.0", "1"], "target": ["2", "3", "2"]}
    with pytest.raises(khop.DataError, match=r"both '2\.0' and '2'"):
        fit_graphs({"graphs": {"graph_id": ["a", "b"], "label": [0, 1]}, "edges": edges})
