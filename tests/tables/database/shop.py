"""A small shop whose keys and times need no declaration, and helpers that link a database."""

from datetime import datetime

import polars as pl

import khop
from khop.options.tables import ReadOptions
from khop.tables.database.declarations import format_schema
from khop.tables.database.linking import link_database

SCHEMA = {
    "customers": {"primary_key": "id", "time_column": "created_at", "foreign_keys": {}},
    "items": {"primary_key": None, "time_column": None, "foreign_keys": {"order_id": "orders"}},
    "orders": {
        "primary_key": "order_id",
        "time_column": "order_date",
        "foreign_keys": {"customer_id": "customers"},
    },
}


def make_dates(*days):
    return pl.Series([day and datetime(2024, 1, day) for day in days], dtype=pl.Datetime("us"))


def to_days(times):
    """Invert `make_dates` for Unix `times`."""
    return ((times - 1_704_067_200) / 86_400 + 1).tolist()


def make_shop():
    customers = {"id": [7, 8, 9], "name": ["Ann", "Zoë", "Cy"], "created_at": make_dates(1, 2, 3)}
    orders = {
        "order_id": [1, 2, 3, 4],
        "customer_id": [9, 7, None, 9],
        "order_date": make_dates(14, 15, 16, 17),
    }
    items = {"order_id": [4, 1, 1], "price": [1.5, 2.0, 3.25]}
    tables = {"customers": customers, "items": items, "orders": orders}
    return {name: pl.DataFrame(columns) for name, columns in tables.items()}


def link(database, schema=None, saved_schema=None, **options):
    data = khop.read(database=database, schema=schema)
    return link_database(data.database, ReadOptions(**options), saved_schema)


def check_shop(linked):
    assert format_schema(linked.schema) == SCHEMA
    assert linked.tables["orders"].parents["customer_id"].tolist() == [2, 0, -1, 2]
    assert to_days(linked.tables["items"].time) == [17, 14, 14]
    assert linked.tables["customers"].table.frame["name"].to_list() == ["Ann", "Zoë", "Cy"]
    assert linked.tables["items"].table.frame["price"].cast(float).to_list() == [1.5, 2, 3.25]


def write_shop(directory):
    directory.mkdir(exist_ok=True)
    for name, frame in make_shop().items():
        frame.write_csv(directory / f"{name}.csv")
    return directory
