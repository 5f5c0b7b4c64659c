"""Predictive queries: their values against SQL, their examples, and their errors."""

import sqlite3
from contextlib import closing
from datetime import datetime

import numpy as np
import polars as pl
import pytest

from khop.data.rows.query import cutoffs, events
from khop.errors import KhopError
from tests.rows.databases import alter_later_rows, delete_later_rows, draw_cutoff, generate_database
from tests.rows.example_tables import DAY, make_examples, reload_examples, to_date, to_days

SCHEMA = {
    "users": {"primary_key": "id", "time_column": "time"},
    "products": {"primary_key": "id"},
    "orders": {
        "primary_key": "id",
        "time_column": "time",
        "foreign_keys": {"user_id": "users"},
    },
    "items": {"foreign_keys": {"order_id": "orders", "product_id": "products"}},
    "gifts": {"time_column": "time", "foreign_keys": {"sender": "users", "receiver": "users"}},
}
EACH = " FOR EACH users.id"


def generate_tables():
    """Times are whole days, so many events are at the boundary of a window."""
    rng = np.random.default_rng(0)

    def draw(values, count):
        series = pl.Series(rng.choice(values, count))
        return series.scatter(np.flatnonzero(rng.random(count) < 0.1), None)

    def draw_times(day_count, count):
        return [to_date(day) for day in rng.integers(day_count, size=count)]

    users = {"id": range(25), "time": draw_times(60, 25), "age": draw(range(18, 60), 25)}
    products = {"id": range(6), "my kind": ["toy", "tool", "book"] * 2}
    orders = {"id": range(700), "user_id": draw(27, 700), "time": draw_times(150, 700)}
    orders |= {"amount": draw(np.arange(-2, 9) / 4, 700), "status": draw(["ok", "it's", "a%"], 700)}
    items = {"order_id": rng.integers(700, size=900), "product_id": draw(6, 900)}
    gifts = {"sender": draw(25, 300), "receiver": draw(25, 300), "time": draw_times(150, 300)}
    columns = [users, products, orders, items, gifts]
    return dict(zip(SCHEMA, map(pl.DataFrame, columns), strict=True))


TABLES = generate_tables()


@pytest.fixture(scope="module")
def connection():
    with closing(sqlite3.connect(":memory:")) as connection:
        for name, frame in TABLES.items():
            frame = frame.with_columns(pl.selectors.datetime().dt.epoch("s"))
            connection.execute(f"CREATE TABLE {name} {tuple(frame.columns)}")
            marks = ",".join("?" * frame.width)
            connection.executemany(f"INSERT INTO {name} VALUES ({marks})", frame.rows())
        connection.execute("CREATE INDEX by_user ON orders (user_id)")
        connection.execute("CREATE INDEX by_order ON items (order_id)")
        yield connection


def select(value, condition="TRUE", start=0, end=10, source="orders o", key="user_id", tail=""):
    window = f"o.time > :t + {start * DAY} AND o.time <= :t + {end * DAY}"
    return f"(SELECT {value} FROM {source} WHERE {key} = u.id AND {window} AND ({condition}){tail})"


ITEMS = "orders o JOIN items i ON i.order_id = o.id"
PRODUCTS = f"{ITEMS} JOIN products p ON p.id = i.product_id"
REFERENCES = {
    "COUNT(orders.*, 0, 10, days)": select("COUNT(*)"),
    "count(Orders.AMOUNT, 48, 240, Hours)": select("COUNT(amount)", start=2),
    "SUM(orders.amount, 0, 10)": select("TOTAL(amount)"),
    "AVG(orders.amount, 0, 2, weeks)": select("AVG(amount)", end=14),
    "MIN(orders.amount WHERE orders.status != 'it''s', 0, 10)": select(
        "MIN(amount)", "status != 'it''s'"
    ),
    "MAX(orders.amount, -5, 10) >= 1.5": select("MAX(amount) >= 1.5", start=-5),
    "COUNT_DISTINCT(orders.status, 0, 10)": select("COUNT(DISTINCT status)"),
    "FIRST(orders.amount, 0, 10)": select(
        "amount", "amount NOT NULL", tail=" ORDER BY time, amount"
    ),
    "LAST(orders.status, 0, 10)": select(
        "status", "status NOT NULL", tail=" ORDER BY time DESC, status DESC"
    ),
    "COUNT(orders.* WHERE NOT (orders.amount > 1 OR orders.status IN ('ok', 'x')), 0, 10)": select(
        "COUNT(*)", "NOT (amount > 1 OR status IN ('ok', 'x'))"
    ),
    "COUNT(orders.* WHERE orders.status LIKE '_t%' OR orders.amount IS NULL, 0, 10)": select(
        "COUNT(*)", "status LIKE '_t%' OR amount IS NULL"
    ),
    "COUNT(orders.* WHERE orders.status CONTAINS '%' OR orders.time < '2020-02-01', 0, 10)": select(
        "COUNT(*)", "INSTR(status, '%') OR time < STRFTIME('%s', '2020-02-01') + 0"
    ),
    "COUNT(items.* WHERE orders.amount NOT IN (0, 1), 0, 10)": select(
        "COUNT(*)", "amount NOT IN (0, 1)", source=ITEMS
    ),
    'COUNT(items.* WHERE products.`my kind` = "toy", 0, 10) = 0': select(
        "COUNT(*) = 0", "[my kind] = 'toy'", source=PRODUCTS
    ),
    "LIST_DISTINCT(items.product_id, 0, 10)": select(
        "COALESCE(GROUP_CONCAT(DISTINCT product_id), '')", source=ITEMS
    ),
    "COUNT(gifts.* VIA gifts.receiver, 0, 10)": select(
        "COUNT(*)", source="gifts o", key="receiver"
    ),
    "AVG(orders.amount, 0, 10) > AVG(orders.amount, -10, 0) OR users.age < 30": (
        f"{select('AVG(amount)')} > {select('AVG(amount)', start=-10, end=0)} OR age < 30"
    ),
}


def decode_labels(examples):
    target = examples.targets[0]
    labels = target.label.inverse_transform(target.values).to_list()
    return [set(text.split("|")) for text in labels] if target.values.ndim == 2 else labels


def run_reference(connection, expression, times, condition="TRUE"):
    statement = f"SELECT id, :t, {expression} FROM users u WHERE time <= :t AND {condition}"
    return [row for time in times for row in connection.execute(statement, {"t": time})]


@pytest.mark.parametrize("target", REFERENCES)
def test_labels_equal_sql(connection, monkeypatch, target):
    monkeypatch.setattr(events, "EVENT_CHUNK_SIZE", 100)
    examples = make_examples(TABLES, SCHEMA, query=f"PREDICT {target}{EACH}")[1]
    rows = run_reference(connection, REFERENCES[target], np.unique(examples.time))
    index, time, expected = zip(*(row for row in rows if row[2] is not None), strict=True)
    assert len(index) > 100
    assert (tuple(examples.index), tuple(examples.time)) == (index, time)
    if target.startswith("LIST"):
        expected = [set(text.split(",")) for text in expected]
    assert decode_labels(examples) == list(expected)


def test_entity_conditions_and_past_labels_equal_sql(connection):
    where = " WHERE users.age IS NOT NULL AND COUNT(orders.*, -INF, 0) > 3"
    assuming = " ASSUMING COUNT(orders.*, 0, 10) > 0"
    query = f"PREDICT SUM(orders.amount, 0, 10) > 1 AS big{EACH}{where}{assuming}"
    fitted = _, examples, _ = make_examples(TABLES, SCHEMA, query=query)
    condition = f"age NOT NULL AND {select('COUNT(*)', start=-999, end=0)} > 3"
    past = f"IIF(u.time <= :t - {10 * DAY}, {select('TOTAL(amount)', start=-20, end=-10)}, NULL)"
    assumed = f"{condition} AND {select('COUNT(*)')} > 0"
    rows = np.array(run_reference(connection, past, np.unique(examples.time), assumed), float)
    np.testing.assert_array_equal(examples.index, rows[:, 0])
    np.testing.assert_array_equal(examples.past_labels["sum_amount_lag2"], rows[:, 2])
    np.testing.assert_array_equal(examples.past_labels["big_lag2"] == 1, rows[:, 2] > 1)

    loaded = reload_examples(fitted, TABLES, SCHEMA, at="2020-02-15")
    rows = np.array(run_reference(connection, past, loaded.time[:1], condition), float)
    assert loaded.keys.rows() == [(key, to_date(45)) for key in rows[:, 0]]
    np.testing.assert_array_equal(loaded.past_labels["sum_amount_lag2"], rows[:, 2])


@pytest.mark.parametrize("seed", range(4))
def test_examples_at_a_cutoff_ignore_later_rows(seed):
    tables, schema = generate_database(seed)
    query = """PREDICT SUM(events.amount VIA events.user_id, 0, 20) FOR EACH users.user_id
        WHERE COUNT(events.* VIA events.user_id, -90, 0) > 0"""
    fitted, cutoff = make_examples(tables, schema, query=query), draw_cutoff(seed)
    expected = reload_examples(fitted, tables, schema, at=cutoff)
    for change in delete_later_rows, alter_later_rows:
        examples = reload_examples(fitted, change(tables, schema, cutoff), schema, at=cutoff)
        assert examples.keys.equals(expected.keys)
        np.testing.assert_equal(examples.past_labels, expected.past_labels)


def test_past_window_omits_an_event_until_its_parent_exists():
    times = pl.Series([to_date(day % 150) for day in range(900)])
    tables = TABLES | {"items": TABLES["items"].with_columns(time=times)}
    schema = SCHEMA | {"items": SCHEMA["items"] | {"time_column": "time"}}
    fitted = make_examples(tables, schema, query=f"PREDICT COUNT(items.*, 0, 20){EACH}")
    earlier = tables | {"orders": tables["orders"].filter(pl.col("time") <= to_date(70))}
    full, cut = (reload_examples(fitted, t, schema, at=to_date(70)) for t in (tables, earlier))
    assert np.nansum(full.past_labels["count_items_lag1"]) > 0
    np.testing.assert_equal(full.past_labels, cut.past_labels)


def test_cutoffs_step_back_from_the_last_complete_window_despite_outliers():
    orders = TABLES["orders"].clone()
    orders[[0, 1, 2], "time"] = [datetime(1970, 1, 1), datetime(2021, 6, 1), datetime(9999, 1, 1)]
    tables = TABLES | {"orders": orders}
    fitted = make_examples(tables, SCHEMA, query=f"PREDICT COUNT(orders.*, 0, 14) = 0{EACH}")
    problem, examples, _ = fitted
    assert (examples.targets[0].label.name, problem.label_delay) == ("no_orders", 14 * DAY)
    days, split = to_days(examples.time), examples.split
    assert sorted(set(days)) == list(range(9, 136, 14))
    assert days[split.train].max() + 14 <= days[split.val].min()
    assert days[split.val].max() + 14 <= days[split.test].min()
    assert set(to_days(reload_examples(fitted, tables, SCHEMA).time)) == {149}


def test_months_are_calendar_months():
    month_ends = pl.datetime_range(to_date(0), to_date(400), "1mo", eager=True).dt.month_end()
    bills = pl.DataFrame({"time": month_ends}).join(pl.DataFrame({"id": range(9)}), how="cross")
    tables = {
        "users": bills[["id"]].unique(),
        "bills": bills.with_columns(month=pl.col("time").dt.month()),
    }
    schema = {"users": {"primary_key": "id"}}
    schema["bills"] = {"time_column": "time", "foreign_keys": {"id": "users"}}
    examples = make_examples(tables, schema, query=f"PREDICT SUM(bills.month, 0, 1, month){EACH}")[
        1
    ]
    assert examples.keys["cutoff"].dt.month().to_list() == decode_labels(examples)


def test_untimed_entity_is_an_example_only_after_its_first_event():
    tables = {"users": TABLES["users"].drop("time"), "orders": TABLES["orders"]}
    schema = {"users": {"primary_key": "id"}, "orders": SCHEMA["orders"]}
    fitted = make_examples(tables, schema, query=f"PREDICT COUNT(orders.*, 0, 2){EACH}")
    first = tables["orders"].group_by(id="user_id").agg(pl.col("time").min())
    joined = fitted[1].keys.join(first, "id")
    assert (joined["time"] <= joined["cutoff"]).all()
    assert len(reload_examples(fitted, tables, schema, at="2020-01-02").index) == 25


def test_sample_is_bounded_and_independent_of_row_order(monkeypatch):
    monkeypatch.setitem(cutoffs.MAX_TRAINING_EXAMPLES, "standard", 200)
    query = f"PREDICT SUM(orders.amount, 0, 5){EACH}"
    reversed_tables = {name: frame.reverse() for name, frame in TABLES.items()}
    first, second = (make_examples(t, SCHEMA, query=query)[1] for t in (TABLES, reversed_tables))
    assert first.keys.equals(second.keys)
    assert decode_labels(first) == decode_labels(second)
    assert first.split.count_rows() == pytest.approx({"train": 200, "val": 50, "test": 50}, 0.15)
    assert len(set(first.index[first.split.train])) == 25


def test_target_without_a_window_is_a_column_task():
    query = "PREDICT orders.amount > 1 FOR EACH orders.id WHERE orders.status = 'ok'"
    fitted = problem, examples, _ = make_examples(TABLES, SCHEMA, query=query)
    expected = TABLES["orders"].filter(status="ok")
    assert (problem.is_forecast, problem.excluded_columns) == (True, ["amount"])
    assert decode_labels(examples) == (expected["amount"] > 1).to_list()
    loaded = reload_examples(fitted, TABLES | {"orders": TABLES["orders"].drop("amount")}, SCHEMA)
    assert loaded.keys.rows() == expected.select("id", "time").rows()
    plain = make_examples(TABLES, SCHEMA, query="PREDICT orders.status FOR EACH orders.id")[1]
    assert decode_labels(plain) == TABLES["orders"]["status"].to_list()


@pytest.mark.parametrize(
    ("query", "message"),
    [  # The position of the error is marked by ^.
        (f"PREDICT COUNT(^ordres.*, 0, 9){EACH}", "Did you mean 'orders'?"),
        (f"PREDICT SUM(orders.^amont, 0, 9){EACH}", "Did you mean 'amount'?"),
        (f"PREDICT ^CUONT(orders.*, 0, 9){EACH}", "Did you mean COUNT?"),
        (f"PREDICT COUNT(orders.*^){EACH}", "needs a window"),
        (f"PREDICT COUNT(orders.*, 0, 9, ^dais){EACH}", "Did you mean days?"),
        (f"PREDICT COUNT(orders.*, 9, ^9){EACH}", "later than its start"),
        (f"PREDICT COUNT(orders.*, 0, ^INF){EACH}", "only a start of -INF"),
        (f"PREDICT ^COUNT(orders.*, -9, 0){EACH}", "is in the past"),
        (f"PREDICT ^COUNT(orders.*, 0, 60){EACH}", "less than 3 of these windows"),
        (f"PREDICT SUM(orders.^*, 0, 9){EACH}", "only COUNT takes"),
        (f"PREDICT SUM(^orders.status, 0, 9){EACH}", "is not a number"),
        (f"PREDICT COUNT(^gifts.*, 0, 9){EACH}", "VIA gifts.sender or VIA gifts.receiver"),
        (f"PREDICT COUNT(^products.*, 0, 9){EACH}", "no foreign keys lead"),
        (f"PREDICT ^COUNT(orders.*, 0, 9) > 99{EACH}", "is False for every"),
        (f"PREDICT COUNT(orders.*, 0, 9) = ^'x'{EACH}", "compared with a number"),
        (f"PREDICT ^COUNT(orders.*, 0, 9) RANK TOP 3{EACH}", "needs a LIST_DISTINCT"),
        (
            f"PREDICT COUNT(orders.*, 0, 9){EACH}\nWHERE ^COUNT(orders.*, 0, 9) > 0",
            "line 2, column 7",
        ),
        (f"PREDICT COUNT(orders.*, 0, 9){EACH} WHERE ^orders.amount > 0", "use an aggregate"),
        (f"PREDICT COUNT(orders.*, 0, 9){EACH} WHERE ^users.age > 99", "only 0 of the cutoffs"),
        (f"PREDICT COUNT(orders.*, 0, 9){EACH} WHERE users.age = ^'x", "never closed"),
        ("PREDICT COUNT(items.*, 0, 9) FOR EACH orders.^user_id", "Did you mean users.id"),
        ("PREDICT COUNT(orders.*, 0, 9)^", "FOR EACH"),
        ("^", "Expected PREDICT"),
    ],
)
def test_invalid_query_is_answered_with_its_position(query, message):
    with pytest.raises(KhopError) as error:
        make_examples(TABLES, SCHEMA, query=query.replace("^", ""))
    cause, excerpt, caret = str(error.value).split("\n")
    line = query.split("\n")[-1]
    assert message in cause
    assert (excerpt, caret) == ("  " + line.replace("^", ""), " " * (2 + line.index("^")) + "^")
