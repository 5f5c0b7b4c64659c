"""Detection and exclusion of columns that contain the future."""

import numpy as np
import polars as pl
import pytest

import khop
from khop.data.rows.dataset import fit_row_dataset
from khop.data.rows.examples import fit_examples
from khop.data.shop import CHURN_QUERY, SHOP_SCHEMA, generate_shop
from khop.errors import KhopError
from khop.options.rows import RowOptions
from khop.tables.database.linking import link_database
from khop.tasks.rows.leakage import exclude_leaking_columns
from tests.rows.databases import alter_later_rows
from tests.rows.example_tables import to_date

SHOP = generate_shop(12_000, seed=0)
QUICK = {"model": "boosting", "effort": "quick"}


def prepare_dataset(data, **arguments):
    options = RowOptions(**arguments)
    database = link_database(data.database, options)
    problem, examples = fit_examples(database, data.tables.get("labels"), options)
    dataset = fit_row_dataset(database, problem, examples, options)
    return exclude_leaking_columns(database, dataset, problem, options)


def find_excluded_columns(tables, schema=None, labels=None, **arguments):
    data = khop.read(database=tables, schema=schema, labels=labels)
    return {
        f"{table}.{column}"
        for table, schema in prepare_dataset(data, **arguments)[0].schema.node_types.items()
        for column, reason in schema.encoder.dropped_columns.items()
        if reason == "leakage"
    }


def join_aggregates(parents, children, key, **aggregates):
    totals = children.group_by(key).agg(**aggregates)
    return parents.join(totals, key, "left", maintain_order="left")


def summarize_orders(customers):
    """Add columns computed at export time. Their names are neutral, so only values reveal them."""
    latest, end = pl.col("order_time").max(), SHOP["orders"]["order_time"].max()
    return join_aggregates(
        customers,
        SHOP["orders"],
        "customer_id",
        visits=pl.len().cast(pl.Int64),
        spend=pl.col("amount").sum(),
        basket=pl.col("amount").mean(),
        segment=pl.when((end - latest).dt.total_days() < 90)
        .then(pl.lit("a"))
        .otherwise(pl.lit("b")),
    )


def create_leaking_shop():
    customers, time = summarize_orders(SHOP["customers"]), pl.col("order_time")
    # The time of the first order is set once, so it is safe.
    customers = join_aggregates(
        customers, SHOP["orders"], "customer_id", seen=time.max(), converted=time.min()
    )
    products = join_aggregates(
        SHOP["products"], SHOP["order_items"], "product_id", sold=pl.col("quantity").sum()
    )
    return SHOP | {"customers": customers, "products": products}


def test_totals_statuses_and_overwritten_dates_are_excluded():
    expected = {f"customers.{name}" for name in ("visits", "spend", "basket", "segment", "seen")}
    actual = find_excluded_columns(create_leaking_shop(), SHOP_SCHEMA, query=CHURN_QUERY)
    assert actual == expected | {"products.sold"}


def test_columns_of_a_one_to_one_table_are_excluded():
    tables = SHOP | {"profiles": summarize_orders(SHOP["customers"].select("customer_id", "age"))}
    expected = {f"profiles.{name}" for name in ("visits", "spend", "basket", "segment")}
    assert find_excluded_columns(tables, query=CHURN_QUERY) == expected


def test_aggregates_of_the_label_in_a_parent_are_excluded():
    orders, label = SHOP["orders"], pl.col("is_returned")
    orders = orders.with_columns(is_returned=np.random.default_rng(0).random(len(orders)) < 0.3)
    customers = join_aggregates(
        SHOP["customers"], orders, "customer_id", returns=label.sum(), rate=label.mean()
    )
    tables = SHOP | {"orders": orders, "customers": customers}
    actual = find_excluded_columns(tables, SHOP_SCHEMA, table="orders", label=["is_returned"])
    assert actual == {"customers.returns", "customers.rate"}


def test_copy_of_a_static_label_is_excluded():
    customers = SHOP["customers"].drop("signup_time")
    label = np.random.default_rng(0).integers(2, size=len(customers))
    tables = {"customers": customers.with_columns(label=label, reason=np.array(["a", "b"])[label])}
    assert find_excluded_columns(tables, label=["label"]) == {"customers.reason"}


@pytest.mark.parametrize(
    ("churn_rates", "order_rates"),
    [((0.0003, 0.01), (0.03, 0.03)), ((1e-9, 1e-9), (0.002, 0.04)), ((0.0002, 0.004), (0.1, 0.02))],
)
def test_strong_causes_of_events_are_kept(churn_rates, order_rates):
    rng, count = np.random.default_rng(0), 600
    plan, seats, income = rng.integers(2, size=count), *rng.lognormal(0, 0.7, (2, count))
    days = np.minimum(730, rng.exponential(1 / np.array(churn_rates)[plan]))
    buyer = np.arange(count).repeat(rng.poisson(np.array(order_rates)[plan] * seats * days))
    customers = {"plan": np.array(["pro", "free"])[plan], "seats": seats, "income": income}
    orders = {
        "customer_id": buyer,
        "time": [to_date(day) for day in rng.random(len(buyer)) * days[buyer]],
        "amount": income[buyer] * rng.lognormal(0, 0.4, len(buyer)),
    }
    tables = {
        "customers": pl.DataFrame(customers).with_row_index("customer_id"),
        "orders": pl.DataFrame(orders),
    }
    assert find_excluded_columns(tables, query=CHURN_QUERY) == set()


def test_test_period_and_row_order_change_no_decision():
    tables = create_leaking_shop()
    dataset, expected = prepare_dataset(
        khop.read(database=tables, schema=SHOP_SCHEMA), query=CHURN_QUERY
    )
    examples = dataset.examples
    labels = examples.keys.with_columns(
        label=examples.targets[0].values, split=examples.split.to_series()
    )
    is_test = pl.col("split") == "test"
    test_start = labels.filter(is_test)["cutoff"].min()
    flipped = labels.with_columns(label=(pl.col("label") + is_test) % 2)
    altered = alter_later_rows(tables, SHOP_SCHEMA, test_start) | {"products": tables["products"]}
    first, second = (
        prepare_dataset(
            khop.read(database=database, schema=SHOP_SCHEMA, labels=table), label_delay="90 days"
        )[1]
        for database, table in [
            (tables, labels),
            ({k: t.reverse() for k, t in altered.items()}, flipped),
        ]
    )
    assert first == second == expected


def test_excluded_column_is_named_first_and_keep_restores_it(tmp_path):
    customers = join_aggregates(SHOP["customers"], SHOP["orders"], "customer_id", visits=pl.len())
    clean = khop.read(database=SHOP, schema=SHOP_SCHEMA)
    data = khop.read(database=SHOP | {"customers": customers}, schema=SHOP_SCHEMA)
    model = khop.RowPredictor(query=CHURN_QUERY, **QUICK).fit(data)
    model.save(tmp_path / "run")
    assert "'customers.visits'" in model.summary().splitlines()[0]
    assert "customers.visits" in (tmp_path / "run" / "report.html").read_text().split("</p>")[0]
    expected = khop.RowPredictor(query=CHURN_QUERY, **QUICK).fit(clean).predict(clean)
    assert khop.load(tmp_path / "run").predict(data).equals(expected)

    kept = khop.RowPredictor(query=CHURN_QUERY, keep="customers.visits", **QUICK).fit(data).metrics_
    assert "warnings" not in kept
    assert kept["val"]["roc_auc"] > model.metrics_["val"]["roc_auc"] + 0.03
    with pytest.raises(KhopError, match="visits"):
        prepare_dataset(data, query=CHURN_QUERY, keep="customers.visit")


def test_undated_child_table_that_determines_the_label_is_excluded():
    is_returned = np.random.default_rng(0).random(len(SHOP["orders"])) < 0.3
    orders = SHOP["orders"].select("order_id", "order_time", label=is_returned)
    returns = pl.concat([orders.filter("label").select("order_id")] * 2)
    data = khop.read(database={"orders": orders, "returns": returns})
    dataset, (warning,) = prepare_dataset(data, label="label")
    assert list(dataset.graph.node_types) == ["orders"] and "'returns.*'" in warning
    assert "returns" in prepare_dataset(data, label="label", keep="returns.*")[0].graph.node_types
