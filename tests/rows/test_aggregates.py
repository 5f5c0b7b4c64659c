import sqlite3

import numpy as np
import pytest

import khop
from khop.data.rows.encoding import encode_database, fit_node_schemas
from khop.data.rows.examples import RowExamples
from khop.kernels.cpu.window_aggregates import Events, list_statistics, sort_groups
from khop.models.rows.aggregates import AggregateBlock, Aggregator
from khop.models.rows.label_inputs import LabelInputs
from khop.models.rows.paths import extend_path
from khop.options.rows import RowOptions
from khop.preprocessing.dates import DAY
from khop.tables.database.linking import link_database
from tests.rows.databases import compute_row_times, generate_database, get_primary_key

WINDOWS = [30.0 * DAY, 100.0 * DAY, -1.0, -3.0]
SQL_STATISTICS = {
    "last_age": ":cutoff - MAX(time)",
    "first_age": ":cutoff - MIN(time)",
    "time_count": "COUNT(DISTINCT time)",
    "mean_interval": "(MAX(time) - MIN(time)) / (COUNT(DISTINCT time) - 1)",
    "relative_last_age": "(:cutoff - MAX(time)) / (:cutoff - MIN(time))",
    "first_delay": "MIN(time - user_time)",
    "last_delay": "MAX(time - user_time)",
    "min": "MIN(amount)",
    "max": "MAX(amount)",
    "std": "SQRT(MAX(AVG(amount * amount) - AVG(amount) * AVG(amount), 0))",
    "count": "COUNT(time)",
    "mean": "AVG(amount)",
    "sum": "TOTAL(amount)",
}


def load_into_sqlite(tables, schema):
    connection, times = sqlite3.connect(":memory:"), compute_row_times(tables, schema)
    for name, table in tables.items():
        table = table.drop("time", "due_date", strict=False)
        table = table.with_columns(time=times[name].dt.epoch("s").cast(float))
        connection.execute(f"CREATE TABLE {name} ({', '.join(table.columns)})")
        marks = ", ".join("?" * table.width)
        connection.executemany(f"INSERT INTO {name} VALUES ({marks})", table.rows())
    return connection


def write_reference_query(schema, path, statistics):
    """Join the tables of `path`. An event's time is the latest of its rows' times."""
    joins = []
    for index, step in enumerate(path, 1):
        child, parent = (index - 1, index) if step.is_up else (index, index - 1)
        pairs = zip(step.key.split("+"), get_primary_key(schema[step.parent]), strict=True)
        condition = " AND ".join(f"t{child}.{a} = t{parent}.{b}" for a, b in pairs)
        joins.append(f"JOIN {step.table} t{index} ON {condition}")
    times = ", ".join(f"COALESCE(t{index + 1}.time, 0)" for index in range(len(path)))
    columns = []
    for name, window, _ in statistics:
        size = WINDOWS[window] if window >= 0 else None
        condition = (
            f"time > :cutoff - {size}" if size and size > 0 else f"recency <= -({size or -1e9})"
        )
        columns.append(f"(SELECT {SQL_STATISTICS[name]} FROM ranked WHERE {condition})")
    return f"""
        WITH joined AS (
            SELECT MAX(0, {times}) AS time, t0.time AS user_time, t{len(path)}.amount AS amount
            FROM users t0 {" ".join(joins)}
            WHERE t0.user_id = :user AND COALESCE(t0.time, 0) <= :cutoff
        ), ranked AS (
            SELECT *, DENSE_RANK() OVER (ORDER BY time DESC) AS recency
            FROM joined WHERE time <= :cutoff
        ) SELECT {", ".join(columns)}"""


@pytest.mark.parametrize("seed", range(4))
def test_aggregates_equal_sql(seed):
    tables, schema = generate_database(seed, user_count=12)
    tables = {k: v.drop_nulls("time") if "time" in v.columns else v for k, v in tables.items()}
    options = RowOptions()
    database = link_database(khop.read(database=tables, schema=schema).database, options)
    schemas = fit_node_schemas(database, "users", (), np.inf, options)
    graph, connection = (
        encode_database(database, schemas, options),
        load_into_sqlite(tables, schema),
    )
    rng = np.random.default_rng(seed)
    index = rng.integers(12, size=30)
    cutoffs = 1577836800.0 + DAY * rng.integers(181, 360, len(index))  # After every user's time.
    examples = RowExamples("node", [], None, index=index, time=cutoffs, keys=tables["users"][index])
    patterns = "d", "du", "dd", "ddu"
    paths = [path for pattern in patterns for path in extend_path(graph, "users", (), pattern)]
    paths = [p for p in paths if all(schema[step.table]["time_column"] for step in p)]
    assert paths
    for path in paths:
        names = [value.name for value in schemas[path[-1].table].values]
        statistics = list_statistics(len(WINDOWS), len(names))
        selected = [i for i, s in enumerate(statistics) if s[2] in (-1, names.index("amount"))]
        aggregator = Aggregator(
            "users", WINDOWS, [AggregateBlock("windows", [], [*path], selected)]
        )
        query = write_reference_query(schema, path, [statistics[i] for i in selected])
        expected = [
            connection.execute(query, {"user": user, "cutoff": cutoff}).fetchone()
            for user, cutoff in zip(examples.keys["user_id"], cutoffs, strict=True)
        ]
        actual = aggregator.compute(LabelInputs(graph, "users"), examples)
        np.testing.assert_allclose(actual, np.array(expected, float), rtol=1e-5, atol=1e-4)


def test_sort_groups_equals_lexsort():
    rng = np.random.default_rng(0)
    sizes = np.array([0, 1, 2, 9, 10, 3_000, 0, 57])
    groups, keys = (
        np.arange(len(sizes)).repeat(sizes),
        rng.permutation(sizes.sum()).astype(np.uint32),
    )
    time = rng.integers(40, size=len(groups)).astype(float)
    events = Events(np.append(0, sizes.cumsum()), np.arange(len(time), dtype=np.int32), time.copy())
    sort_groups(events, keys)
    assert events.rows.tolist() == np.lexsort([keys, time, groups]).tolist()
    assert events.time.tolist() == time[events.rows].tolist()
