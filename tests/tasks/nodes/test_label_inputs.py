"""Tests of known labels as model inputs, and of prediction without known labels."""

import polars as pl
import pytest

import khop
from tests.tasks.datasets import compute_accuracy, fit_node_predictor, make_community_tables

EDGES, NODES = make_community_tables()
OTHER_EDGES, OTHER_NODES = make_community_tables(seed=1)  # Another graph, with the same ids.


@pytest.fixture(scope="module")
def model():
    return fit_node_predictor(EDGES, NODES.drop("split"), label_inputs=True)


def predict_nodes(model, edges, nodes):
    return model.predict(khop.read(edges, nodes))


def test_training_split_is_not_applied_to_another_graph_with_the_same_ids(model):
    with_split = predict_nodes(model, OTHER_EDGES, OTHER_NODES.with_columns(split=pl.lit("train")))
    assert predict_nodes(model, OTHER_EDGES, OTHER_NODES.drop("split")).equals(with_split)


def test_split_column_selects_the_label_inputs(model, capsys):
    without_labels = predict_nodes(model, OTHER_EDGES, OTHER_NODES.drop("label"))
    with_split = predict_nodes(model.set_params(quiet=False), OTHER_EDGES, OTHER_NODES)
    assert (
        compute_accuracy(with_split, OTHER_NODES)
        >= compute_accuracy(without_labels, OTHER_NODES)
        > 0.8
    )
    assert not with_split.equals(without_labels)
    assert (
        f"Using {(OTHER_NODES['split'] == 'train').sum()} known labels" in capsys.readouterr().err
    )


def test_members_with_label_inputs_are_unused_when_no_label_is_known(model):
    fallback_members = [
        member for member in model.metrics_["blend"] if member["weight_without_labels"]
    ]
    assert fallback_members and all(
        "--no-label-inputs" in member["options"] for member in fallback_members
    )
    without_labels = predict_nodes(model, EDGES, NODES.drop("label", "split")).filter(
        model.split_ == "test"
    )
    assert compute_accuracy(without_labels, NODES) == pytest.approx(
        model.metrics_["without_labels"]["test"]["accuracy"]
    )


def test_unlabelled_component_is_predicted_as_a_separate_graph(model):
    edges = OTHER_EDGES.select(pl.all() + "'")
    nodes = OTHER_NODES.drop("label", "split").with_columns(pl.col("id") + "'")
    combined_tables = (
        pl.concat([EDGES, edges]),
        pl.concat([NODES.drop("split"), nodes], how="diagonal"),
    )
    combined = predict_nodes(model, *combined_tables)[len(NODES) :]
    separate = predict_nodes(model, edges, nodes)
    assert combined["label_predicted"].equals(separate["label_predicted"])


def test_featureless_model_rejects_a_small_unrelated_graph():
    edges, nodes = make_community_tables(3000)
    featureless_model = fit_node_predictor(
        edges, nodes.select("id", "label"), model="sage", epochs=5
    )
    with pytest.raises(khop.DataError, match="another graph"):
        featureless_model.predict(khop.read(make_community_tables(33, seed=1)[0]))
    assert len(featureless_model.predict(khop.read(edges[:40]))) > 40
