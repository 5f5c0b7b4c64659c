"""Describing the schema of a database."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from khop.errors import OptionError
from khop.io.table import format_count
from khop.options.tables import ReadOptions, TableOptions
from khop.options.values import format_flag, get_overrides, validate_options
from khop.tables.database.declarations import format_schema
from khop.tables.database.linking import LinkedDatabase, LinkedTable


@dataclass(frozen=True, repr=False)
class DatabaseInspection:
    database: LinkedDatabase

    def describe(self) -> list[str]:
        database = self.database
        row_count = sum(linked.table.frame.height for linked in database.tables.values())
        sizes = f"{format_count(len(database.tables), 'table')}, {format_count(row_count, 'row')}"
        lines = [f"Database {database.name}: {sizes}"]
        for name, linked in database.tables.items():
            height, width = linked.table.frame.shape
            lines.append(f"{name}: {format_count(height, 'row')}, {format_count(width, 'column')}")
            lines.append(f"  Primary key: {', '.join(linked.schema.primary_key) or 'none'}")
            lines.append(f"  Time: {_describe_time(linked)}")
            for key in linked.schema.foreign_keys:
                target = f"{key.table}.{'+'.join(key.referenced_columns)}"
                lines.append(f"  Foreign key: {key.name} -> {target}")
        return lines + [f"Note: {note}" for note in database.notes]

    def to_dict(self) -> dict[str, Any]:
        """Return the schema, in the form that `khop.read(schema=...)` accepts."""
        return format_schema(self.database.schema)

    def __repr__(self) -> str:
        return "\n".join(self.describe())


def select_read_options(options: TableOptions) -> ReadOptions:
    """Return the `options` that apply to a database. Raise if any other one is set."""
    overrides = get_overrides(validate_options(options), TableOptions)
    if unused := {name for name, value in overrides.items() if value} - {"decimal", "dates"}:
        raise OptionError(f"{format_flag(min(unused))} does not apply to a database. Omit it.")
    return ReadOptions.from_state(options.to_state())


def _describe_time(linked: LinkedTable) -> str:
    if linked.time is None:
        return "none"
    source = linked.schema.time_column or "that of its parents"
    if not len(times := linked.time[np.isfinite(linked.time)]):
        return source
    first, last = (
        np.array([times.min(), times.max()]).astype("datetime64[s]").astype("datetime64[D]")
    )
    return f"{source}, from {first} to {last}"
