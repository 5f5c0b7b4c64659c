import json
import shlex

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from polars.testing import assert_frame_equal
from sklearn.base import clone
from sklearn.utils.validation import check_is_fitted

import khop
from khop.cli import run
from tests.tasks.datasets import (
    CLASSES,
    compute_accuracy,
    fit_node_predictor,
    make_community_tables,
    replace_labels,
)

EDGES, NODES = make_community_tables()
IS_TEST = pl.col("split") == "test"
NODE_TABLES = {
    "explicit split": NODES,
    "no validation split": NODES.with_columns(pl.col("split").replace("val", "train")),
    "random split": NODES.drop("split"),
    "no features": NODES.select("id", "label", "split"),
    "text": NODES.with_columns(note=pl.format("a page on {} by {}", "label", "id")),
}


@pytest.fixture(scope="module", params=NODE_TABLES)
def fitted(request):
    return fit_node_predictor(EDGES, NODE_TABLES[request.param]), NODE_TABLES[request.param]


def predict_nodes(model, edges, nodes):
    return model.predict(khop.read(edges=edges, nodes=nodes))


def assert_identical(actual, expected):
    assert_frame_equal(actual, expected, check_exact=True)


def test_accuracy_is_high_and_consistent_with_the_predictions(fitted):
    model, nodes = fitted
    assert model.metrics_["test"]["accuracy"] > 0.9
    test_predictions = model.predictions_.filter(model.split_ == "test")
    assert compute_accuracy(test_predictions, nodes) == pytest.approx(
        model.metrics_["test"]["accuracy"]
    )
    low, high = model.metrics_["test_interval"]["accuracy"]
    assert low <= model.metrics_["test"]["accuracy"] <= high
    assert [*model.metrics_["baselines"]] == [
        "constant",
        "no_graph",
        "label_propagation",
        "boosting",
    ]


def test_predictions_have_the_expected_columns_and_row_order(fitted):
    table = fitted[0].predictions_
    probabilities = [f"label_probability_{name}" for name in CLASSES]
    assert table.columns == ["id", "label_predicted", *probabilities]
    assert table["id"].equals(NODES["id"])
    np.testing.assert_allclose(table.select(probabilities).sum_horizontal(), 1, atol=1e-5)


def test_saved_model_reproduces_the_predictions_and_metrics(fitted, tmp_path):
    model, nodes = fitted
    model.save(tmp_path / "run")
    loaded = khop.load(tmp_path / "run").set_params(threads=1)
    assert_identical(predict_nodes(loaded, EDGES, nodes), model.predictions_)
    assert loaded.summary() == model.summary()
    assert json.loads((tmp_path / "run" / "metrics.json").read_text()) == model.metrics_


def test_held_out_labels_are_never_inputs(fitted):
    model, nodes = fitted
    for label in ("007", None):
        assert_identical(
            predict_nodes(model, EDGES, replace_labels(nodes, model.split_ != "train", label)),
            model.predictions_,
        )


def test_predictions_are_invariant_to_row_order(fitted):
    model, nodes = fitted
    shuffled = predict_nodes(model, EDGES.reverse(), nodes.sample(fraction=1, shuffle=True, seed=0))
    assert_frame_equal(shuffled.sort("id"), model.predictions_.sort("id"), abs_tol=1e-3)


def test_predicts_without_known_labels(fitted):
    model, nodes = fitted
    assert compute_accuracy(predict_nodes(model, EDGES, nodes.drop("label")), NODES) > 0.85


@pytest.mark.parametrize("case", ["explicit split", "no validation split", "no features"])
def test_fit_is_deterministic_and_independent_of_test_labels(case):
    nodes = NODE_TABLES[case]
    first = fit_node_predictor(EDGES, nodes)
    for label in ("007", "a new class"):
        torch.rand(3)
        second = fit_node_predictor(EDGES, replace_labels(nodes, IS_TEST, label))
        assert_identical(second.predictions_, first.predictions_)
        assert second.metrics_["val"] == first.metrics_["val"]
        assert second.metrics_["test"]["accuracy"] < 0.5


def test_rows_without_a_split_are_not_used_for_training():
    nodes = NODES.with_columns(pl.col("split").replace("test", None))
    first, second = (
        fit_node_predictor(EDGES, nodes),
        fit_node_predictor(EDGES, replace_labels(nodes, pl.col("split").is_null())),
    )
    assert_identical(second.predictions_, first.predictions_)
    assert "test" not in first.metrics_


def test_prediction_is_independent_of_the_label_of_the_predicted_node():
    with_self_loops = pl.concat([EDGES, NODES.select(source="id", target="id")])
    model = fit_node_predictor(with_self_loops, NODES)
    row = (NODES["split"] == "train").arg_max()
    other_label = CLASSES[(row + 1) % 3]
    changed = predict_nodes(
        model, with_self_loops, replace_labels(NODES, pl.col("id") == f"n{row}", other_label)
    )
    assert changed.row(row) == model.predictions_.row(row)
    assert not changed.equals(model.predictions_)


def test_shuffled_labels_give_chance_accuracy():
    nodes = NODES.with_columns(pl.col("label").shuffle(seed=0))
    assert fit_node_predictor(EDGES, nodes).metrics_["test"]["accuracy"] < 0.5


@pytest.mark.parametrize("case", ["explicit split", "no features"])
def test_predicts_unseen_nodes(case):
    nodes, new_ids = NODE_TABLES[case], NODES["id"][-45:].implode()
    old_edges = EDGES.filter(~pl.col("source").is_in(new_ids), ~pl.col("target").is_in(new_ids))
    model = fit_node_predictor(old_edges, nodes[:-45])
    table = pl.concat([nodes[:-45], nodes[-45:].drop("label", "split")], how="diagonal")
    assert compute_accuracy(predict_nodes(model, EDGES, table)[-45:], NODES) > 0.85


def test_prediction_on_a_new_graph_requires_features():
    edges, nodes = make_community_tables(seed=1)
    assert (
        compute_accuracy(
            predict_nodes(fit_node_predictor(EDGES, NODES), edges, nodes.drop("label", "split")),
            nodes,
        )
        > 0.75
    )
    featureless_model = fit_node_predictor(EDGES, NODE_TABLES["no features"])
    assert compute_accuracy(featureless_model.predict(khop.read(edges=EDGES[::2])), NODES) > 0.7
    with pytest.raises(khop.DataError, match="another graph"):
        featureless_model.predict(khop.read(edges=edges))


def test_reported_options_reproduce_a_network(tmp_path):
    model = fit_node_predictor(EDGES, NODES)
    options = next(
        member_info["options"]
        for member_info in model.metrics_["blend"]
        if member_info["kind"] == "network"
    )
    EDGES.write_csv(tmp_path / "edges.csv")
    NODES.write_csv(tmp_path / "nodes.csv")
    table_arguments = [f"--{name}={tmp_path / name}.csv" for name in ("edges", "nodes")]
    arguments = shlex.split(f"--label label --threads 1 {options}")
    assert run(["fit", "nodes", *table_arguments, f"--out={tmp_path / 'run'}", *arguments]) == 0
    (member,), expected = khop.load(tmp_path / "run")._ensemble, model._ensemble.networks[0]
    torch.testing.assert_close(member.model.weights, expected.weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    "model", ["gcn", "sage", "gat", "gatv2", "transformer", "gin", "graphnetwork", "relational"]
)
def test_every_layer_uses_edge_features_or_relations(model, tmp_path):
    """The label is the type of a node's only incoming edge, and independent of other inputs."""
    rng = np.random.default_rng(0)
    edge_types = rng.choice(["a", "b"], len(NODES))
    edges = NODES.select(
        source=pl.col("id").shuffle(seed=0), target="id", edge_type=edge_types, w=2.0
    )
    nodes = NODES.with_columns(label=edge_types)
    edge_option = {"relation" if model == "relational" else "edge_features": "edge_type"}
    fitted = fit_node_predictor(
        edges, nodes, model=model, directed=True, weight="w", epochs=60, **edge_option
    )
    assert fitted.metrics_["test"]["roc_auc"] > 0.95
    fitted.save(tmp_path / "run")
    assert_identical(predict_nodes(khop.load(tmp_path / "run"), edges, nodes), fitted.predictions_)


def test_multiple_labels_may_have_different_task_types():
    row = pl.int_range(pl.len())
    nodes = NODES.with_columns(
        price=pl.when(row % 7 > 0).then(1e9 + (row % 3) * 10 + pl.col("x0") / 10),
        tags=(row % 3).replace_strict({0: "a", 1: "a|b", 2: "b|c"}),
        first=row % 3 == 0,
    )
    model = fit_node_predictor(EDGES, nodes, label=["label", "price", "tags", "first"], epochs=60)
    metrics, table = model.metrics_["test"], model.predictions_
    assert metrics["label"]["accuracy"] > 0.9
    assert metrics["price"]["rmse"] < 4
    assert metrics["tags"]["micro_f1"] > 0.9
    assert metrics["first"]["roc_auc"] > 0.95
    assert (table["tags_predicted"] == nodes["tags"]).mean() > 0.85
    assert table["first_predicted"].dtype == pl.Boolean
    assert "'price', by rmse" in model.summary()


def test_summary_first_reports_a_baseline_that_outperforms_the_model():
    summary = fit_node_predictor(EDGES, NODES, model="mlp").summary()
    assert summary.startswith("A baseline wins on 'label':")


def test_graph_with_only_a_self_loop_gives_finite_predictions():
    model = fit_node_predictor(pl.DataFrame({"source": ["n0"], "target": ["n0"]}), NODES)
    assert model.metrics_["test"]["accuracy"] > 0.45
    assert model.predictions_["label_probability_none"].is_finite().all()


@pytest.mark.parametrize("model", ["gcn", "gat", "gin"])
def test_predictions_are_invariant_to_the_scale_of_edge_weights(model):
    edges = EDGES.with_columns(w=1.0 + pl.int_range(pl.len()) % 3)
    large = fit_node_predictor(edges, NODES, model=model, weight="w")
    small = fit_node_predictor(
        edges.with_columns(pl.col("w") / 2**14), NODES, model=model, weight="w"
    )
    assert_identical(small.predictions_, large.predictions_)


def test_options_accept_numpy_and_pandas_types(tmp_path):
    options = {"features": pd.Index(["x0", "x1"]), "seed": np.int64(1), "directed": np.True_}
    with torch.inference_mode():
        fit_node_predictor(EDGES, NODES, model="gat", heads=3, **options).save(tmp_path / "run")
    loaded = khop.load(tmp_path / "run")
    check_is_fitted(loaded)
    assert loaded.features == ["x0", "x1"]
    with pytest.raises(khop.OptionError, match="would replace"):
        loaded.save(tmp_path / "run", force=True)
    with pytest.raises(khop.DataError, match=r"khop\.read"):
        loaded.predict(NODES)


def test_summary_reports_an_undefined_metric():
    nodes = NODES.with_columns(label=(pl.col("label") == "none") & ~IS_TEST)
    assert (
        "is undefined on the test split" in fit_node_predictor(EDGES, nodes, model="gcn").summary()
    )


def test_follows_sklearn_conventions_without_side_effects(capfd):
    model = khop.NodePredictor(label="label", model="gcn", epochs=5)
    assert repr(model) == "NodePredictor(label='label', model='gcn', epochs=5)"
    assert clone(model).set_params(seed=3).get_params() == model.get_params() | {"seed": 3}
    with pytest.raises(khop.KhopError, match="not fitted"):
        predict_nodes(model, EDGES, NODES)
    state, threads = torch.get_rng_state(), torch.get_num_threads()
    assert model.set_params(threads=1).fit(khop.read(edges=EDGES, nodes=NODES)) is model
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.get_num_threads() == threads
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "gnc"}, "--model cannot be 'gnc'"),
        ({"dropout": 1}, "--dropout cannot be 1"),
        ({"seed": None}, "--seed cannot be None"),
        ({"epochs": 2.5}, "an integer"),
        ({"lr": float("nan")}, "--lr"),
        ({"metric": "rmse"}, "does not apply to the label"),
        ({"model": "gat", "hidden": 10, "heads": 4}, "multiple of --heads"),
        ({"model": "relational"}, "needs --relation"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(khop.OptionError, match=message):
        fit_node_predictor(EDGES, NODES, **options)


@pytest.mark.parametrize(("model", "min_accuracy"), [("gcn", 0.80), ("auto", 0.81)])
def test_cora_accuracy_exceeds_the_threshold(datasets, model, min_accuracy):
    data = khop.read(edges=datasets / "cora/edges.csv", nodes=datasets / "cora/nodes.csv.gz")
    fitted = khop.NodePredictor(label="label", model=model, effort="quick").fit(data)
    assert fitted.metrics_["rows"] == {"train": 140, "val": 500, "test": 1000}
    assert fitted.metrics_["test"]["accuracy"] > min_accuracy


def test_failed_refit_removes_the_fitted_attributes():
    attributes = "metrics_", "split_", "schema_", "notes_"
    model = fit_node_predictor(EDGES, NODES, model="gcn", epochs=5)
    assert all(hasattr(model, name) for name in attributes)
    with pytest.raises(khop.KhopError):
        model.set_params(label="missing").fit(khop.read(EDGES, NODES))
    assert [name for name in attributes if hasattr(model, name)] == []
