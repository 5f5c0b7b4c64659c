"""Small databases with random schemas, and changes to the rows that are later than a cutoff.

A database is a dict of Polars frames, and its schema has the layout of schema.json. A composite
primary key is a list, and a composite foreign key is named by its columns joined with "+".
Every database has `users` (key `user_id`) and its timed child `events` (`user_id`, `time`,
`amount`). Tables are listed parents first.
"""

from datetime import datetime, timedelta

import numpy as np
import polars as pl

START_TIME = datetime(2020, 1, 1)
DURATION_DAYS = 360  # Times are whole days, so they tie with each other and with cutoffs.
OPTIONAL_ENTITIES = ["team", "product", "ticket", "payment", "note"]
WORDS = ["late", "parcel", "refund", "broken", "thanks", "again", "quick", "wrong", "size", "great"]


def generate_database(seed, user_count=30):
    """Return the tables and the schema of a database with 2 to 8 tables."""
    rng = np.random.default_rng(seed)
    tables, schema = {}, {}
    optional = [entity for entity in OPTIONAL_ENTITIES if rng.random() < 0.5]
    for entity in ["user", *optional[:1], "event", *optional[1:]]:
        parents = list(rng.choice(list(tables), rng.integers(3))) if tables else []
        _add_table(
            rng,
            tables,
            schema,
            entity,
            row_count=user_count * {"user": 1, "event": 8}.get(entity, rng.integers(1, 4)),
            parents=["users"] * (entity == "event") + [str(parent) for parent in parents],
        )
    if rng.random() < 0.5:
        _add_junction_table(rng, tables, schema)
    shuffled = {name: table[rng.permutation(len(table))] for name, table in tables.items()}
    return shuffled, schema


def draw_cutoff(seed):
    """Return a time in the middle half of the databases' period."""
    days = np.random.default_rng(seed).integers(DURATION_DAYS // 4, DURATION_DAYS * 3 // 4)
    return START_TIME + timedelta(days=int(days))


def get_primary_key(table_schema):
    key = table_schema["primary_key"] or []
    return [key] if isinstance(key, str) else key


def compute_row_times(tables, schema):
    """Return each row's own time or, in a table without one, the latest time of its parents.

    The time is null if there is neither. Self-references are not followed.
    """
    times = {}

    def compute_table_times(name):
        if name in times:
            return times[name]
        table, time_column = tables[name], schema[name]["time_column"]
        candidates = [pl.repeat(None, len(table), dtype=pl.Datetime("us"), eager=True)]
        if time_column:
            candidates.append(table[time_column].cast(pl.Datetime("us")))
        for key, parent in schema[name]["foreign_keys"].items():
            if not time_column and parent != name:
                parent_key = get_primary_key(schema[parent])
                parent_times = (
                    tables[parent]
                    .select(parent_key)
                    .with_columns(_time=compute_table_times(parent))
                )
                joined = table.select(key.split("+")).join(
                    parent_times,
                    left_on=key.split("+"),
                    right_on=parent_key,
                    how="left",
                    maintain_order="left",
                )
                candidates.append(joined["_time"])
        times[name] = pl.select(pl.max_horizontal(candidates)).to_series()
        return times[name]

    return {name: compute_table_times(name) for name in tables}


def find_later_rows(tables, schema, cutoff):
    """Return, by table, the Boolean mask of the rows whose time is later than `cutoff`."""
    times = compute_row_times(tables, schema)
    return {name: (time > cutoff).fill_null(False) for name, time in times.items()}


def delete_later_rows(tables, schema, cutoff):
    is_later = find_later_rows(tables, schema, cutoff)
    return {name: table.filter(~is_later[name]) for name, table in tables.items()}


def alter_later_rows(tables, schema, cutoff, seed=0):
    """Change the values, foreign keys and times of the rows later than `cutoff`, which stay later.

    Primary keys are unchanged, and so are the foreign keys of tables that inherit their times.
    """
    rng = np.random.default_rng(seed)
    altered = {}
    for name, is_later in find_later_rows(tables, schema, cutoff).items():
        table, time_column = tables[name], schema[name]["time_column"]
        foreign_keys = [key.split("+") for key in schema[name]["foreign_keys"]]
        primary_key = get_primary_key(schema[name])
        key_columns = set(primary_key).union(*foreign_keys)
        replacements = {
            column: _alter_values(rng, table[column])
            for column in table.columns
            if column not in key_columns
        }
        for columns in foreign_keys:
            if time_column and set(columns).isdisjoint(primary_key):
                replacements |= table.select(columns)[rng.permutation(len(table))].to_dict()
        altered[name] = table.with_columns(
            values.zip_with(is_later, table[column]).alias(column)
            for column, values in replacements.items()
        )
    return altered


def _alter_values(rng, values):
    if values.dtype.is_temporal():
        delays = pl.Series(
            rng.integers(1, 60, len(values)).astype("timedelta64[D]").astype("m8[us]")
        )
        return (values.cast(pl.Datetime("us")) + delays).cast(values.dtype)
    if values.dtype == pl.Boolean:
        return ~values
    if values.dtype == pl.String:
        return values.fill_null("") + " altered"
    return (values.fill_null(0) * -3 + 1000).cast(values.dtype)


def _add_table(rng, tables, schema, entity, row_count, parents):
    name, is_required = f"{entity}s", entity in ("user", "event")
    ids = pl.Series(f"{entity}_id", rng.permutation(row_count * 2)[:row_count] + 1)
    if not is_required and rng.random() < 0.25:
        indices = np.arange(row_count)
        table = pl.DataFrame({f"{entity}_series": indices // 3, f"{entity}_number": indices % 3})
        primary_key = table.columns
    else:
        table = (entity[0] + ids.cast(pl.String) if rng.random() < 0.3 else ids).rename(ids.name)
        table, primary_key = table.to_frame(), ids.name
    is_timed = entity == "event" or rng.random() < 0.5
    tables[name] = table
    schema[name] = {
        "primary_key": primary_key,
        "time_column": "time" if is_timed else None,
        "foreign_keys": {},
    }
    # Whether a time is inherited through a self-reference is left out of these databases.
    if (is_timed or not parents) and rng.random() < 0.3:
        parents = [*parents, name]
    for parent in parents:
        _add_foreign_key(rng, tables, schema, name, parent)
    # Times are independent of the parents' times, so many children are older than their parents.
    times = _draw_times(rng, row_count, DURATION_DAYS // 2 if entity == "user" else DURATION_DAYS)
    columns = _draw_features(rng, times)
    if is_timed:
        columns["time"] = _insert_nulls(rng, times, 0 if is_required else rng.choice([0, 0.05]))
    tables[name] = tables[name].with_columns(**columns)


def _add_junction_table(rng, tables, schema):
    """Add an untimed table that has only its two foreign keys."""
    name, parents = "memberships", ["users", str(rng.choice(list(tables)))]
    tables[name] = pl.DataFrame({"index": range(2 * len(tables["users"]))})
    schema[name] = {"primary_key": None, "time_column": None, "foreign_keys": {}}
    for parent in parents:
        _add_foreign_key(rng, tables, schema, name, parent)
    tables[name] = tables[name].drop("index")
    if rng.random() < 0.5:
        tables[name] = tables[name].drop_nulls().unique(maintain_order=True)
        schema[name]["primary_key"] = tables[name].columns


def _add_foreign_key(rng, tables, schema, name, parent):
    """Add a key with skewed frequencies and, at random, some null and some dangling values."""
    row_count = len(tables[name])
    keys = tables[parent].select(get_primary_key(schema[parent]))
    keys = keys[(len(keys) * rng.random(row_count) ** 2).astype(int)]
    is_dangling = pl.Series(rng.random(row_count) < rng.choice([0, 0.03]))
    is_null = pl.Series(rng.random(row_count) < rng.choice([0, 0.1]))
    prefix = "parent_" if parent == name else ""
    while prefix + keys.columns[0] in tables[name].columns:
        prefix += "other_"
    for values in keys:
        unknown = values + ("x" if values.dtype == pl.String else 1_000_000)
        values = unknown.zip_with(is_dangling, values).set(is_null, None)
        tables[name] = tables[name].with_columns(values.alias(prefix + values.name))
    schema[name]["foreign_keys"]["+".join(prefix + column for column in keys.columns)] = parent


def _draw_times(rng, count, day_count):
    days = rng.integers(day_count, size=count).astype("timedelta64[D]")
    return pl.Series(np.datetime64(START_TIME, "us") + days)


def _draw_features(rng, times):
    """Return `amount` and a random subset of other columns, some of them with nulls."""
    count = len(times)
    optional_columns = {
        "quantity": pl.Series(rng.poisson(20, count)),
        "category": pl.Series(rng.choice(["red", "green", "blue"], count)),
        "is_flagged": pl.Series(rng.random(count) < 0.3),
        "due_date": (times + (_draw_times(rng, count, 40) - START_TIME)).dt.date(),
        "comment": pl.Series([" ".join(rng.choice(WORDS, 6)) for _ in range(count)]),
    }
    columns = {"amount": pl.Series(rng.lognormal(2, 1, count).round(2))}
    columns |= {name: values for name, values in optional_columns.items() if rng.random() < 0.4}
    return {
        name: _insert_nulls(rng, values, rng.choice([0, 0.15])) for name, values in columns.items()
    }


def _insert_nulls(rng, values, probability):
    return values.clone().scatter(np.flatnonzero(rng.random(len(values)) < probability), None)
