"""In a bipartite graph, a user and an item with the same id are different nodes."""

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import khop
from tests.tasks.links.datasets import fit_model, make_purchases

PURCHASES = make_purchases()
NEW_ROWS = pl.DataFrame({"customer": [7, 7, 500], "product": [500, 3, 7], "day": 120})


def prefix_item_ids(frame):
    return frame.with_columns(product="i" + pl.col("product").cast(str))


@pytest.fixture(scope="module")
def models():
    """Return models fitted on overlapping and on disjoint ids, with the same temporal split."""
    options = {"bipartite": True, "time": "day", "model": "lightgcn", "epochs": 3}
    return fit_model(PURCHASES, **options), fit_model(prefix_item_ids(PURCHASES), **options)


def test_shared_ids_do_not_affect_the_metrics(models):
    shared, disjoint = models
    assert shared.metrics_ == disjoint.metrics_


@pytest.mark.parametrize("edges", [PURCHASES, NEW_ROWS], ids=["all rows", "new rows only"])
def test_shared_ids_do_not_affect_recommendations(models, edges):
    shared, disjoint = models
    actual = shared.predict(khop.read(edges), top=3)
    expected = disjoint.predict(khop.read(prefix_item_ids(edges)), top=3)
    assert_frame_equal(prefix_item_ids(actual), expected)


def test_shared_ids_do_not_affect_explanations(models):
    shared, disjoint = models
    actual = shared.explain(khop.read(PURCHASES), 7, 7)
    expected = disjoint.explain(khop.read(prefix_item_ids(PURCHASES)), 7, "i7")
    assert actual.to_dict()["score"] == expected.to_dict()["score"]
    expected_nodes = expected.nodes.with_columns(pl.col("node").str.replace("=i", "="))
    assert_frame_equal(actual.nodes, expected_nodes)


def test_links_between_equal_or_swapped_ids_are_split_independently():
    users, items = pl.int_range(400, eager=True), pl.int_range(400, eager=True) + 1
    blocks = (users, users), (users, items), (items, users)
    edges = pl.concat(pl.DataFrame({"user": user, "item": item}) for user, item in blocks)
    model = fit_model(edges, bipartite=True, model="lookup", epochs=1)
    assert model.metrics_["rows"] == {"train": 1020, "val": 60, "test": 120}
    equal, forward, swapped = (model.split_[start : start + 400] for start in (0, 400, 800))
    assert set(equal) == {"train", "val", "test"}  # A self-loop would always be in "train".
    assert (swapped.filter(forward == "test") == "test").mean() < 0.3
