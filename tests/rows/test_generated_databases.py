"""The generators that other tests rely on."""

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from khop.data.shop import SHOP_SCHEMA, generate_shop
from tests.rows.databases import (
    alter_later_rows,
    delete_later_rows,
    draw_cutoff,
    find_later_rows,
    generate_database,
)


def test_shop_is_reproducible_and_has_the_requested_size():
    tables, repeated = generate_shop(20_000, seed=1), generate_shop(20_000, seed=1)
    assert sum(map(len, tables.values())) == pytest.approx(20_000, rel=0.1)
    for name, table in tables.items():
        assert_frame_equal(table, repeated[name])


def test_shop_keys_resolve_and_orders_follow_signups():
    tables = generate_shop(500)
    for name, schema in SHOP_SCHEMA.items():
        for column, parent in schema["foreign_keys"].items():
            assert tables[name].join(tables[parent], on=column, how="anti").is_empty()
    orders = tables["orders"].join(tables["customers"], on="customer_id")
    assert (orders["order_time"] >= orders["signup_time"]).all()


def test_items_are_later_if_their_order_is():
    tables = generate_shop(500)
    earlier = delete_later_rows(tables, SHOP_SCHEMA, tables["orders"]["order_time"][49])
    assert len(earlier["orders"]) == 50
    assert_frame_equal(earlier["order_items"], tables["order_items"].filter(pl.col.order_id <= 50))


@pytest.mark.parametrize("seed", range(10))
def test_altering_changes_only_the_later_rows(seed):
    (tables, schema), cutoff = generate_database(seed), draw_cutoff(seed)
    altered = alter_later_rows(tables, schema, cutoff)
    expected = delete_later_rows(tables, schema, cutoff)
    for name, table in delete_later_rows(altered, schema, cutoff).items():
        assert_frame_equal(table, expected[name])
    is_later = find_later_rows(tables, schema, cutoff)["events"]
    assert is_later.any()
    assert altered["events"]["amount"].ne_missing(tables["events"]["amount"]).equals(is_later)
