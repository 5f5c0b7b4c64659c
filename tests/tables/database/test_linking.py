"""Resolution of keys to rows, and the time from which each row is visible."""

from math import inf

import numpy as np
import polars as pl
import pytest

import khop
from khop.io.frames import convert_frame
from khop.options.tables import ReadOptions
from khop.preprocessing.column import Column
from khop.tables.database.linking import parse_times
from tests.tables.database.shop import SCHEMA, check_shop, link, make_dates, make_shop, to_days


def link_ids(keys, references):
    tables = {"users": {"id": keys}, "log": {"n": range(len(references)), "user_id": references}}
    return link(tables, {"log": {"foreign_keys": {"user_id": "users"}}})


@pytest.mark.parametrize(
    ("keys", "references"),
    [
        ([7, 8], [8.0, float("nan"), 7.0, 7.5]),
        ([7, 8], [" 8", "NULL", "7.0", "x"]),
        (["7", "8"], [8, None, 7, -(2**63)]),
        ([2**53, 2**53 + 1], [str(2**53 + 1), "", str(2**53), "1"]),
        ([-(2**63), 2**63 - 1], [2**63 - 1, None, -(2**63), 0]),
        (["07", "7"], ["7", None, "07", "9"]),
        (["NA", "é"], ["e\u0301", None, "NA", "e"]),
        ([b"\0", b"\1"], [b"\1", None, b"\0", b"\2"]),
    ],
)
def test_keys_match_across_types(keys, references):
    linked = link_ids(keys, references)
    assert linked.tables["log"].parents["user_id"].tolist() == [1, -1, 0, -1]
    assert "null in 1 row" in linked.notes[0] and "'users' for 1 row" in linked.notes[1]


def test_ids_that_lost_leading_zeros_are_an_error():
    with pytest.raises(khop.DataError, match="leading zeros"):
        link_ids(["007", "100"], [7, 100])


@pytest.mark.parametrize("ids", [[7, 8, 7], ["a", "b", "a "]])
def test_duplicate_key_is_an_error_if_it_is_referenced(ids):
    with pytest.raises(khop.DataError, match=r"users, row 2, column 'id': the key .* also occurs"):
        link({"users": {"id": ids}, "log": {"user_id": ids[:2] * 2}})
    assert link({"users": {"id": ids}}).schema.tables["users"].primary_key == []


@pytest.mark.parametrize(
    "values",
    [
        ["2024-01-14", None],
        ["2024-01-14T02:00:00+02:00", ""],
        ["2024-01-14 00:00:00.000", "NULL"],
        ["14 Jan 2024", "n/a"],
        [1_705_190_400, None],
        ["1705190400000", None],
        [1_705_190_400 * 10**9, None],
        [20240114, None],
        [20240114000000, None],
        ["2024-01-14 00:00:00", "0000-00-00 00:00:00"],
        ["14/Jan/2024:01:00:00 +0100", None],
        ["14-JAN-24 12.00.00.000000 AM", None],
        [2_460_323.5, None],
        [45_305, None],
    ],
)
def test_times_are_parsed_in_any_form(values):
    table = convert_frame({"date": values}, "t")
    times = parse_times(Column(table, table.frame["date"], ReadOptions()))
    np.testing.assert_array_equal(to_days(times), [14, np.nan])


@pytest.mark.parametrize("missing", [None, "1970-01-01", "0001-01-01", "9999-12-31"])
def test_missing_time_never_reveals_a_row_early(missing):
    tables = make_shop()
    tables["customers"][2, "created_at"] = None
    dates = pl.Series([missing, "2024-01-15", "2024-01-16", "2024-01-17"])
    tables["orders"] = tables["orders"].with_columns(order_date=dates)
    linked = link(tables)
    assert to_days(linked.tables["orders"].time) == [inf, 15, 16, 17]
    assert to_days(linked.tables["items"].time) == [17, inf, inf]
    assert to_days(linked.tables["customers"].time) == [1, 2, 17]  # From its first dated order.
    assert to_days(np.array(linked.end_time)) == 17


def test_untimed_row_takes_the_latest_time_of_its_parents():
    tables = make_shop()
    tables["products"] = {"id": [1, 2], "created_at": make_dates(5, 20)}
    tables["items"] = {"id": range(4), "order_id": [1, 1, 99, None], "product_id": [1, 2, 1, None]}
    tables["addons"] = {"item_id": [0, 1, 2, None], "n": range(4)}
    linked = link(tables)
    assert to_days(linked.tables["items"].time) == [14, 20, inf, -inf]
    assert to_days(linked.tables["addons"].time) == [14, 20, inf, inf]


def test_item_is_dated_by_its_order_if_its_product_has_no_time():
    tables = make_shop()
    tables["products"] = {"id": [1, 2], "created_at": make_dates(5, None)}
    items = {"order_id": [2, 2, 99, None, *[1] * 20], "product_id": [2, 99, *[1] * 22]}
    schema = link(tables | {"items": items}).schema
    linked = link(tables | {"items": pl.DataFrame(items).head(5)}, saved_schema=schema)
    assert to_days(linked.tables["items"].time) == [15, 15, inf, inf, 14]
    assert to_days(linked.tables["products"].time) == [5, 15]


def test_key_in_a_cycle_gives_no_time():
    tables = make_shop()
    tables["customers"] = {"id": [7, 8, 9], "first_order_id": [2, None, 1]}
    linked = link(tables)
    assert linked.tables["customers"].parents["first_order_id"].tolist() == [1, -1, 0]
    assert linked.tables["customers"].time is None


def test_saved_schema_applies_to_a_newer_database():
    tables, schema = make_shop(), link(make_shop()).schema
    renamed = {name.upper(): frame for name, frame in tables.items()} | {"extra": {"a": [1]}}
    renamed["ORDERS"] = tables["orders"].rename(str.upper)
    check_shop(link(renamed, saved_schema=schema))
    for name in tables:
        empty = pl.DataFrame(schema=dict.fromkeys(tables[name].columns, pl.String))
        linked = link(tables | {name: empty}, saved_schema=schema)
        assert len(linked.tables[name].time) == 0 and list(linked.tables) == list(SCHEMA)
    with pytest.raises(khop.DataError, match=r"no table 'items'.* The model needs it"):
        link(tables, {"items": None}, schema)
    tables["orders"] = tables["orders"].drop("order_date")
    with pytest.raises(khop.DataError, match="no column 'order_date' that the model needs"):
        link(tables, saved_schema=schema)


def test_lookups_by_name_and_key():
    linked = link(make_shop())
    labels = convert_frame({"who": ["9", "1", "7.0"]}, "labels")
    assert linked.find_rows("customers", labels, ["who"]).tolist() == [2, -1, 0]
    assert linked.resolve_column("Orders", "ORDER_DATE") == "order_date"
    with pytest.raises(khop.DataError, match="Did you mean 'orders'"):
        linked.resolve_table("ordres")


def test_calendar_does_not_extend_the_end_time():
    calendar = {"date": np.arange("2024-01-01", "2026-01-01", dtype="datetime64[D]")}
    assert to_days(np.array(link(make_shop() | {"calendar": calendar}).end_time)) == 17
    assert to_days(np.array(link({"calendar": calendar}).end_time)) == 731
