"""A generated shop database, for the demo, the tests and the benchmarks.

Customers order at their own rate until they churn. After each order, the churn probability rises
with the customer's preference for discounts, which only `order_items` shows, and with the defects
of the order's products, which only `reviews` shows. Items come from a customer's favourite product
and category, or else by popularity. No column depends on an event later than its row.
"""

from datetime import datetime
from typing import Any

import numpy as np
import polars as pl
from scipy.special import expit

SHOP_SCHEMA: dict[str, dict[str, Any]] = {
    "customers": {"primary_key": "customer_id", "time_column": "signup_time", "foreign_keys": {}},
    "products": {"primary_key": "product_id", "time_column": None, "foreign_keys": {}},
    "orders": {
        "primary_key": "order_id",
        "time_column": "order_time",
        "foreign_keys": {"customer_id": "customers"},
    },
    "order_items": {
        "primary_key": "item_id",
        "time_column": None,
        "foreign_keys": {"order_id": "orders", "product_id": "products"},
    },
    "reviews": {
        "primary_key": "review_id",
        "time_column": "review_time",
        "foreign_keys": {"customer_id": "customers", "product_id": "products"},
    },
}
CHURN_QUERY = "PREDICT COUNT(orders.*, 0, 90, days) = 0 FOR EACH customers.customer_id"

START_TIME = datetime(2023, 1, 1)
DURATION_DAYS = 731
ROWS_PER_CUSTOMER = 21.1  # The mean over all tables, as measured.
REVIEW_PROBABILITY = 0.15
CATEGORIES = ["books", "clothing", "electronics", "garden", "grocery", "health", "sports", "toys"]
CHANNELS = ["referral", "search", "social", "coupon"]
COUNTRIES = ["US", "GB", "DE", "FR", "CA", "JP"]
PAYMENT_METHODS = ["card", "wallet", "invoice"]
COMMENTS_BY_RATING = [
    ["Arrived broken", "Stopped working after a day", "Nothing like the picture"],
    ["Poor quality for the price", "Would not buy again", "Feels cheap"],
    ["Does the job", "About what I expected", "Fine, but delivery was slow"],
    ["Good value", "Works well", "Happy with it overall"],
    ["Excellent quality", "Exactly what I needed", "Would buy again"],
]


def generate_shop(row_count: int = 50_000, seed: int = 0) -> dict[str, pl.DataFrame]:
    """Return the tables of SHOP_SCHEMA, with about `row_count` rows in all, over two years."""
    rng = np.random.default_rng(seed)
    # Until `_publish_tables`, keys are row indices, times are days, and latent columns are present.
    customer_count = max(round(row_count / ROWS_PER_CUSTOMER), 2)
    products = _generate_products(rng, products_per_category=2 + round(customer_count**0.5 / 3))
    customers = _generate_customers(rng, customer_count, products)
    orders = _generate_orders(rng, customers)
    items = _generate_items(rng, orders, customers, products)
    orders, items = _remove_orders_after_churn(rng, orders, items, customers)
    reviews = _generate_reviews(rng, orders, items)
    return _publish_tables(customers, products, orders, items, reviews)


def _generate_products(rng: np.random.Generator, products_per_category: int) -> pl.DataFrame:
    category = np.repeat(np.arange(len(CATEGORIES)), products_per_category)
    category_price = rng.uniform(2, 4, len(CATEGORIES))
    popularity = rng.lognormal(0, 1, len(category))
    return pl.DataFrame(
        {
            "category": pl.Series(CATEGORIES).gather(category),
            "price": np.round(np.ceil(rng.lognormal(category_price[category], 0.5)) - 0.01, 2),
            "popularity": popularity / popularity.sum(),
            "defect_rate": rng.beta(0.6, 4, len(category)),
        }
    )


def _generate_customers(
    rng: np.random.Generator, count: int, products: pl.DataFrame
) -> pl.DataFrame:
    discount_preference = rng.beta(0.6, 1.2, count)
    channel = rng.binomial(len(CHANNELS) - 1, 0.35 + 0.3 * discount_preference)
    return pl.DataFrame(
        {
            "signup_time": np.sort(DURATION_DAYS * rng.random(count) ** 1.5),
            "country": pl.Series(COUNTRIES).gather(rng.binomial(len(COUNTRIES) - 1, 0.25, count)),
            "age": pl.Series(18 + rng.gamma(4, 5, count).astype(np.int32)).scatter(
                np.flatnonzero(rng.random(count) < 0.1), None
            ),
            "channel": pl.Series(CHANNELS).gather(channel),
            "discount_preference": discount_preference,
            "orders_per_day": rng.gamma(2, 0.01, count),
            "extra_items_per_order": rng.gamma(2, 0.5, count),
            "favourite_product": rng.choice(len(products), count, p=products["popularity"]),
        }
    )


def _generate_orders(rng: np.random.Generator, customers: pl.DataFrame) -> pl.DataFrame:
    """Return the orders that would be placed if no customer churned, sorted by time."""
    signup_time = customers["signup_time"].to_numpy()
    remaining_days = DURATION_DAYS - signup_time
    repeat_counts = rng.poisson(customers["orders_per_day"].to_numpy() * remaining_days)
    first_buyers = np.flatnonzero(rng.random(len(customers)) < 0.9)
    customer = np.r_[first_buyers, np.repeat(np.arange(len(customers)), repeat_counts)]
    delay = rng.random(len(customer)) * remaining_days[customer]
    delay[: len(first_buyers)] /= DURATION_DAYS  # A first order follows the signup within a day.
    payment_method = rng.binomial(len(PAYMENT_METHODS) - 1, 0.25, len(customer))
    return pl.DataFrame(
        {
            "customer_id": customer,
            "order_time": signup_time[customer] + delay,
            "payment_method": pl.Series(PAYMENT_METHODS).gather(payment_method),
        }
    ).sort("order_time", maintain_order=True)


def _generate_items(
    rng: np.random.Generator, orders: pl.DataFrame, customers: pl.DataFrame, products: pl.DataFrame
) -> pl.DataFrame:
    buyer = orders["customer_id"].to_numpy()
    item_counts = 1 + rng.poisson(customers["extra_items_per_order"].to_numpy()[buyer])
    order = np.repeat(np.arange(len(orders)), item_counts)
    customer, count = buyer[order], len(order)
    favourite = customers["favourite_product"].to_numpy()[customer]
    category_size = len(products) // len(CATEGORIES)
    same_category = favourite - favourite % category_size + rng.integers(category_size, size=count)
    popular = rng.choice(len(products), count, p=products["popularity"])
    product = np.choose(rng.integers(4, size=count), [favourite, same_category, popular, popular])
    is_discounted = rng.random(count) < customers["discount_preference"].to_numpy()[customer]
    return pl.DataFrame(
        {
            "order_id": order,
            "product_id": product,
            "quantity": rng.geometric(0.75, count).astype(np.int32),
            "unit_price": products["price"].gather(product),
            "discount": is_discounted * rng.integers(1, 4, count) / 10,
            "is_defective": rng.random(count) < products["defect_rate"].to_numpy()[product],
        }
    )


def _remove_orders_after_churn(
    rng: np.random.Generator, orders: pl.DataFrame, items: pl.DataFrame, customers: pl.DataFrame
) -> tuple[pl.DataFrame, pl.DataFrame]:
    customer, time = orders["customer_id"].to_numpy(), orders["order_time"].to_numpy()
    order = items["order_id"].to_numpy()
    has_defect = np.bincount(order, items["is_defective"].to_numpy(), len(orders)) > 0
    logit = -4.6 + 4 * customers["discount_preference"].to_numpy()[customer] + 2 * has_defect
    causes_churn = rng.random(len(orders)) < expit(logit)
    churn_time = np.full(len(customers), np.inf)
    np.minimum.at(churn_time, customer[causes_churn], time[causes_churn])
    is_placed = time <= churn_time[customer]
    items = items.with_columns(order_id=(np.cumsum(is_placed) - 1)[order])
    return orders.filter(is_placed), items.filter(is_placed[order])


def _generate_reviews(
    rng: np.random.Generator, orders: pl.DataFrame, items: pl.DataFrame
) -> pl.DataFrame:
    probability = REVIEW_PROBABILITY * (1 + 2 * items["is_defective"].to_numpy())
    items = items.filter(rng.random(len(items)) < probability)
    orders, count = orders[items["order_id"]], len(items)
    rating = 1 + rng.binomial(4, np.where(items["is_defective"].to_numpy(), 0.2, 0.8))
    comments = np.array(COMMENTS_BY_RATING)
    comment = (rating - 1) * comments.shape[1] + rng.integers(comments.shape[1], size=count)
    reviews = pl.DataFrame(
        {
            "customer_id": orders["customer_id"],
            "product_id": items["product_id"],
            "review_time": orders["order_time"] + 2 + rng.exponential(5, count),
            "rating": rating.astype(np.int32),
            "comment": pl.Series(comments.ravel()).gather(comment),
        }
    )
    reviews = reviews.filter(pl.col("review_time") < DURATION_DAYS)
    return reviews.sort("review_time", maintain_order=True)


def _publish_tables(
    customers: pl.DataFrame,
    products: pl.DataFrame,
    orders: pl.DataFrame,
    items: pl.DataFrame,
    reviews: pl.DataFrame,
) -> dict[str, pl.DataFrame]:
    """Drop the latent columns, number the rows from 1, and convert days to timestamps."""
    item_amount = items["quantity"] * items["unit_price"] * (1 - items["discount"])
    amount = np.bincount(items["order_id"].to_numpy(), item_amount.to_numpy(), len(orders))
    tables = {
        "customers": customers.select("signup_time", "country", "age", "channel"),
        "products": products.select("category", "price"),
        "orders": orders.with_columns(amount=amount.round(2)),
        "order_items": items.drop("is_defective"),
        "reviews": reviews,
    }
    for name, schema in SHOP_SCHEMA.items():
        table = tables[name].with_row_index(schema["primary_key"])
        keys = pl.col(schema["primary_key"], *schema["foreign_keys"])
        tables[name] = table.with_columns(keys.cast(pl.Int64) + 1)
        if time_column := schema["time_column"]:
            offset = pl.duration(seconds=(pl.col(time_column) * 86_400).cast(pl.Int64))
            tables[name] = tables[name].with_columns((START_TIME + offset).alias(time_column))
    return tables
