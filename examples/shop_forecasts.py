"""Forecast churn and spend for the customers of a generated shop, from a dict of data frames.

khop infers the keys and time columns. Each query defines the examples, their labels and a split by
time, and `predict` forecasts from the time of the latest row.
"""

import argparse

import khop
from khop.data.shop import generate_shop

QUERIES = {
    "Churn": "PREDICT COUNT(orders.*, 0, 90, days) = 0 FOR EACH customers.customer_id "
    "WHERE COUNT(orders.*, -90, 0, days) > 0",
    "Spend": "PREDICT SUM(orders.amount, 0, 30, days) FOR EACH customers.customer_id",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=50_000)
    parser.add_argument("--model", default="auto")
    arguments = parser.parse_args()

    data = khop.read(database=generate_shop(arguments.rows))
    for name, query in QUERIES.items():
        model = khop.RowPredictor(query=query, model=arguments.model).fit(data)
        (metric,) = model.metrics_["chosen_by"].values()
        print(f"{name}: test {metric} {model.metrics_['test'][metric]:.3f}")
        print(model.predict(data).head(3))


if __name__ == "__main__":
    main()
