"""A database whose foreign keys are resolved to row indices, and whose times are parsed."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from khop.errors import DataError
from khop.io.table import Table, format_count, quote_value
from khop.options.tables import ReadOptions
from khop.preprocessing.dates import DAY
from khop.tables.columns import find_required_column
from khop.tables.database.declarations import Database, resolve_name
from khop.tables.database.inference import infer_schema
from khop.tables.database.matching import check_id_spelling, find_dangling_rows, match_rows
from khop.tables.database.schema import DatabaseSchema, ForeignKey, TableSchema
from khop.tables.database.times import parse_times, read_times
from khop.tables.database.visibility import TimeResolver

__all__ = ["LinkedDatabase", "LinkedTable", "link_database", "parse_times"]
MIN_CALENDAR_DAYS = 365


@dataclass(frozen=True)
class LinkedTable:
    table: Table
    schema: TableSchema
    time: np.ndarray | None
    """The float64 Unix time from which each row is visible: its own, or else its parents'. It is
    -inf for always and inf for never. None if neither the table nor a parent has a time."""
    parents: dict[str, np.ndarray]
    """By foreign key name, the int32 index of each row's parent, or -1 if null or dangling."""

    def is_calendar(self) -> bool:
        """Return whether it has one row for each day, as a warehouse's date dimension does."""
        if self.time is None or self.schema.foreign_keys:
            return False
        days = np.sort(self.time[np.isfinite(self.time)])
        return len(days) >= MIN_CALENDAR_DAYS and bool((np.diff(days) == DAY).all())


@dataclass(frozen=True)
class LinkedDatabase:
    schema: DatabaseSchema
    tables: dict[str, LinkedTable]
    notes: list[str]
    name: str = "database"
    options: ReadOptions = field(default_factory=ReadOptions)

    def list_times(self) -> list[np.ndarray]:
        """Return the tables' times. A calendar extends into the future, so it counts only alone."""
        timed = [(t.time, t.is_calendar()) for t in self.tables.values() if t.time is not None]
        return [time for time, is_calendar in timed if not is_calendar] or [t for t, _ in timed]

    @cached_property
    def end_time(self) -> float:
        """The latest finite time in `list_times`, or inf if there is none."""
        ends = (time.max(where=time < np.inf, initial=-np.inf) for time in self.list_times())
        return float(max(filter(np.isfinite, ends), default=np.inf))

    def resolve_table(self, name: str) -> str:
        """Return the spelling of the table `name`, or raise with the nearest name."""
        return resolve_name(name, self.tables, "table", self.name)

    def resolve_column(self, table: str, name: str) -> str:
        """Return the spelling of the column `name` of `table`, or raise with the nearest name."""
        source = self.tables[self.resolve_table(table)].table
        return resolve_name(name, source.columns, "column", source.name)

    def find_rows(self, table_name: str, other: Table, columns: list[str]) -> np.ndarray:
        """Return the row of `table_name` whose primary key is in `columns` of `other`, or -1."""
        linked = self.tables[table_name]
        if not (key := linked.schema.primary_key):
            raise linked.table.make_error("it has no primary key. Declare one with --schema.")
        return match_rows(linked.table, key, other, columns, self.options)


def link_database(
    database: Database, options: ReadOptions, schema: DatabaseSchema | None = None
) -> LinkedDatabase:
    """Link the rows of `database` by a model's `schema`, or else by the inferred one."""
    notes, options = [*database.notes], database.apply_stored_options(options)
    is_saved, schema = schema is not None, schema or infer_schema(database, options, notes)
    tables = {name: _select_table(database, name, schema) for name in schema.tables}
    times, parents = {}, {}
    for name, table_schema in schema.tables.items():
        table = tables[name]
        notes += table.notes
        if column := table_schema.time_column:
            times[name] = read_times(table, column, options)
        parents[name] = {
            key.name: _link_key(table, key, tables[key.table], options, notes)
            for key in table_schema.foreign_keys
        }
    event_keys = {name: table.event_key for name, table in schema.tables.items() if table.event_key}
    notes += TimeResolver(schema, tables, parents, times, event_keys).resolve_times(not is_saved)
    schemas = {
        name: replace(s, event_key=event_keys.get(name)) for name, s in schema.tables.items()
    }
    linked = {n: LinkedTable(tables[n], schemas[n], times.get(n), parents[n]) for n in tables}
    return LinkedDatabase(DatabaseSchema(schemas), linked, notes, database.name, options)


def _select_table(database: Database, name: str, schema: DatabaseSchema) -> Table:
    """Return the table `name`, with its key and time columns spelled as in `schema`."""
    try:
        table = database.tables[resolve_name(name, database.tables, "table", database.name)]
    except DataError as error:
        remedy = (
            "The model needs it, even without rows. A skipped table is read if --schema has it."
        )
        raise DataError(f"{error} {remedy}") from None
    keys = (key for other in schema.tables.values() for key in other.foreign_keys)
    referenced = [column for key in keys if key.table == name for column in key.referenced_columns]
    required = [*schema.tables[name].key_columns, schema.tables[name].time_column, *referenced]
    spellings = {find_required_column([table], column): column for column in required if column}
    return replace(table, frame=table.frame.rename(spellings))


def _link_key(
    child: Table, key: ForeignKey, parent: Table, options: ReadOptions, notes: list[str]
) -> np.ndarray:
    parents = match_rows(parent, key.referenced_columns, child, key.columns, options)
    dangling = find_dangling_rows(child, key.columns, parents)
    location = f"{child.name}, column {key.name!r}"
    if null_count := np.count_nonzero(parents < 0) - len(dangling):
        notes.append(f"{location}: null in {format_count(null_count, 'row')}.")
    if len(dangling):
        if len(key.columns) == 1:
            check_id_spelling(child, key.name, dangling, parent.frame[key.referenced_columns[0]])
        example = quote_value(child.frame[key.columns[0]][int(dangling[0])])
        notes.append(
            f"{location}: no match in {key.table!r} for {format_count(len(dangling), 'row')}, "
            f"such as {example}."
        )
    return parents
