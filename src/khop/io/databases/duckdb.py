"""Reading of DuckDB files."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from khop.errors import DataError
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

SIGNATURE = rb"(?s).{8}DUCK"
# A view in the file can then neither read other files nor download an extension.
CONFIG = {"enable_external_access": False, "autoinstall_known_extensions": False}
CHUNK_ROWS = 1 << 18
TABLES_QUERY = """
    SELECT table_schema, table_name, table_type = 'VIEW' FROM information_schema.tables
    WHERE table_catalog = current_database()
"""
KEYS_QUERY = """
    SELECT constraint_column_names, referenced_table, referenced_column_names
    FROM duckdb_constraints() WHERE database_name = current_database() AND schema_name = ?
    AND table_name = ? AND constraint_type IN ('PRIMARY KEY', 'FOREIGN KEY')
"""
TEXT_TYPES = {"map", "union", "bit", "bignum", "variant", "geometry"}


@contextmanager
def open_duckdb(path: Path, name: str) -> Iterator[Catalog]:
    """Yield the tables of the file `path`, which no process can write meanwhile."""
    duckdb = import_extra("duckdb", "A DuckDB file")
    try:
        with duckdb.connect(str(path.resolve()), read_only=True, config=CONFIG) as connection:
            rows = connection.execute(TABLES_QUERY).fetchall()
            names, catalog = name_tables([row[:2] for row in rows]), {}
            (database,) = connection.execute("SELECT current_database()").fetchone()
            for schema, table, is_view in rows:
                keys = connection.execute(KEYS_QUERY, [schema, table]).fetchall()
                quoted = str(duckdb.ColumnExpression(database, schema, table))
                catalog[names[schema, table]] = CatalogEntry(
                    partial(_read_table, duckdb, connection, name, names[schema, table], quoted),
                    next((columns for columns, parent, _ in keys if not parent), []),
                    [DeclaredReference(c, names.get((schema, p), p), r) for c, p, r in keys if p],
                    "views" if is_view else None,
                )
            yield catalog
    except duckdb.Error as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        remedy = "If it is open for writing, close that connection or read a copy."
        raise DataError(f"{name} cannot be read: {cause}. {remedy}") from None


def _read_table(duckdb: Any, connection: Any, database_name: str, name: str, quoted: str) -> Table:
    relation = connection.sql(f"SELECT * FROM {quoted} AS source")
    expressions = []
    for column, dtype in zip(relation.columns, relation.types, strict=True):
        expression = duckdb.ColumnExpression("source", column)
        if dtype.id == "interval":
            expression = duckdb.FunctionExpression("epoch", expression)
        elif dtype.id == "date" or dtype.id.startswith("timestamp"):
            is_finite = duckdb.FunctionExpression("isfinite", expression)
            expression = duckdb.CaseExpression(is_finite, expression)
        elif dtype.id in TEXT_TYPES:
            expression = expression.cast(str)
        expressions.append(expression.alias(column))
    reader = relation.set_alias("source").select(*expressions).to_arrow_reader(CHUNK_ROWS)
    return create_sql_table(database_name, name, read_record_batches(reader))
