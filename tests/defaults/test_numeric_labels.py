"""The default task, link function and loss for numeric labels."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy.stats import spearmanr

import khop

NODE_COUNT = 1000
RNG = np.random.default_rng(0)
X, NOISE = RNG.normal(size=(2, NODE_COUNT))
SKEWED = np.exp(2 * (0.8 * X + 0.6 * NOISE))
SMALL_MODEL = {"model": "sage", "hidden": 16, "epochs": 60}


def make_tables(**columns):
    node_count = len(next(iter(columns.values())))
    source, target = np.random.default_rng(1).integers(node_count, size=(2, 3 * node_count))
    edges = pl.DataFrame({"source": source, "target": target})
    return {"edges": edges, "nodes": pl.DataFrame({"id": range(node_count), **columns})}


def fit_nodes(labels, name="y", **options):
    data = khop.read(**make_tables(x=X[: len(labels)], **{name: labels}))
    return khop.NodePredictor(label=name, effort="quick", threads=1, **options).fit(data), data


def infer_task(labels, name="label", features=None):
    columns = {} if features is None else {f"x{k}": x for k, x in enumerate(features.T)}
    data = khop.read(**make_tables(**{name: labels}, **columns))
    return khop.inspect(data, label=name).to_dict()["labels"][name]["task"]


def test_skewed_label_predictions_are_positive_and_match_the_no_graph_baseline():
    x, noise = np.random.default_rng(0).normal(size=(2, 3000))
    data = khop.read(**make_tables(x=x, y=np.exp(2 * (0.8 * x + 0.6 * noise))))
    model = khop.NodePredictor(label="y", effort="quick", hidden=16, epochs=60, threads=1).fit(data)
    baselines = model.metrics_["baselines"]
    assert model.predictions_["y_predicted"].min() > 0
    assert model.metrics_["test"]["rmse"] <= baselines["no_graph"]["test"]["rmse"]
    assert model.metrics_["test"]["mae"] < 0.75 * baselines["constant"]["test"]["mae"]


def test_skewed_label_predictions_beat_the_no_graph_baseline_on_an_informative_graph():
    tables = make_tables(x=X)
    edge_index = tables["edges"].to_numpy().T
    sums = np.bincount(edge_index.ravel(), X[edge_index[::-1].ravel()], NODE_COUNT)
    means = sums / np.bincount(edge_index.ravel(), minlength=NODE_COUNT).clip(1)
    tables["nodes"] = tables["nodes"].with_columns(y=np.exp(2 * means + 0.2 * NOISE))
    model = khop.NodePredictor(label="y", effort="quick", hidden=16, epochs=60, threads=1)
    metrics = model.fit(khop.read(**tables)).metrics_
    assert metrics["test"]["mae"] < 0.6 * metrics["baselines"]["no_graph"]["test"]["mae"]


@pytest.mark.parametrize(
    ("name", "labels", "minimum", "maximum"),
    [
        ("revenue", np.where(X + NOISE > 0.5, 50 * SKEWED, 0), 0, np.inf),
        ("visits", RNG.poisson(np.exp(X)), 0, np.inf),
        ("loss", -SKEWED, -np.inf, 0),
        ("share", 1 / (1 + np.exp(-3 * X - NOISE)), 0, 1),
        ("rating", (6 + 4 * X + NOISE).round().clip(0, 10), 0, 10),
        ("percent", (50 + 40 * X + 5 * NOISE).clip(0, 100), 0, 100),
    ],
)
def test_predictions_stay_in_the_domain_of_the_label(name, labels, minimum, maximum, tmp_path):
    model, data = fit_nodes(labels, name, **SMALL_MODEL)
    predicted = model.predictions_[f"{name}_predicted"].to_numpy()
    assert minimum <= predicted.min() <= predicted.max() <= maximum
    assert predicted.mean() == pytest.approx(labels.mean(), rel=0.3)
    assert abs(spearmanr(predicted, X).statistic) > 0.8
    model.save(tmp_path / "run")
    assert_allclose(khop.load(tmp_path / "run").predict(data)[:, 1], predicted, rtol=1e-5)


def test_skewed_label_predictions_are_positive_with_sampled_training():
    model, _ = fit_nodes(SKEWED, model="sage", batch_size=128, steps=60, label_inputs=True)
    assert model.predictions_["y_predicted"].min() > 0
    assert np.corrcoef(model.predictions_["y_predicted"].log(), X)[0, 1] > 0.8


def test_skewed_graph_label_predictions_are_positive():
    graphs = {"graph_id": range(300), "y": SKEWED[:300]}
    data = khop.read(graphs=graphs, nodes={"graph_id": range(300), "x": X[:300]})
    model = khop.GraphPredictor(label="y", effort="quick", hidden=16, epochs=10).fit(data)
    assert model.predictions_["y_predicted"].min() > 0
    assert np.corrcoef(model.predictions_["y_predicted"].log(), X[:300])[0, 1] > 0.8


@pytest.mark.parametrize(
    ("name", "labels"),
    [
        ("n_orders", np.arange(NODE_COUNT) % 19),
        ("userRating", np.arange(NODE_COUNT) % 11),
        ("stars", np.arange(NODE_COUNT) % 5 + 1),
        ("label", RNG.poisson(np.exp(1 + 0.6 * X)).clip(max=18)),
        ("label", RNG.geometric(0.35, NODE_COUNT) - 1),
        ("label", RNG.binomial(10, 0.6, NODE_COUNT)),
    ],
)
def test_name_or_histogram_implies_regression(name, labels):
    assert infer_task(labels, name) == "regress"


@pytest.mark.parametrize("seed", range(3))
def test_capped_counts_and_high_ratings_are_quantities_without_features(seed):
    rng = np.random.default_rng(seed)
    assert infer_task((rng.geometric(0.25, 5000) - 1).clip(max=18), "y") == "regress"
    assert infer_task(rng.normal(8, 2.5, 300).round().clip(0, 10), "y") == "regress"


def test_features_distinguish_class_codes_from_quantities():
    rng, numbers = np.random.default_rng(0), np.arange(NODE_COUNT) % 30
    noise = rng.normal(size=(NODE_COUNT, 4))
    codes = 100 + numbers
    assert infer_task(codes, features=noise + rng.normal(size=(30, 4))[numbers]) == "classify"
    assert infer_task(codes, features=noise + numbers[:, None] / 10) == "regress"


@pytest.mark.parametrize("name", ["price_range", "age_band", "spend_tier"])
def test_bin_indices_are_classes(name):
    assert infer_task(np.arange(100) % 4, name) == "classify"


def test_trailing_plus_is_a_lower_bound():
    labels = np.where(X > 0.5, "5+", (0.1 * NOISE).round(3).astype(str))
    model, _ = fit_nodes(labels, **SMALL_MODEL)
    assert model.predictions_["y_predicted"].filter(X > 1).mean() > 4


def test_ranges_among_decimals_are_rejected():
    labels = [f"{k}-{k + 1}" if k % 5 == 0 else f"{k / 7:.2f}" for k in range(300)]
    with pytest.raises(khop.DataError, match=r"'0-1'.*is not a number"):
        infer_task(labels)


def test_features_determine_whether_uniform_values_are_ordered():
    labels = (X + 0.7 * NOISE).argsort().argsort() * 11 // NODE_COUNT
    shuffled = np.random.default_rng(0).permutation(11)[labels]
    assert infer_task(labels, features=X[:, None]) == "regress"
    assert infer_task(shuffled, features=X[:, None]) == "classify"


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("label", [100] * 10),
        ("label", [400 // rank for rank in range(1, 20)]),
        ("label", [512 >> rank for rank in range(10)]),
        ("label", [rank**2 for rank in range(1, 13)]),
        ("label", [351, 217, 418, 818, 426, 298, 180]),
        ("age_group", [5, 20, 60, 120, 160, 120, 60, 20, 5]),
        ("class", [10] * 100),
    ],
)
def test_class_numbers_are_classified(name, counts):
    labels = np.arange(len(counts)).repeat(counts)
    rng = np.random.default_rng(0)
    features = rng.normal(size=(len(counts), 6))[labels] + rng.normal(size=(len(labels), 6))
    assert infer_task(labels, name) == infer_task(labels, name, features) == "classify"


@pytest.mark.parametrize("name", ["wiki", "email_eu_core"])
def test_class_numbers_of_public_graphs_are_classified(datasets, name):
    data = khop.read(datasets / name / "edges.txt", datasets / name / "labels.txt")
    (label,) = khop.inspect(data).to_dict()["labels"].values()
    assert label["task"] == "classify"


@pytest.mark.parametrize(("below", "above"), [("<", ">"), ("<= ", ">="), ("≤", "≥ ")])
def test_censored_decimals_imply_regression(below, above):
    labels = [f"{2 + k / 120:.3f}" for k in range(48)] + [f"{below}2.0", f"{above}2.4"] * 6
    assert infer_task(labels) == "regress"


@pytest.mark.parametrize("labels", [["<=50K", ">50K"], ["<18", "18-25", ">25"], ["1", "2", ">2"]])
def test_interval_labels_are_classes(labels):
    assert infer_task(labels * 20) == "classify"


@pytest.mark.parametrize("use_store", [False, True])
def test_loss_and_metrics_are_one_sided_for_censored_labels(use_store, tmp_path):
    # Most bounds are far from the true value, so treating them as exact would bias the fit.
    values = 10 + X
    is_censored = np.arange(NODE_COUNT) % 3 == 0
    labels = np.where(is_censored, np.where(X > 0, ">2.0", "<30"), values.round(3).astype(str))
    tables = make_tables(x=X, y=labels)
    data = (
        khop.prepare(**tables, label="y", out=tmp_path / "s") if use_store else khop.read(**tables)
    )
    options = {"model": "sage", "batch_size": 128, "steps": 200} if use_store else SMALL_MODEL
    model = khop.NodePredictor(label="y", effort="quick", threads=1, **options).fit(data)
    errors = model.predictions_["y_predicted"].to_numpy() - values
    assert abs(errors).mean() < 0.5
    is_test = (model.split_ == "test").to_numpy()
    expected_mae = abs(errors * ~is_censored)[is_test].mean()
    assert model.metrics_["test"]["mae"] == pytest.approx(expected_mae, abs=1e-3)


def test_satisfied_bounds_do_not_bias_the_forest():
    x = X[:300]
    labels = np.where(np.arange(300) % 3 == 0, "<30", (10 + x).round(3).astype(str))
    tables = {"graph_id": range(300), "y": labels}, {"graph_id": range(300), "x": x}
    model = khop.GraphPredictor(model="mlp", hidden=8, epochs=1, threads=1)
    metrics = model.fit(khop.read(graphs=tables[0], nodes=tables[1])).metrics_
    assert metrics["baselines"]["no_edges"]["test"]["mae"] < 0.5


def test_violated_bounds_shift_the_prediction():
    labels = np.where(X > 0.5, ">5", (0.1 * NOISE).round(3).astype(str))
    model, _ = fit_nodes(labels, **SMALL_MODEL)
    assert model.predictions_["y_predicted"].filter(X > 1).mean() > 4


def test_duplicate_test_ids_do_not_imply_multilabel_with_a_separate_split_table():
    tables = make_tables(part=["train"] * 6 + ["val"] * 2 + ["test"] * 4)
    labels = pl.DataFrame({"id": [*range(12), 8, 9, 10], "y": ["a", "b"] * 6 + ["c"] * 3})
    data = khop.read(tables["edges"], [labels, tables["nodes"]])
    with pytest.raises(khop.DataError, match="is repeated"):
        khop.inspect(data, label="y", split="part")
