"""Reading of PostgreSQL databases through ADBC, which transfers whole columns in binary."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from urllib.parse import quote, unquote

import polars as pl

from khop.errors import DataError, OptionError
from khop.io.databases.catalog import (
    Catalog,
    CatalogEntry,
    DeclaredReference,
    create_sql_table,
    import_extra,
    name_tables,
    read_record_batches,
)
from khop.io.table import Table

# The credentials end at the last @, since people paste passwords without percent-encoding.
URL = re.compile(
    r"(?is)postgres(?:ql)?(?:\+\w+)?://"
    r"(?:(?P<user>[^:/?]*)(?::(?P<password>(?:(?!\?\w+=).)*))?@)?"
    r"(?P<address>[\w.%,-]*(?:\[[\w:.%]+\])?(?::\d+(?:,[\w.-]+(?::\d+)?)*)?(?:/[^?@]*)?)"
    r"(?:\?(?P<query>\w+=[^&]*(?:&\w+=[^&]*)*))?"
)
SHOWN_PARAMETERS = {"host", "port", "user", "dbname", "service", "options", "sslmode"}
CONNECT_TIMEOUT = 30  # In seconds.
SESSION_STATEMENTS = (
    "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY",
    "SET LOCAL synchronize_seqscans = off",  # These two keep the order of rows.
    "SET LOCAL max_parallel_workers_per_gather = 0",
)
# The server quotes each identifier (%I), and casts the types that Arrow or Polars lacks.
CATALOG_QUERY = """
SELECT json_build_object(
  'schema', n.nspname, 'table', c.relname, 'is_view', c.relkind IN ('v', 'm', 'f'),
  'is_on_path', n.nspname = ANY (current_schemas(false)),
  'is_readable', has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'SELECT'),
  'source', format('%I.%I', n.nspname, c.relname),
  'columns', (
    SELECT json_agg(json_build_object('name', a.attname, 'type', t.typname, 'select', format(
      CASE
        WHEN t.typname IN ('bool', 'int2', 'int4', 'int8', 'float4', 'float8', 'text', 'bytea',
          'time', '_bool', '_int2', '_int4', '_int8', '_float4', '_float8') THEN '%1$I::%2$I'
        WHEN t.typname IN ('date', 'timestamp', 'timestamptz')
          THEN 'CASE WHEN isfinite(%1$I) THEN %1$I::%2$I END'
        WHEN t.typname = 'interval' THEN 'extract(epoch FROM %1$I)::float8'
        WHEN t.typname = 'money' THEN '%1$I::numeric::float8'
        WHEN t.typname = '_numeric' THEN '%1$I::float8[]'
        WHEN t.typcategory = 'A' THEN '%1$I::text[]'
        ELSE '%1$I::text'
      END || ' AS %1$I', a.attname, t.typname)) ORDER BY a.attnum)
    FROM pg_attribute a JOIN pg_type declared ON declared.oid = a.atttypid
    JOIN pg_type t ON t.oid = coalesce(nullif(declared.typbasetype, 0), declared.oid)
    WHERE a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped),
  'keys', (
    SELECT json_agg(json_build_object(
      'schema', pn.nspname, 'table', p.relname,
      'columns', ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = k.conrelid
        AND attnum = ANY (k.conkey) ORDER BY array_position(k.conkey, attnum)),
      'referenced', ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = k.confrelid
        AND attnum = ANY (k.confkey) ORDER BY array_position(k.confkey, attnum))
    ) ORDER BY k.conname)
    FROM pg_constraint k LEFT JOIN pg_class p ON p.oid = k.confrelid
    LEFT JOIN pg_namespace pn ON pn.oid = p.relnamespace
    WHERE k.conrelid = c.oid AND k.contype IN ('p', 'f') AND p.relispartition IS NOT TRUE)
)::text
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE c.relkind IN ('r', 'p', 'v', 'm', 'f') AND c.oid NOT IN (SELECT inhrelid FROM pg_inherits)
  AND n.nspname !~ '^pg_' AND n.nspname != 'information_schema'
  AND NOT EXISTS (
    SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = c.oid AND deptype = 'e')
"""


@dataclass(frozen=True)
class PostgresUrl:
    name: str
    """The URL without its password."""
    uri: str = field(repr=False)
    passwords: list[str] = field(repr=False)

    @classmethod
    def from_text(cls, text: str) -> "PostgresUrl":
        if not (match := URL.fullmatch(text)):
            raise OptionError(
                "--database is not a URL of the form postgresql://USER:PASSWORD@HOST:PORT/DATABASE"
                "?NAME=VALUE. Percent-encode special characters, or set PGPASSWORD instead."
            )
        pairs = (pair.split("=", 1) for pair in (match["query"] or "").split("&") if pair)
        parameters = {"connect_timeout": str(CONNECT_TIMEOUT)} | {k: unquote(v) for k, v in pairs}
        if match["password"]:
            parameters["password"] = unquote(match["password"])
        user = f"{quote(unquote(match['user']), safe='')}@" if match["user"] else ""

        def format_url(keys: list[str]) -> str:
            query = "&".join(f"{key}={quote(parameters[key], safe='')}" for key in keys)
            return f"postgresql://{user}{match['address']}{'?' * bool(query)}{query}"

        name = format_url([key for key in parameters if key in SHOWN_PARAMETERS])
        passwords = [value for key, value in parameters.items() if "password" in key.lower()]
        return cls(name, format_url(list(parameters)), list(filter(None, passwords)))

    def redact(self, text: str) -> str:
        for password in self.passwords:
            text = text.replace(quote(password, safe=""), "***").replace(password, "***")
        return text


@contextmanager
def open_postgresql(url: PostgresUrl) -> Iterator[Catalog]:
    """Yield the tables at `url`, all from one snapshot of a read-only transaction."""
    dbapi = import_extra("adbc_driver_postgresql.dbapi", "A PostgreSQL database")
    try:
        with dbapi.connect(url.uri, autocommit=True) as connection, connection.cursor() as cursor:
            for statement in SESSION_STATEMENTS:
                cursor.execute(statement)
            relations = [json.loads(text) for (text,) in cursor.execute(CATALOG_QUERY).fetchall()]
            yield _build_catalog(relations, cursor, url.name)
    except dbapi.Error as error:
        cause = re.sub(r"^\w+: (\[libpq\] )?", "", str(error)).partition("\n")[0].rstrip(".")
        raise DataError(f"{url.name} cannot be read: {url.redact(cause)}.") from None


def _build_catalog(relations: list[dict[str, Any]], cursor: Any, database_name: str) -> Catalog:
    """Select the tables on the search path, or all if it has none, and those they refer to."""
    by_name = {(r["schema"], r["table"]): r for r in relations if r["is_readable"] and r["columns"]}
    tables = [key for key, relation in by_name.items() if not relation["is_view"]]
    selected = [key for key in tables if by_name[key]["is_on_path"]] or tables
    for key in selected:  # The list grows until it is closed under references.
        parents = {(k["schema"], k["table"]) for k in by_name[key]["keys"] or []}
        selected += sorted(parents & by_name.keys() - set(selected))
    names, catalog = name_tables(by_name) | name_tables(selected), {}
    for key, relation in by_name.items():
        keys = relation["keys"] or []
        reason = "views" if relation["is_view"] else "tables outside the search_path"
        catalog[names[key]] = CatalogEntry(
            partial(_read_table, cursor, database_name, names[key], relation),
            next((k["columns"] for k in keys if not k["table"]), []),
            [
                DeclaredReference(
                    k["columns"], names.get((k["schema"], k["table"]), k["table"]), k["referenced"]
                )
                for k in keys
                if k["table"]
            ],
            None if key in selected else reason,
        )
    for relation in (relation for relation in relations if not relation["is_readable"]):
        read = partial(_read_table, cursor, database_name, relation["table"], relation)
        catalog.setdefault(relation["table"], CatalogEntry(read, skip_reason="unreadable tables"))
    return catalog


def _read_table(cursor: Any, database_name: str, name: str, relation: dict[str, Any]) -> Table:
    columns = relation["columns"]
    expressions = ", ".join(column["select"] for column in columns)
    reader = cursor.execute(f"SELECT {expressions} FROM {relation['source']}").fetch_record_batch()
    frame = read_record_batches(reader)
    numerics = [frame[column["name"]] for column in columns if column["type"] == "numeric"]
    return create_sql_table(database_name, name, frame.with_columns(map(_parse_numeric, numerics)))


def _parse_numeric(text: pl.Series) -> pl.Series:
    """Parse NUMERIC values. Integers may be ids, which need every digit."""
    if not text.str.contains(r"^-?\d+$").all():
        return text.cast(pl.Float64)
    integers = text.cast(pl.Int64, strict=False)
    return integers if integers.null_count() == text.null_count() else text
