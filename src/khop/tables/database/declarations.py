"""A database as it was read: its tables, and the keys that it or a schema file declares."""

import json
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypedDict

from khop.errors import DataError
from khop.io.table import Table, format_values, normalize_name, quote_value
from khop.options.tables import ReadOptions
from khop.options.values import OptionsT
from khop.tables.database.schema import DatabaseSchema, ForeignKey

SCHEMA_FORMAT = (
    '{TABLE: {"primary_key": COLUMN, "time_column": COLUMN, "foreign_keys": {COLUMN: TABLE}}}'
)


class TableDeclaration(TypedDict, total=False):
    """The known fields of a `TableSchema`. An absent field is inferred.

    A foreign key without `referenced_columns` refers to its table's primary key.
    """

    primary_key: list[str]
    time_column: str | None
    foreign_keys: list[ForeignKey]


@dataclass(frozen=True, repr=False)
class Database:
    name: str
    """The path or URL to show, which never contains a password."""
    tables: dict[str, Table]
    declarations: dict[str, TableDeclaration] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    arguments: dict[str, str] = field(default_factory=dict)
    """By option name, the arguments that read it again. Empty if one is a Python object."""
    paths: tuple[Path, ...] = ()
    """The files that were read."""
    identity: str | None = None
    """The unique id of the store that holds it, if any."""
    stored_options: ReadOptions = field(default_factory=ReadOptions)
    constrained_tables: tuple[str, ...] = ()
    """The tables whose foreign keys come from SQL constraints, which may omit some."""

    def apply_stored_options(self, options: OptionsT) -> OptionsT:
        """Return `options` with each unset option filled in from those of `khop prepare`."""
        stored = self.stored_options.to_state().items()
        unset = {key: value for key, value in stored if value and not getattr(options, key)}
        return replace(options, **unset) if unset else options


def resolve_name(name: str, names: Collection[str], noun: str, location: str) -> str:
    """Return the spelling of `name` in `names`, or raise with the nearest one."""
    if name in names:
        return name
    normalized = {normalize_name(other): other for other in names}
    if match := normalized.get(normalize_name(name)):
        return match
    nearest = get_close_matches(normalize_name(name), normalized, n=1)
    suggestion = f"Did you mean {normalized[nearest[0]]!r}? " if nearest else ""
    raise DataError(
        f"{location}: there is no {noun} {quote_value(name)}. {suggestion}"
        f"The {noun}s are {format_values(list(names), 12)}."
    )


def load_schema(source: Any) -> tuple[str, Mapping[str, Any]]:
    """Return the name and the content of `source`, which is a path, a dict or None."""
    name, content = "schema", {} if source is None else source
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        try:
            content = json.loads(Path(source).expanduser().read_bytes())
        except OSError as error:
            raise DataError(f"{name}: {error.strerror}. Give the path of a schema file.") from None
        except (ValueError, RecursionError) as error:
            raise DataError(f"{name}: it is not valid JSON: {error}.") from None
    if not isinstance(content, Mapping):
        raise DataError(f"{name}: a schema has the form {SCHEMA_FORMAT}.")
    return name, content


def parse_declarations(
    content: Mapping[str, Any], tables: Mapping[str, Table], source: str
) -> dict[str, TableDeclaration]:
    """Parse the `content` of the schema file `source`, with names spelled as in `tables`."""

    def resolve_columns(table: str, value: Any, is_joined: bool = False) -> list[str]:
        names = [value] if isinstance(value, str) else value
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise DataError(f"{source}, table {table!r}: {value!r} is not a column name.")
        if is_joined and not tables[table].find_column(value):
            names = value.split("+")
        location = f"{source}, table {table!r}"
        return [resolve_name(name, tables[table].columns, "column", location) for name in names]

    def parse_foreign_key(table: str, name: str, target: Any) -> ForeignKey | None:
        target = target if isinstance(target, Mapping) else {"table": target}
        if content.get(str(target.get("table")), {}) is None:
            return None
        parent = resolve_name(str(target.get("table")), tables, "table", source)
        referenced = resolve_columns(parent, target.get("columns", []))
        return ForeignKey(resolve_columns(table, name, is_joined=True), parent, referenced)

    declarations = {}
    for name, entry in content.items():
        if entry is None:  # The table is excluded.
            continue
        table = resolve_name(str(name), tables, "table", source)
        if not isinstance(entry, Mapping) or not isinstance(entry.get("foreign_keys") or {}, dict):
            raise DataError(f"{source}, table {name!r}: a schema has the form {SCHEMA_FORMAT}.")
        declarations[table] = declaration = TableDeclaration()
        for key, value in entry.items():
            match resolve_name(str(key), TableDeclaration.__annotations__, "field", source):
                case "primary_key":
                    declaration["primary_key"] = resolve_columns(table, value or [])
                case "time_column":
                    declaration["time_column"] = (
                        resolve_columns(table, [value])[0] if value else None
                    )
                case "foreign_keys":
                    items = (value or {}).items()
                    keys = (parse_foreign_key(table, str(n), target) for n, target in items)
                    declaration["foreign_keys"] = [key for key in keys if key]
    return declarations


def format_schema(schema: DatabaseSchema) -> dict[str, Any]:
    """Return `schema` as the content of a schema file."""

    def format_target(key: ForeignKey) -> str | dict[str, Any]:
        if key.referenced_columns == schema.tables[key.table].primary_key:
            return key.table
        return {"table": key.table, "columns": key.referenced_columns}

    return {
        name: {
            "primary_key": key if len(key := table.primary_key) > 1 else next(iter(key), None),
            "time_column": table.time_column,
            "foreign_keys": {key.name: format_target(key) for key in table.foreign_keys},
        }
        for name, table in schema.tables.items()
    }
