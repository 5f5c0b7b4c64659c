"""Examples from a label table, and from a column of the entity table."""

import numpy as np
import polars as pl
import pytest

from khop.errors import KhopError
from tests.rows.example_tables import link_tables, make_examples, reload_examples, to_date, to_days

RNG = np.random.default_rng(0)
TABLES = {
    "customers": pl.DataFrame(
        {"id": range(100, 160), "age": RNG.random(60), "segment": RNG.choice(["a", "b"], 60)}
    ),
    "orders": pl.DataFrame(
        {
            "id": range(200),
            "customer_id": RNG.integers(100, 160, 200),
            "time": [to_date(day) for day in range(200)],
            "returned": RNG.random(200) < 0.3,
        }
    ),
}
SCHEMA = {
    "customers": {"primary_key": "id"},
    "orders": {
        "primary_key": "id",
        "time_column": "time",
        "foreign_keys": {"customer_id": "customers"},
    },
}


def make_labels(days=range(0, 200, 10)):
    rows = [(key, to_date(day), (key + day // 10) % 2) for day in days for key in range(100, 160)]
    frame = pl.DataFrame(rows, ["customer_id", "as_of", "churn"], orient="row")
    return frame.sample(fraction=1, shuffle=True, seed=0)


def list_split_days(examples):
    split, days = examples.split, to_days(examples.time)
    return [sorted(set(days[mask])) for mask in (split.train, split.val, split.test)]


def test_label_table_gives_one_example_per_row_split_by_time():
    labels = make_labels()
    problem, examples, _ = make_examples(TABLES, SCHEMA, labels)
    assert (problem.table, problem.is_forecast) == ("customers", True)
    assert examples.keys.equals(labels.select("customer_id", "as_of"))
    assert (examples.index == labels["customer_id"].to_numpy() - 100).all()
    assert (examples.targets[0].values == labels["churn"].to_numpy()).all()
    assert list_split_days(examples) == [list(range(0, 140, 10)), [140, 150, 160], [170, 180, 190]]
    assert examples.known_labels is None


def test_label_delay_separates_the_windows_and_dates_the_known_labels():
    _, examples, _ = make_examples(TABLES, SCHEMA, make_labels(), label_delay="25 days")
    assert list_split_days(examples) == [list(range(0, 100, 10)), [120, 130, 140], [170, 180, 190]]
    assert (to_days(examples.known_labels.time) == to_days(examples.time) + 25).all()


@pytest.mark.parametrize(
    ("days", "expected"),
    [([0], [[0], [0], [0]]), ([0, 10], [[0], [10], [10]]), ([0, 10, 20], [[0], [10], [20]])],
)
def test_few_cutoffs_fill_every_split(days, expected):
    assert list_split_days(make_examples(TABLES, SCHEMA, make_labels(days))[1]) == expected


def test_given_split_without_val_rows_holds_out_the_latest_training_cutoffs():
    is_test = pl.col("as_of") >= to_date(140)
    labels = make_labels().with_columns(
        split=pl.when(is_test).then(pl.lit("test")).otherwise(pl.lit("train")),
        churn=pl.when(is_test).then(7).otherwise("churn"),
    )
    _, examples, _ = make_examples(TABLES, SCHEMA, labels)
    assert list_split_days(examples)[1] == [120, 130]
    assert examples.targets[0].label.classes == ["0", "1"]


def test_cutoffs_as_unix_times_are_found_without_a_conventional_name():
    labels = make_labels().with_columns(pl.col("as_of").dt.epoch("s"))
    problem, examples, _ = make_examples(TABLES, SCHEMA, labels)
    assert problem.time_column == "as_of"
    assert (examples.time == labels["as_of"].to_numpy()).all()


def test_composite_key_and_text_times():
    lines = pl.DataFrame({"shop": ["a", "b"] * 20, "line": np.arange(40) // 2, "x": range(40)})
    labels = lines.select("line", "shop", day=pl.lit("2020-03-01"), y=pl.col("x") / 3).reverse()
    schema = {"lines": {"primary_key": ["shop", "line"]}}
    _, examples, _ = make_examples({"lines": lines}, schema, labels)
    assert examples.index.tolist() == list(range(39, -1, -1))
    assert set(to_days(examples.time)) == {60}
    assert examples.targets[0].label.task == "regress"


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"customer_id": pl.col("customer_id") + 50}, {}, "is not a key of table 'customers'"),
        ({"other": 1}, {}, "could be 'churn', 'other'. Choose with --label"),
        ({"until": pl.col("as_of")}, {}, "Choose one with --time"),
        ({"as_of": None}, {"time": "as_of"}, "Every example needs a cutoff"),
        ({"as_of": 1}, {"label": "churn"}, "gives this entity another label"),
        ({}, {"label_delay": "soon"}, "--label-delay cannot be 'soon'"),
        ({}, {"label_delay": "400 days"}, "span less than --label-delay"),
        ({}, {"at": "2020-01-01"}, "--at cannot set them"),
    ],
)
def test_invalid_label_table_names_the_cause(change, options, message):
    with pytest.raises(KhopError, match=message):
        make_examples(TABLES, SCHEMA, make_labels().with_columns(**change), **options)


def test_prediction_takes_known_labels_from_the_given_table():
    labels = make_labels()
    fitted = make_examples(TABLES, SCHEMA, labels, label_delay="10 days")
    partial = labels.with_columns(churn=pl.when(pl.col("as_of") < to_date(20)).then("churn"))
    examples = reload_examples(fitted, TABLES, SCHEMA, partial)
    assert len(examples.index) == len(labels)
    assert set(to_days(examples.known_labels.time)) == {10, 20}
    assert not reload_examples(fitted, TABLES, SCHEMA, labels.drop("churn")).is_labelled.any()
    for table, at, day in (None, None, 199), (None, "2020-01-31", 30), (partial, "2020-01-31", 30):
        examples = reload_examples(fitted, TABLES, SCHEMA, table, at)
        assert examples.keys.rows() == [(key, to_date(day)) for key in range(100, 160)]
        assert len(examples.known_labels.index) == (0 if table is None else 120)


def test_column_of_a_timed_table_is_a_forecast_at_each_rows_time():
    fitted = problem, examples, notes = make_examples(TABLES, SCHEMA, label="returned")
    assert (problem.table, problem.excluded_columns) == ("orders", ["returned"])
    assert (to_days(examples.time) == np.arange(200)).all()
    assert [days[0] for days in list_split_days(examples)] == [0, 140, 170]
    assert "--at" in notes[-1]
    unlabelled = TABLES | {"orders": TABLES["orders"].drop("returned")}
    examples = reload_examples(fitted, unlabelled, SCHEMA, at="2020-01-10")
    assert examples.keys.rows() == [(day, to_date(day)) for day in range(10)]


def test_shared_cutoff_trains_only_on_rows_that_exist():
    problem, examples, _ = make_examples(TABLES, SCHEMA, label="returned", at="2020-04-09")
    assert not problem.is_forecast
    assert set(to_days(examples.time)) == {99}
    assert examples.split.count_rows() == {"train": 60, "val": 20, "test": 20}
    assert examples.known_labels.time is None
    assert (examples.known_labels.index == np.flatnonzero(examples.split.train)).all()


def test_random_split_ignores_row_order_and_keeps_duplicates_together():
    customers = TABLES["customers"]
    customers = pl.concat([customers, customers.with_columns(pl.col("id") + 60)])
    customers = customers.with_columns(
        income=pl.col("age") * 7, note="note " + pl.col("age").cast(str)
    )
    splits = []
    for frame in customers, customers.reverse():
        _, examples, _ = make_examples(TABLES | {"customers": frame}, SCHEMA, label="segment")
        splits.append(examples.split.to_series().to_list())
    assert splits[0] == splits[1][::-1]
    assert splits[0][:60] == splits[0][60:]


def test_prediction_never_knows_val_or_test_labels():
    split = pl.Series(["train", "val", "test", None] * 15)
    tables = TABLES | {"customers": TABLES["customers"].with_columns(split=split)}
    fitted = make_examples(tables, SCHEMA, table="customers", label="segment")
    assert fitted[0].excluded_columns == ["segment", "split"]
    assert set(fitted[1].known_labels.index % 4) == {0}
    assert set(reload_examples(fitted, tables, SCHEMA).known_labels.index % 4) == {0, 3}
    examples = reload_examples(fitted, tables, SCHEMA, pl.DataFrame({"id": [105, 101]}))
    assert examples.index.tolist() == [5, 1]
    assert len(examples.known_labels.index) == 30


@pytest.mark.parametrize(("name", "start"), [("year", 1900), ("step", 1900), ("step", 40_000)])
def test_numeric_cutoffs_have_the_unit_of_the_database(name, start):
    times = np.append(start + np.arange(199), 1900 if name == "year" else 1)
    orders = TABLES["orders"].drop("time").with_columns(pl.Series(name, times))
    tables = TABLES | {"orders": orders}
    schema = SCHEMA | {"orders": SCHEMA["orders"] | {"time_column": name}}
    labels = make_labels().with_columns(as_of=start + pl.col("as_of").rank("dense"))
    fitted = make_examples(tables, schema, labels, time="as_of")
    order_times = link_tables(tables, schema)[0].tables["orders"].time
    assert (fitted[1].time == order_times[labels["as_of"] - start]).all()
    assert reload_examples(fitted, tables, schema, at=start + 50).time[0] == order_times[50]


def test_cutoff_before_every_row_is_named_as_the_cause():
    with pytest.raises(KhopError, match="no row up to 2000-01-01"):
        make_examples(TABLES, SCHEMA, label="returned", at="2000-01-01")
