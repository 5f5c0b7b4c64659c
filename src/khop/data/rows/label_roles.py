"""Finding the entity table, and the columns that hold keys, cutoffs, labels and the split."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from khop.data.rows.problem import RowProblem
from khop.errors import OptionError
from khop.io.table import Table, format_values, locate_column
from khop.options.rows import RowTaskOptions
from khop.options.values import to_string_list
from khop.preprocessing.column import Column, iter_columns
from khop.preprocessing.dates import YEAR
from khop.preprocessing.encoders import TimestampEncoder
from khop.preprocessing.task_inference import split_words
from khop.preprocessing.time_units import MAX_DATE_DISTANCE
from khop.tables.columns import (
    build_role_conflict_error,
    find_first_column,
    find_option_column,
    find_option_columns,
    list_data_columns,
)
from khop.tables.database.linking import LinkedDatabase, parse_times
from khop.tables.node_types import get_entity_noun

CUTOFF_WORDS = {"cutoff", "timestamp", "time", "date", "datetime", "ts", "anchor", "snapshot"}
LABEL_NAMES = "label", "target", "y"


@dataclass(frozen=True)
class LabelRoles:
    """The entity table's name, and columns of the table that holds the labels."""

    table: str
    labels: list[str]
    split: str | None
    time: str | None
    keys: list[str] = field(default_factory=list)

    @classmethod
    def from_entity_table(cls, database: LinkedDatabase, options: RowTaskOptions) -> Self:
        """Find the columns of `--table T --label COL`."""
        names = to_string_list(options.label)
        if not names:
            raise OptionError("Say what to predict: pass --query, --labels, or --label COLUMN.")
        name = database.resolve_table(options.table or _find_label_owner(database, names[0]))
        table, schema = database.tables[name].table, database.tables[name].schema
        labels = [database.resolve_column(name, _strip_table(label, name)) for label in names]
        time = find_option_column(options, "time", table)
        split = _find_split(table, options, labels)
        reserved = dict.fromkeys(schema.key_columns, "a key") | {split: "the split"}
        _check_labels(labels, reserved | dict.fromkeys([time, schema.time_column], "the time"))
        return cls(name, list(dict.fromkeys(labels)), split, time)

    @classmethod
    def from_label_table(
        cls, database: LinkedDatabase, table: Table, options: RowTaskOptions
    ) -> Self:
        """Find the entity table and the columns of `--labels L`."""
        labels = find_option_columns(options, "label", [table])
        time = find_option_column(options, "time", table)
        split = _find_split(table, options, labels)
        entity = options.table and database.resolve_table(options.table)
        entity = entity or _infer_entity_table(database, table, {*labels, time, split})
        keys = _find_keys(database, entity, table, {*labels, time, split})
        reserved = {*keys, *(labels or map(table.find_column, LABEL_NAMES)), split}
        time = time or _infer_time_column(database, table, reserved, "Choose one with --time.")
        labels = labels or _infer_label_column(table, {*keys, time, split})
        _check_labels(labels, dict.fromkeys(keys, "a key") | {split: "the split", time: "the time"})
        return cls(entity, labels, split, time, keys)

    @classmethod
    def from_problem(cls, problem: RowProblem, labels: list[str], table: Table) -> Self:
        """Find a fitted model's columns in `table`, where they are optional."""
        split = find_first_column(table, problem.split_column or "split")
        time = find_first_column(table, problem.time_column)
        return cls(problem.table, labels, None if split in labels else split, time)

    def resolve_keys(self, database: LinkedDatabase, problem: RowProblem, table: Table) -> Self:
        """Return these roles with the key and time columns of a label table at prediction."""
        reserved = {*map(table.find_column, self.labels), self.split, self.time}
        keys = list(filter(None, map(table.find_column, problem.key_columns)))
        if not keys or len(keys) < len(problem.key_columns):
            keys = _find_keys(database, self.table, table, reserved)
        time = self.time
        if problem.is_forecast and not time:
            time = _infer_time_column(database, table, {*keys, *reserved}, "Remove the others.")
        return replace(self, keys=keys, time=time)


def _strip_table(name: str, table_name: str) -> str:
    prefix, dot, column = name.partition(".")
    return column if dot and prefix.casefold() == table_name.casefold() else name


def _find_label_owner(database: LinkedDatabase, label: str) -> str:
    tables = {name: linked.table for name, linked in database.tables.items()}
    owners = [name for name, t in tables.items() if t.find_column(_strip_table(label, name))]
    if not owners:
        locate_column(list(tables.values()), label, "for --label")
    if len(owners) > 1:
        raise OptionError(
            f"Column {label!r} is in the tables {format_values(owners)}. Choose one with --table."
        )
    return owners[0]


def _find_split(table: Table, options: RowTaskOptions, labels: list[str]) -> str | None:
    ignored = [name.rpartition(".")[2] for name in to_string_list(options.ignore)]
    default = table.find_column("split")
    is_default_unused = default in labels or default in map(table.find_column, ignored)
    return find_option_column(options, "split", table) or (None if is_default_unused else default)


def _check_labels(labels: list[str], reserved: dict[str | None, str]) -> None:
    for name in labels:
        if name in reserved:
            raise build_role_conflict_error(name, reserved[name], "a label")


def _match_keys(
    database: LinkedDatabase, entity: str, table: Table, reserved: Collection[str | None]
) -> list[str]:
    """Return the columns of `table` that are named like the key of `entity`, or like keys to it."""
    primary_key = database.tables[entity].schema.primary_key
    spellings = [
        key.columns
        for linked in database.tables.values()
        for key in linked.schema.foreign_keys
        if key.table == entity and key.referenced_columns == primary_key
    ]
    if len(primary_key) == 1:
        noun = get_entity_noun(entity)
        spellings += [[name] for name in table.columns if noun and get_entity_noun(name) == noun]
    for names in [primary_key, *spellings]:
        columns = [c for c in map(table.find_column, names) if c and c not in reserved]
        if columns and len(columns) == len(names):
            return columns
    return []


def _infer_entity_table(
    database: LinkedDatabase, table: Table, reserved: Collection[str | None]
) -> str:
    scores = {}
    for name, linked in database.tables.items():
        if keys := _match_keys(database, name, table, reserved):
            # A table whose key refers to another table only extends that table.
            primary_key, foreign_keys = linked.schema.primary_key, linked.schema.foreign_keys
            is_extension = any(key.columns == primary_key for key in foreign_keys)
            is_complete = bool((database.find_rows(name, table, keys) >= 0).all())
            scores[name] = len(keys), is_complete, not is_extension
    best = [name for name, score in scores.items() if score == max(scores.values())]
    if len(best) != 1:
        cause = "it has the keys of several tables" if best else "it has no table's primary key"
        choices = format_values(best or list(database.tables), 12)
        raise table.make_error(f"{cause}. Pass --table with one of {choices}.")
    return best[0]


def _find_keys(
    database: LinkedDatabase, entity: str, table: Table, reserved: Collection[str | None]
) -> list[str]:
    if keys := _match_keys(database, entity, table, reserved):
        return keys
    primary_key = database.tables[entity].schema.primary_key
    if not primary_key:
        raise table.make_error(f"table {entity!r} has no primary key. Declare one with --schema.")
    if len(primary_key) == 1 and (key := find_first_column(table, "id", "entity", "entity_id")):
        return [key]
    raise table.make_error(
        f"it needs the key of table {entity!r}, in {format_values(primary_key)}. "
        f"Its columns are {format_values(table.columns, 12)}."
    )


def _infer_time_column(
    database: LinkedDatabase, table: Table, reserved: Collection[str | None], remedy: str
) -> str | None:
    names = list_data_columns(table, *reserved)
    columns = list(iter_columns(table, names, database.options))
    dates = [column.name for column in columns if TimestampEncoder.matches(column)]
    # The whole name must match, since `delivery_time` may be a label.
    named = [name for name in names if set(split_words(name) or [""]) <= CUTOFF_WORDS]
    candidates = [name for name in dates if name in named] or dates or named
    candidates = candidates or [c.name for c in columns if _holds_database_times(database, c)]
    if len(candidates) > 1:
        raise table.make_error(f"the cutoffs could be in {format_values(candidates)}. {remedy}")
    return next(iter(candidates), None)


def _holds_database_times(database: LinkedDatabase, column: Column) -> bool:
    """Return whether `column` holds numbers, such as years or Unix times, near the end time."""
    if not (column.is_numeric and np.isfinite(column.parsed.values).all()):
        return False
    times, end_time = parse_times(column), database.end_time
    # Any small number is a time in 1970.
    return bool((np.abs(times - end_time) < MAX_DATE_DISTANCE).all() and times.min() > YEAR)


def _infer_label_column(table: Table, reserved: Collection[str | None]) -> list[str]:
    names = list_data_columns(table, *reserved)
    named = [name for name in map(table.find_column, LABEL_NAMES) if name and name in names]
    if len(candidates := named or names) != 1:
        choices = f"the label could be {format_values(candidates, 12)}. Choose with --label."
        raise table.make_error(choices if names else "it has no label column. Add one.")
    return candidates
