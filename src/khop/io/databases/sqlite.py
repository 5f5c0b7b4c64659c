"""Reading of SQLite files, in which any column may hold values of any type."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import polars as pl

from khop.errors import DataError
from khop.io.databases.catalog import (
    Catalog,
    CatalogEntry,
    DeclaredReference,
    collect_chunks,
    create_sql_table,
)
from khop.io.decoding import FileDecoder
from khop.io.table import Table
from khop.io.text import to_text

SIGNATURE = rb"SQLite format 3\0"
CHUNK_CELLS = 1 << 16  # Python objects for this many values stay in the processor's cache.
DTYPES = {int: pl.Int64, float: pl.Float64, str: pl.String, bytes: pl.Binary}
# Virtual tables, such as full-text indices, repeat other tables and may need extensions.
TABLES_QUERY = """
    SELECT name, printf('"%w"', name), type FROM sqlite_master AS t
    WHERE (type = 'view' OR type = 'table' AND rootpage) AND name NOT GLOB 'sqlite_*'
    AND NOT EXISTS (
        SELECT 1 FROM sqlite_master AS v WHERE v.type = 'table' AND NOT v.rootpage
        AND substr(t.name, 1, length(v.name)) = v.name AND substr(t.name, length(v.name) + 1) IN (
            '_config', '_content', '_data', '_docsize', '_idx', '_segdir', '_segments', '_stat',
            '_node', '_parent', '_rowid'))
"""
PRIMARY_KEY_QUERY = "SELECT name FROM pragma_table_info(?) WHERE pk ORDER BY pk"
FOREIGN_KEYS_QUERY = """
    SELECT id, "table", "from", "to" FROM pragma_foreign_key_list(?) ORDER BY id, seq
"""


@contextmanager
def open_sqlite(path: Path, name: str, encoding: str | None) -> Iterator[Catalog]:
    """Yield the tables of the file `path`, all from one read-only transaction."""
    uri = f"{path.resolve().as_uri()}?mode=ro"
    try:
        with closing(sqlite3.connect(uri, uri=True, isolation_level=None)) as connection:
            connection.execute("PRAGMA trusted_schema = OFF")
            connection.execute("BEGIN")
            catalog = {}
            for table, quoted, table_type in connection.execute(TABLES_QUERY).fetchall():
                read = partial(_read_table, connection, name, table, quoted, encoding)
                if table_type == "view":
                    catalog[table] = CatalogEntry(read, skip_reason="views")
                else:
                    key = [column for (column,) in connection.execute(PRIMARY_KEY_QUERY, [table])]
                    catalog[table] = CatalogEntry(read, key, _list_references(connection, table))
            yield catalog
    except sqlite3.Error as error:
        remedy = "If it is locked or its directory is read-only, read a copy."
        raise DataError(f"{name} cannot be read: {error}. {remedy}") from None


def _list_references(connection: sqlite3.Connection, table: str) -> list[DeclaredReference]:
    references = []
    for _, rows in groupby(connection.execute(FOREIGN_KEYS_QUERY, [table]), lambda row: row[0]):
        _, parents, columns, referenced = zip(*rows, strict=True)
        references.append(DeclaredReference([*columns], parents[0], [*filter(None, referenced)]))
    return references


def _read_table(
    connection: sqlite3.Connection, database_name: str, name: str, quoted: str, encoding: str | None
) -> Table:
    def read_chunks() -> Iterator[pl.DataFrame]:
        cursor = connection.execute(f"SELECT * FROM {quoted}")
        names = [column[0] for column in cursor.description]
        yield pl.DataFrame(schema=dict.fromkeys(names, pl.Null))
        while rows := cursor.fetchmany(max(CHUNK_CELLS // len(names), 64)):
            yield pl.DataFrame(list(map(_convert_values, names, zip(*rows, strict=True))))

    connection.text_factory = str
    try:
        chunks = collect_chunks(read_chunks())
    except sqlite3.OperationalError as error:
        if "decode" not in str(error):
            raise
        decoder = FileDecoder(encoding)  # SQLite stores any bytes as text.
        connection.text_factory = lambda data: decoder.decode(data).decode()
        chunks = collect_chunks(read_chunks())
    columns = [_concatenate([chunk[column] for chunk in chunks]) for column in chunks[0].columns]
    return create_sql_table(database_name, name, pl.DataFrame(columns))


def _convert_values(name: str, values: Sequence[Any]) -> pl.Series:
    """Return `values` with their common type, or else as text."""
    types = set(map(type, values)) - {type(None)}
    if len(types) <= 1:
        return pl.Series(name, values, DTYPES[types.pop()] if types else pl.Null)
    parts = [
        pl.Series(name, [v if type(v) is t else None for v in values], DTYPES[t]) for t in types
    ]
    return pl.select(pl.coalesce(_unify_dtypes(parts))).to_series()


def _concatenate(chunks: list[pl.Series]) -> pl.Series:
    return pl.concat(_unify_dtypes(chunks), rechunk=True)


def _unify_dtypes(parts: list[pl.Series]) -> list[pl.Series]:
    dtypes = {part.dtype for part in parts} - {pl.Null()}
    if len(dtypes) <= 1:
        return [part.cast(next(iter(dtypes), pl.String())) for part in parts]
    integers = (part for part in parts if part.dtype == pl.Int64)
    are_exact = all(part.is_between(-(2**53), 2**53).all() for part in integers)
    if dtypes == {pl.Int64(), pl.Float64()} and are_exact:
        return [part.cast(pl.Float64) for part in parts]
    return [part.bin.encode("hex") if part.dtype == pl.Binary else to_text(part) for part in parts]
