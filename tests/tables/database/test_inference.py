"""Inference of keys and time columns."""

import json

import numpy as np
import polars as pl
import pytest

import khop
from tests.tables.database.shop import link, make_dates, make_shop, to_days

IDS, REFERENCES = [1, 2, 3, 4], [2, 2, 4, 1, 3]


def infer(**tables):
    return khop.inspect(khop.read(database=tables)).to_dict()


@pytest.mark.parametrize("name", ["f1", "stack_stats", "cdnow", "acm"])
def test_schemas_of_directories_are_recovered(name, datasets):
    expected = json.loads((datasets / name / "schema.json").read_text())
    if name == "acm":
        expected["paper_author"]["primary_key"] = ["paper_id", "author_id"]
    assert khop.inspect(khop.read(database=datasets / name, schema={})).to_dict() == expected


def test_schema_of_chinook_is_recovered(datasets):
    data = khop.read(database=datasets / "chinook" / "chinook.sqlite")
    assert sum(len(d.get("foreign_keys", ())) for d in data.database.declarations.values()) == 11
    frames = {name: table.frame for name, table in data.database.tables.items()}
    assert infer(**frames) == khop.inspect(data).to_dict()


@pytest.mark.parametrize(
    ("table", "key", "column"),
    [
        ("customers", "id", "customer_id"),
        ("Categories", "ID", "CategoryID"),
        ("addresses", "id", "billing_address_id"),
        ("people", "id", "person"),
        ("media_types", "id", "mediatypeid"),
        ("dim_customer", "customer_key", "cust_key"),
        ("olist_sellers_dataset", "seller_id", "seller_id"),
        ("customer", "c_custkey", "o_custkey"),
        ("dept", "deptno", "deptno"),
        ("clientes", "id_cliente", "id_cliente"),
        ("catalog", "sku", "sku"),
        ("users", "id", "created_by"),
        ("users", "Id", "OwnerUserId"),
        ("employees", "id", "sales_rep_id"),
        ("顧客", "顧客番号", "顧客番号"),
    ],
)
def test_foreign_key_is_found_by_name(table, key, column):
    parent, child = {key: IDS, "name": list("abcd")}, {"amount": [0.5] * 5, column: REFERENCES}
    schema = infer(**{table: parent, "log": child})
    assert schema[table]["primary_key"] == key
    assert schema["log"]["foreign_keys"] == {column: table}


@pytest.mark.parametrize(
    "column", ["quantity", "status_id", "orders", "order_count", "num_orders", "last_order_id"]
)
def test_small_integers_are_not_linked_by_chance(column):
    schema = infer(orders={"id": IDS}, log={"id": [1, 2, 3, 4, 5], column: REFERENCES})
    assert not schema["log"]["foreign_keys"] and not schema["orders"]["foreign_keys"]


@pytest.mark.parametrize("column", ["user_number", "manager", "is_buyer", "price_at_signup"])
def test_counts_and_flags_are_neither_keys_nor_times(column):
    users = {"id": range(1, 21), column: [1, 2] * 10}
    assert infer(users=users)["users"] == {
        "primary_key": "id",
        "time_column": None,
        "foreign_keys": {},
    }


def test_dates_as_text_give_the_same_schema():
    tables = {
        "customers": pl.DataFrame({"customer_id": [1, 2], "date": make_dates(1, 2)}),
        "sales": pl.DataFrame(
            {"customer_id": [1, 2, 1], "date": make_dates(1, 2, 3), "n": [1, 1, 1]}
        ),
    }
    assert infer(**{n: frame.cast(pl.String) for n, frame in tables.items()}) == infer(**tables)


def test_distinctive_values_are_linked_without_a_name():
    sparse = np.random.default_rng(0).choice(10**6, 30, replace=False)
    schema = infer(
        airports={"iata": ["AMS", "LHR", "JFK", "CDG"]},
        planes={"id": sparse},
        flights={"via": ["AMS", "LHR", "JFK"] * 4, "equipment_id": np.tile(sparse[:6], 2)},
    )
    assert schema["flights"]["foreign_keys"] == {"via": "airports", "equipment_id": "planes"}


def test_self_references_one_to_one_tables_and_alternate_keys():
    schema = infer(
        users={"id": IDS, "user_uuid": ["ua", "ub", "uc", "ud"], "parent_id": [None, 1, 1, 2]},
        profiles={"user_id": [4, 2], "age": [1, 2]},
        clicks={"user_uuid": ["ub", "ub", "ua"]},
    )
    assert schema["users"]["foreign_keys"] == {"parent_id": "users"}
    assert schema["profiles"]["primary_key"] == "user_id"
    assert schema["profiles"]["foreign_keys"] == {"user_id": "users"}
    target = {"table": "users", "columns": ["user_uuid"]}
    assert schema["clicks"]["foreign_keys"] == {"user_uuid": target}


def test_composite_keys():
    tables = {
        "orders": {"order_id": IDS},
        "lines": {"order_id": [1, 1, 2], "line_no": [1, 2, 1], "price": [0.5, 1.5, 2.5]},
        "returns": {"id": [1, 2], "line_no": ["1", "2"], "order_id": [2.0, 1.0]},
    }
    schema = infer(**tables)
    assert schema["lines"]["primary_key"] == ["order_id", "line_no"]
    assert schema["returns"]["foreign_keys"] == {"order_id": "orders", "order_id+line_no": "lines"}
    assert link(tables, schema).tables["returns"].parents["order_id+line_no"].tolist() == [2, 1]


def test_ambiguous_foreign_key_lists_the_choices_and_a_schema_that_resolves_it():
    tables = {"users": {"id": IDS}, "employees": {"id": IDS}, "log": {"owner_id": REFERENCES}}
    with pytest.raises(khop.DataError, match=r"'employees\.id', 'users\.id'") as error:
        infer(**tables)
    schema = json.loads(str(error.value).partition("such as ")[2].removesuffix("."))
    assert link(tables, schema).schema.tables["log"].foreign_keys[0].table == "employees"
    tables["employees"] = {"id": [1, 2]}
    assert infer(**tables)["log"]["foreign_keys"] == {"owner_id": "users"}


def test_named_key_that_matches_nothing_is_an_error():
    with pytest.raises(khop.DataError, match=r"such as '1', '2', match none .* 'C1', 'C2'"):
        infer(customers={"id": ["C1", "C2"]}, orders={"customer_id": [1, 2, 2]})


@pytest.mark.parametrize(
    ("table", "columns", "expected"),
    [
        ("orders", "updated_at created_at", "created_at"),
        ("orders", "ShippedDate RequiredDate OrderDate", "OrderDate"),
        ("orders", "order_approved_at order_purchase_timestamp", "order_purchase_timestamp"),
        ("customers", "birthdate last_login signup_date", "signup_date"),
        ("customers", "date_of_birth updated_at churned_at", None),
        ("shipments", "delivered_at shipped_at", "shipped_at"),
        ("payments", "due_date paid_at", "paid_at"),
        ("trips", "end_time start_time", "start_time"),
        ("posts", "LastEditDate ClosedDate CreationDate", "CreationDate"),
        ("credits", "credit_date expires_at", "credit_date"),
        ("bestellungen", "zeitpunkt", "zeitpunkt"),
    ],
)
def test_time_column_is_the_creation_or_event_time(table, columns, expected):
    frame = {name: make_dates(day, 20) for day, name in enumerate(columns.split(), 1)}
    assert infer(**{table: frame})[table]["time_column"] == expected


def test_ambiguous_time_column_lists_the_choices():
    with pytest.raises(khop.DataError, match="could be any of 'seen_at', 'heard_at'"):
        infer(log={"seen_at": make_dates(1, 2), "heard_at": make_dates(2, 3)})


def test_malformed_time_column_does_not_leave_a_table_untimed():
    with pytest.raises(khop.DataError, match="'14 janvier 2024' is not a date"):
        infer(orders={"purchase_time": ["14 janvier 2024"]})
    tables = make_shop()
    tables["orders"] = tables["orders"].with_columns(order_date=pl.format("week {}", "order_id"))
    with pytest.raises(khop.DataError, match=r"'order_date': 'week 1' .* is not a date"):
        infer(**tables)


def test_date_that_follows_the_children_is_not_a_creation_time():
    users = {"id": [1, 2], "anmeldung": make_dates(1, 2), "kuendigung": make_dates(20, 25)}
    clicks = {"user_id": [1, 2, 2], "date": make_dates(3, 4, 5)}
    assert infer(users=users, clicks=clicks)["users"]["time_column"] == "anmeldung"
    del users["anmeldung"]
    assert infer(users=users, clicks=clicks)["users"]["time_column"] is None


def test_spreadsheet_day_numbers_are_times_only_under_the_name_of_one():
    orders = {"response_time": [45_305.5, 45_306], "order_time": [45_305.5, 45_306]}
    assert to_days(link({"orders": orders}).tables["orders"].time) == [14.5, 15]
    del orders["order_time"]
    assert infer(orders=orders)["orders"]["time_column"] is None


def test_timestamp_is_preferred_to_its_date():
    orders = {
        "order_date": ["1/13/2024", "1/14/2024"],
        "created_at": ["2024-01-13 09:00", "2024-01-14 17:00"],
    }
    assert infer(orders=orders)["orders"]["time_column"] == "created_at"


def test_year_is_the_time_only_of_a_panel():
    firms = {"firm_id": [1, 2]}
    reports = {"firm_id": [1, 1, 2, 2], "year": [2020, 2021, 2020, 2021], "profit": [1, 2, 3, 4]}
    assert infer(firms=firms, reports=reports)["reports"]["time_column"] == "year"
    reports["year"] = [2020, 2020, 2020, 2021]
    assert infer(firms=firms, reports=reports)["reports"]["time_column"] is None
