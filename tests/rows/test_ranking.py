"""Recommendations from a query with RANK TOP."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import khop
from khop.data.shop import SHOP_SCHEMA, generate_shop
from khop.metrics.ranking import compute_top_k_metrics
from tests.rows.databases import alter_later_rows, delete_later_rows
from tests.rows.example_tables import to_date

QUERY = (
    "PREDICT LIST_DISTINCT(order_items.product_id, 0, 60) RANK TOP 5 FOR EACH customers.customer_id"
)
TABLES = generate_shop(4_000, 0)


def read(tables):
    return khop.read(database=tables, schema=SHOP_SCHEMA)


@pytest.fixture(scope="module")
def model():
    return khop.RowPredictor(query=QUERY, effort="quick", model="boosting").fit(read(TABLES))


def test_metrics_count_true_items_that_were_not_recommended():
    metrics = compute_top_k_metrics(np.array([[1, 0, 1], [0, 1, 0]], bool), np.array([5, 1]))
    assert metrics["map@3"] == pytest.approx([(1 + 2 / 3) / 3, 1 / 2])
    assert metrics["recall@3"] == pytest.approx([2 / 5, 1])
    assert metrics["ndcg@3"] == pytest.approx([1.5 / (1.5 + 1 / np.log2(3)), 1 / np.log2(3)])


def test_reported_recall_follows_from_the_predictions_and_beats_popularity(model, tmp_path):
    model.save(tmp_path / "run")
    predictions = pl.read_csv(tmp_path / "run" / "predictions.csv", try_parse_dates=True)
    assert predictions.columns == ["customer_id", "cutoff", "product_id", "rank", "score", "split"]
    keys, age = ["customer_id", "cutoff"], pl.col("order_time") - pl.col("cutoff")
    predictions = predictions.filter(split="test")
    purchases = TABLES["order_items"].join(TABLES["orders"], "order_id")
    truth = predictions.select(keys).unique().join(purchases, "customer_id")
    truth = truth.filter(age > pl.duration(days=0), age <= pl.duration(days=60))
    joined = (
        truth.select(*keys, "product_id").unique().join(predictions, [*keys, "product_id"], "left")
    )
    recall = joined.group_by(keys).agg(pl.col("rank").is_not_null().mean())["rank"].mean()
    assert model.metrics_["test"]["recall@5"] == pytest.approx(recall)
    assert recall > model.metrics_["baselines"]["recent_popularity"]["test"]["recall@5"]
    assert khop.load(tmp_path / "run").predict(read(TABLES)).equals(model.predict(read(TABLES)))


def test_recommendations_ignore_later_rows_and_row_order(model):
    cutoff = to_date(4 * 365)
    expected = model.predict(read(TABLES), at=cutoff)
    assert len(expected) == 5 * (TABLES["customers"]["signup_time"] <= cutoff).sum()
    for change in delete_later_rows, alter_later_rows:
        tables = {name: t.reverse() for name, t in change(TABLES, SHOP_SCHEMA, cutoff).items()}
        assert_frame_equal(model.predict(read(tables), at=cutoff), expected, check_row_order=False)


def test_no_history_gives_no_recommendations(model):
    empty = {name: TABLES[name].clear() for name in ("orders", "order_items")}
    assert model.predict(read(TABLES | empty)).is_empty()
    empty["order_items"] = empty["order_items"].cast(pl.String)  # As an empty CSV file is read.
    assert model.predict(read(TABLES | empty)).is_empty()


def test_values_that_are_not_keys_can_be_ranked():
    visits = pl.DataFrame({"user_id": np.arange(900) % 30})
    visits = visits.with_columns(
        page="page " + (pl.col("user_id") % 7).cast(str),
        time=pl.Series([to_date(row // 10) for row in range(900)]),
    )
    data = khop.read(database={"users": visits[["user_id"]].unique(), "visits": visits})
    query = "PREDICT LIST_DISTINCT(visits.page, 0, 9) RANK TOP 2 FOR EACH users.user_id"
    predictions = khop.RowPredictor(query=query, effort="quick").fit(data).predict(data)
    first = predictions.filter(rank=1).sort("user_id")
    assert first["page"].to_list() == [f"page {user % 7}" for user in range(30)]


def test_explain_is_refused(model):
    with pytest.raises(khop.KhopError, match="RANK TOP model cannot be explained"):
        model.explain(read(TABLES), 1)
