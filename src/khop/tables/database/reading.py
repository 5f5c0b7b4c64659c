"""Reading a database from any of its sources, with the keys that it or a schema declares."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from khop.errors import DataError, OptionError
from khop.io.compression import HEAD_SIZE
from khop.io.databases import directory, duckdb, postgresql, sqlite
from khop.io.databases.catalog import Catalog, CatalogEntry, find_skip_reason
from khop.io.files import translate_read_errors
from khop.io.frames import clean_table, convert_frame
from khop.io.table import Table, format_values, normalize_name
from khop.tables.database.declarations import (
    Database,
    TableDeclaration,
    load_schema,
    parse_declarations,
    resolve_name,
)
from khop.tables.database.schema import ForeignKey
from khop.tables.store.directory import MANIFEST

DatabaseSource: TypeAlias = str | os.PathLike[str] | Mapping[str, Any]
FILE_URL = re.compile(r"(?i)(sqlite|duckdb)(\+\w+)?:///")  # As SQLAlchemy writes a path.
CONNECTION_STRING = re.compile(r"(?i)\s*[\w+:]{2,}:/|.*\b(password|pwd) *=")
SOURCES = "a directory of tables, a workbook, a SQLite or DuckDB file, or a postgresql:// URL"


def read_database(
    source: DatabaseSource,
    schema: DatabaseSource | None,
    encoding: str | None,
    labels: Table | None = None,
    label_path: Path | None = None,
    store_table: Callable[[Table], Table] = lambda table: table,
) -> Database:
    """Read the tables of `source`. `store_table` may move each one out of memory.

    The file `label_path`, other tables like `labels` and tables of predictions are skipped.
    """
    arguments = {"schema": str(schema)} if isinstance(schema, str | os.PathLike) else {}
    is_repeatable = not isinstance(source, Mapping) and not isinstance(schema, Mapping)
    paths = [Path(path).expanduser() for path in arguments.values()]
    excluded = {path.resolve() for path in (*paths, label_path) if path}
    name, path, opener = _open_catalog(source, encoding, excluded)
    is_directory = bool(path and path.is_dir())
    if path and schema is None and (default := path / directory.SCHEMA_FILE).is_file():
        # The shell creates an empty file for `khop inspect --json > schema.json`.
        schema = default if default.stat().st_size else None
        paths.append(default)
    schema_name, content = load_schema(schema)
    if is_directory and label_path and path and label_path.parent.samefile(path):
        content = {k: v for k, v in content.items() if k != label_path.name.partition(".")[0]}

    tables, skipped = {}, defaultdict(list)
    with opener as catalog:
        content = {resolve_name(str(k), catalog, "table", schema_name): content[k] for k in content}
        has_only_views = all(entry.skip_reason == "views" for entry in catalog.values())
        for table_name, entry in sorted(catalog.items()):
            if content.get(table_name, {}) is None:
                continue
            is_listed = table_name in content or has_only_views
            if not (reason := None if is_listed else entry.skip_reason):
                with translate_read_errors(f"{name}, table {table_name!r}"):
                    table = entry.read()
                reason = None if is_listed else find_skip_reason(table_name, table, labels)
            if reason:
                skipped[reason].append(table_name)
            else:
                tables[table_name] = store_table(table)
                paths += entry.paths
    notes = [
        f"{name}: skipped {reason}: {format_values(names)}." for reason, names in skipped.items()
    ]
    if not tables:
        raise DataError(" ".join([f"{name}: it has no tables. Give {SOURCES}.", *notes]))
    declarations = {key: _convert_keys(key, catalog[key], tables, notes) for key in tables}
    overrides = parse_declarations(content, tables, schema_name)
    constrained = [key for key in tables if "foreign_keys" in declarations[key]]
    constrained = [key for key in constrained if "foreign_keys" not in overrides.get(key, {})]
    for table_name, declaration in overrides.items():
        declarations[table_name].update(declaration)
    paths += [path] if path and not is_directory else []
    arguments = {"database": name, **arguments} if is_repeatable else {}
    return Database(
        name,
        tables,
        declarations,
        tuple(notes),
        arguments,
        tuple(dict.fromkeys(paths)),
        constrained_tables=tuple(constrained),
    )


def _open_catalog(
    source: DatabaseSource, encoding: str | None, excluded: Collection[Path]
) -> tuple[str, Path | None, AbstractContextManager[Catalog]]:
    """Return the name of `source`, its path if it has one, and a context that lists its tables."""
    if isinstance(source, Mapping):
        catalog = {
            str(k): CatalogEntry(partial(_read_frame, str(k), source[k], encoding)) for k in source
        }
        return "database", None, nullcontext(catalog)
    if not isinstance(source, str | os.PathLike):
        raise OptionError(
            f"database is a {type(source).__name__}. Give a dict of frames, {SOURCES}."
        )
    text = FILE_URL.sub("", os.fspath(source))
    if re.match(r"(?i)\s*postgres(ql)?(\+\w+)?://", text):
        url = postgresql.PostgresUrl.from_text(text.strip())
        return url.name, None, postgresql.open_postgresql(url)
    path = Path(text).expanduser()
    if CONNECTION_STRING.match(text) and not os.path.exists(path):  # noqa: PTH110  (It may be too long.)
        raise OptionError(f"--database must be {SOURCES}. Export other databases as Parquet files.")
    with translate_read_errors(text) as name:
        if (path / MANIFEST).is_file() and b"khop_store" in (path / MANIFEST).read_bytes()[:64]:
            raise OptionError(f"{name} is a store. Give it as --store.")
        if path.is_dir():
            return name, path, nullcontext(directory.list_directory(path, encoding, excluded))
        if not path.exists():
            raise DataError(f"{name}: there is no such file or directory. Give {SOURCES}.")
        with path.open("rb") as stream:
            head = stream.read(HEAD_SIZE)
    if re.match(sqlite.SIGNATURE, head):
        return name, path, sqlite.open_sqlite(path, name, encoding)
    if re.match(duckdb.SIGNATURE, head):
        return name, path, duckdb.open_duckdb(path, name)
    if directory.WORKBOOK_SUFFIX.search(path.name):
        return name, path, nullcontext(directory.list_workbook(path, name))
    raise DataError(f"{name}: it is not a database. Give {SOURCES}.")


def _read_frame(name: str, source: Any, encoding: str | None) -> Table:
    if isinstance(source, str | os.PathLike):
        return directory.read_path(Path(source).expanduser(), encoding)
    return clean_table(convert_frame(source, name))


def _convert_keys(
    name: str, entry: CatalogEntry, tables: dict[str, Table], notes: list[str]
) -> TableDeclaration:
    """Return the keys that the database declares for table `name`, which SQLite does not check."""
    table, declaration = tables[name], TableDeclaration()
    spellings = {normalize_name(other): other for other in tables} | {n: n for n in tables}

    def find_columns(owner: Table, names: list[str]) -> list[str] | None:
        columns = [column for column in map(owner.find_column, names) if column]
        return columns if len(columns) == len(names) else None

    if primary_key := find_columns(table, entry.primary_key):
        declaration["primary_key"] = primary_key
    keys: dict[str, ForeignKey] = {}
    for names, parent_name, referenced_names in entry.references:
        parent = spellings.get(parent_name) or spellings.get(normalize_name(parent_name))
        columns = find_columns(table, names)
        referenced = find_columns(tables[parent], referenced_names) if parent else None
        key = ForeignKey(columns or [], parent or "", referenced or [])
        if not columns or referenced is None or keys.setdefault(key.name, key) != key:
            notes.append(f"{table.name}: skipped the key {'+'.join(names)!r} to {parent_name!r}.")
    if keys:
        declaration["foreign_keys"] = list(keys.values())
    return declaration
