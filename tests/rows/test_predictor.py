import json
from datetime import timedelta

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from sklearn.metrics import roc_auc_score

import khop
from khop.cli import run
from khop.data.shop import CHURN_QUERY, SHOP_SCHEMA, generate_shop
from tests.rows.databases import (
    START_TIME,
    alter_later_rows,
    delete_later_rows,
    draw_cutoff,
    generate_database,
)

QUICK = {"effort": "quick", "steps": 8}
SUM_QUERY = "PREDICT SUM(events.amount, 0, 30, days) FOR EACH users.user_id"


@pytest.fixture(scope="module")
def shop():
    return generate_shop(6_000, seed=0)


def create_labels(tables, rng, cutoff_count=6):
    """Return random labels for each user, at cutoffs after every user's time."""
    times = [START_TIME + timedelta(days=181 + 25 * i) for i in range(cutoff_count)]
    labels = tables["users"].select("user_id").join(pl.DataFrame({"time": times}), how="cross")
    return labels.with_columns(label=rng.integers(2, size=len(labels)))


def keep_every_member(prior, *_):
    """Give each candidate a weight, so that a test covers those that validation would drop."""
    return prior.with_weights([0.3] * len(prior))


@pytest.mark.parametrize("seed", range(4))
def test_later_rows_change_no_prediction(seed, monkeypatch):
    monkeypatch.setattr("khop.tasks.base.fit_ensemble", keep_every_member)
    tables, schema = generate_database(seed)
    query = (
        SUM_QUERY if list(schema["events"]["foreign_keys"].values()).count("users") == 1 else None
    )
    labels = None if query else create_labels(tables, np.random.default_rng(seed))
    data = khop.read(database=tables, schema=schema, labels=labels)
    model, cutoff = khop.RowPredictor(query=query, **QUICK).fit(data), draw_cutoff(seed)
    expected = model.predict(khop.read(database=tables), at=cutoff)
    assert expected[:, -1].n_unique() > 5
    for change in delete_later_rows, alter_later_rows:
        actual = model.predict(khop.read(database=change(tables, schema, cutoff)), at=cutoff)
        assert_frame_equal(actual, expected, rel_tol=1e-5, abs_tol=1e-5)


def test_later_rows_and_test_labels_change_no_fit():
    tables, schema = generate_database(5)
    labels = create_labels(tables, np.random.default_rng(0))
    cutoff = labels["time"].max()
    is_test, is_val = pl.col("time") == cutoff, pl.col("time") == cutoff - timedelta(days=25)
    split = pl.when(is_test).then(pl.lit("test")).when(is_val).then(pl.lit("val"))
    labels = labels.with_columns(split=split.otherwise(pl.lit("train")))
    flipped = labels.with_columns(
        label=pl.when(is_test).then(1 - pl.col("label")).otherwise("label")
    )
    first, second = (
        khop.RowPredictor(label_delay="25 days", **QUICK)
        .fit(khop.read(database=database, schema=schema, labels=table))
        .predictions_
        for database, table in [
            (tables, labels),
            (alter_later_rows(tables, schema, cutoff), flipped),
        ]
    )
    assert first[:, -1].n_unique() > 5
    assert_frame_equal(first, second)


@pytest.mark.parametrize("is_forecast", [True, False])
def test_random_labels_score_at_chance(is_forecast):
    tables, schema = generate_database(2, user_count=400 if is_forecast else 3_000)
    labels = create_labels(tables, np.random.default_rng(0), 6 if is_forecast else 1)
    options = {"label_delay": "25 days"} if is_forecast else {}
    data = khop.read(
        database=tables, schema=schema, labels=labels if is_forecast else labels.drop("time")
    )
    metrics = khop.RowPredictor(**options, **QUICK).fit(data).metrics_
    for result in metrics, metrics["baselines"]["aggregates"]:
        assert abs(result["test"]["roc_auc"] - 0.5) < 0.08


def test_commands_forecast_churn(shop, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "shop").mkdir()
    for name, table in shop.items():
        table.write_csv(f"shop/{name}.csv")
    fit = ["fit", "rows", "--database", "shop", "--query", CHURN_QUERY, "--out", "run"]
    assert run([*fit, "--effort", "quick", "--steps", "8", "--json"]) == 0
    metrics = json.loads(capsys.readouterr().out)
    assert set(metrics["baselines"]) == {"constant", "own_table", "past_labels", "aggregates"}
    assert metrics["test"]["roc_auc"] > metrics["baselines"]["own_table"]["test"]["roc_auc"] + 0.05

    fitted = pl.read_csv("run/predictions.csv")
    fitted[:, :2].write_csv("examples.csv")
    predict = ["predict", "run", "--database", "shop"]
    assert run([*predict, "--labels", "examples.csv", "--out", "again.csv"]) == 0
    assert_frame_equal(pl.read_csv("again.csv"), fitted.drop("split"), abs_tol=1e-5)
    assert run([*predict, "--out", "churn.csv"]) == 0
    assert pl.read_csv("churn.csv").columns == fitted.columns[:-1]


def test_row_order_changes_no_prediction(shop):
    shuffled = {
        name: table.sample(fraction=1, shuffle=True, seed=0) for name, table in shop.items()
    }
    first, second = (
        khop.RowPredictor(query=CHURN_QUERY, **QUICK)
        .fit(khop.read(database=tables, schema=SHOP_SCHEMA))
        .predictions_
        for tables in (shop, shuffled)
    )
    assert_frame_equal(first.sort(first.columns[:2]), second.sort(first.columns[:2]), abs_tol=1e-4)


def create_payments(row_count=3_000):
    rng = np.random.default_rng(0)
    days = np.sort(rng.integers(4 * 365, size=row_count))
    amount, merchant = rng.lognormal(3, 1, row_count), rng.integers(60, size=row_count)
    payments = pl.DataFrame(
        {"payment_id": range(row_count), "merchant_id": merchant, "amount": amount}
    )
    time = pl.Series(np.datetime64("2020-01-01", "us") + days.astype("timedelta64[D]"))
    merchants = pl.DataFrame({"merchant_id": range(60)})
    return {"payments": payments.with_columns(time=time), "merchants": merchants}, rng


def test_serial_numbers_and_years_are_not_inputs():
    tables, rng = create_payments()
    payments = tables["payments"]
    late_rate = 0.3 * pl.col("payment_id") / len(payments)  # A trend that serial numbers would fit.
    tables["payments"] = payments.with_columns(
        invoice=1_000 + pl.col("payment_id") // 3,
        quarter=pl.col("time").dt.year() * 4 + pl.col("time").dt.quarter(),
        label=pl.Series(rng.random(len(payments))) < late_rate + 0.6 * (pl.col("amount") > 30),
    )
    model = khop.RowPredictor(table="payments", label="label", model="boosting", effort="quick")
    model.fit(khop.read(database=tables))
    assert set(model.schema_.node_types["payments"].encoder.dropped_columns) == {
        "invoice",
        "quarter",
    }
    assert model.metrics_["test"]["roc_auc"] > 0.75


def test_earlier_labels_are_inputs_only_with_a_delay():
    tables, rng = create_payments()
    payments = tables["payments"]
    risk = rng.choice([0.05, 0.9], 60)[payments["merchant_id"]]
    tables["payments"] = payments.drop("amount").with_columns(label=rng.random(len(risk)) < risk)
    options = {"table": "payments", "label": "label", "model": "boosting", "effort": "quick"}
    data = khop.read(database=tables)
    assert (
        khop.RowPredictor(label_delay="7 days", **options).fit(data).metrics_["test"]["roc_auc"]
        > 0.85
    )
    aggregator = khop.RowPredictor(**options).fit(data)._model.features.aggregator
    assert not any(block.reads_label_table for block in aggregator.blocks)


def test_mae_selects_the_median():
    tables, rng = create_payments()
    amount = tables["payments"]["amount"].to_numpy()
    label = amount + (rng.random(len(amount)) < 0.2) * 500  # The mean is 100 above the median.
    tables["payments"] = tables["payments"].with_columns(label=label)
    model = khop.RowPredictor(table="payments", label="label", metric="mae", **QUICK)
    predicted = model.fit(khop.read(database=tables)).predictions_["label_predicted"].to_numpy()
    assert np.median(abs(predicted - amount)) < 5


def test_cutoff_after_the_export_ends_gives_less_certain_but_similar_predictions(shop, capsys):
    data = khop.read(database=shop, schema=SHOP_SCHEMA)
    model = khop.RowPredictor(query=CHURN_QUERY, model="boosting", effort="quick").fit(data)
    end_time = (current := model.predict(data))[0, 1]
    later, much_later = (
        model.predict(data, at=end_time + timedelta(days=days)) for days in (80, 2_000)
    )
    assert abs(later[:, -1].mean() - current[:, -1].mean()) < 0.05  # Silence is not churn.
    assert np.corrcoef(much_later[:, -1], current[:, -1])[0, 1] > 0.8
    assert much_later[:, -1].std() < 0.8 * current[:, -1].std()
    data = khop.read(database=shop | {"order_items": shop["order_items"].clear()})
    model.set_params(quiet=False).predict(data, at=end_time + timedelta(days=2_000))
    notes = capsys.readouterr().err
    assert "long after the latest row" in notes and "no rows in 'order_items'" in notes


def test_prediction_without_known_labels_uses_the_models_that_read_none():
    tables, rng = create_payments()
    payments = tables["payments"]
    risk = rng.choice([0.0, 0.5], 60)[payments["merchant_id"]] + 0.4 * (payments["amount"] > 20)
    label = pl.Series(rng.random(len(risk)) < risk.to_numpy())
    labels = payments.select("payment_id", "time", label=label)
    model = khop.RowPredictor(label_delay="7 days", model="mlp", **QUICK | {"steps": 64})
    model.fit(khop.read(database=tables, labels=labels))
    test = model.split_ == "test"
    y_pred = model.predict(khop.read(database=tables, labels=labels.drop("label")))[:, -1]
    expected = model.metrics_["baselines"]["without_labels"]["test"]["roc_auc"]
    assert roc_auc_score(label.filter(test), y_pred.filter(test)) == pytest.approx(expected)


@pytest.mark.parametrize("is_ignored", [False, True])
def test_foreign_key_to_a_short_table_is_a_category(is_ignored):
    tables, _ = create_payments()
    tables["payments"] = tables["payments"].with_columns(
        label=(pl.col("merchant_id") % 2 == 0) ^ (pl.col("payment_id") % 7 == 0)
    )
    ignore = ["payments.merchant_id"] * is_ignored
    model = khop.RowPredictor(table="payments", label="label", ignore=ignore, model="mlp")
    auc = model.fit(khop.read(database=tables)).metrics_["test"]["roc_auc"]
    assert auc < 0.6 if is_ignored else auc > 0.8


def test_foreign_key_as_the_label_is_not_followed():
    tables, rng = create_payments()
    statuses = pl.DataFrame({"status_id": [1, 2, 3], "fee": [0.5, 1.5, 2.5]})
    status_id = rng.integers(1, 4, len(tables["payments"]))
    tables |= {
        "statuses": statuses,
        "payments": tables["payments"].with_columns(status_id=status_id),
    }
    data = khop.read(database=tables)
    model = khop.RowPredictor(table="payments", label="status_id", **QUICK).fit(data)
    assert model.metrics_["test"]["accuracy"] < 0.45
    assert set(model.predict(data)["status_id_predicted"]) <= {1, 2, 3}


def test_date_and_duration_options_are_saved(tmp_path):
    tables, rng = create_payments()
    tables["payments"] = tables["payments"].with_columns(
        label=rng.random(len(tables["payments"])) < 0.5
    )
    data, end_time = khop.read(database=tables), tables["payments"]["time"].max()
    for options in {"at": end_time}, {"label_delay": timedelta(days=2)}:
        model = khop.RowPredictor(label="label", model="boosting", effort="quick", **options)
        model.fit(data).save(tmp_path / "run", force=True)
        assert_frame_equal(khop.load(tmp_path / "run").predict(data), model.predict(data))


@pytest.mark.parametrize(
    "options", [{"model": "sage", "heads": 2}, {"model": "boosting", "depth": 2}]
)
def test_option_that_the_model_ignores_is_an_error(options, shop):
    with pytest.raises(khop.KhopError, match="does not apply to --model"):
        khop.RowPredictor(query=CHURN_QUERY, **options).fit(khop.read(database=shop))


def test_data_type_error_names_the_database_argument(shop):
    with pytest.raises(khop.KhopError, match=r"khop.read\(database="):
        khop.RowPredictor(query=CHURN_QUERY).fit(shop)
