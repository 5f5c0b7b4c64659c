"""Labels added after `fit` are inputs to `predict`, but validation and test labels are not."""

from itertools import count

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import khop

# The graph consists of cliques whose nodes share a label. The only feature is noise.
RNG, CLIQUE_COUNT, CLIQUE_SIZE = np.random.default_rng(0), 40, 8
NODE_IDS = np.arange(CLIQUE_COUNT * CLIQUE_SIZE)
NODES = pl.DataFrame(
    {
        "id": NODE_IDS,
        "label": np.array(["a", "b"])[NODE_IDS // CLIQUE_SIZE % 2],
        "x": RNG.normal(size=len(NODE_IDS)),
    }
)
EDGES = pl.DataFrame(
    [(u, v) for u in range(len(NODE_IDS)) for v in range(u - u % CLIQUE_SIZE, u + 1)],
    ["source", "target"],
    orient="row",
)
ID = pl.col("id")
IS_LABELLED_AT_FIT = ID < 240  # At fit, ids from 240 are unlabelled, and ids from 280 are absent.
IS_LABELLED_LATER = ~IS_LABELLED_AT_FIT & (ID % 2 == 0)


def keep_labels(nodes, rows):
    return nodes.with_columns(label=pl.when(rows).then("label"))


def flip_labels(nodes, rows):
    flipped = pl.col("label").replace({"a": "b", "b": "a"})
    return nodes.with_columns(label=pl.when(rows).then(flipped).otherwise("label"))


@pytest.fixture(scope="module", params=["full_batch", "sampled", "store"])
def model_and_predict(request, tmp_path_factory):
    """Return a fitted model, and a function that predicts a node table with its reloaded copy."""
    directory, store_ids = tmp_path_factory.mktemp("labels"), count()

    def read_tables(nodes):
        edges = EDGES.filter(pl.col("source") < len(nodes))
        if request.param == "store":
            return khop.prepare(edges, nodes, out=directory / str(next(store_ids)), label="label")
        return khop.read(edges, nodes)

    schedule = {"epochs": 10} if request.param == "full_batch" else {"steps": 10}
    model = khop.NodePredictor(label="label", effort="quick", hidden=8, threads=1, **schedule)
    model.fit(read_tables(keep_labels(NODES, IS_LABELLED_AT_FIT)[:280])).save(directory / "run")
    loaded = khop.load(directory / "run")
    return model, lambda nodes: loaded.predict(read_tables(nodes))


@pytest.mark.parametrize("has_empty_split", [False, True])
def test_labels_added_after_fit_are_inputs_for_neighbours(model_and_predict, has_empty_split):
    model, predict = model_and_predict
    nodes = keep_labels(NODES, IS_LABELLED_AT_FIT | IS_LABELLED_LATER)
    if has_empty_split:
        nodes = nodes.with_columns(model.split_.extend_constant(None, 40))
    is_correct = predict(nodes)["label_predicted"] == NODES["label"]
    assert is_correct[241::2].mean() == 1


def test_prediction_is_independent_of_the_nodes_own_label(model_and_predict):
    predict, nodes = (
        model_and_predict[1],
        keep_labels(NODES, IS_LABELLED_AT_FIT | IS_LABELLED_LATER),
    )
    before, after = predict(nodes), predict(flip_labels(nodes, ID == 300))
    assert before.row(300) == after.row(300)
    assert before.row(301) != after.row(301)


def test_held_out_labels_are_not_inputs(model_and_predict):
    model, predict = model_and_predict
    nodes = flip_labels(keep_labels(NODES, IS_LABELLED_AT_FIT)[:280], model.split_ != "train")
    assert_frame_equal(predict(nodes), model.predictions_)


def test_labels_marked_val_or_test_are_not_inputs(model_and_predict):
    model, predict = model_and_predict
    marked = NODES.with_columns(model.split_[:240].extend_constant("test", 80))
    assert_frame_equal(predict(marked), predict(keep_labels(NODES, IS_LABELLED_AT_FIT)))
