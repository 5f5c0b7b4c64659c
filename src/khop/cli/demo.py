"""The `khop demo` command, which trains on Python's import graph or on a generated shop."""

import ast
import shlex
import sysconfig
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, Literal

from khop.cli.app import Force, app, dispatch_command, print_text

DEFAULT_OUTPUTS = {"imports": Path("khop-demo"), "database": Path("khop-demo-database")}
SHOP_ROWS = 50_000
EXCLUDED_NAMES = {"site-packages", "dist-packages", "test", "tests", "idle_test", "pydoc_data"}
MIN_PACKAGE_SIZE = 8
SQLITE_TYPES = {"Int32": "INTEGER", "Int64": "INTEGER", "Float64": "REAL", "String": "TEXT"}


@app.command
def demo(
    example: Literal["imports", "database"] = "imports",
    /,
    *,
    out: Path | None = None,
    force: Force = False,
) -> None:
    """Write example tables, then print and run the commands that learn from them.

    Example: `khop demo database --out demo`

    Parameters
    ----------
    example
        `imports` predicts each standard library module's package from its docstring and imports.
        `database` predicts which customers of a generated shop will not order in the next 90 days.
    out
        The run directory. Tables are written beside it. Default: khop-demo, or khop-demo-database.
    """
    from khop.persistence.outputs import RUN_FORMAT, shorten_path

    out = out or DEFAULT_OUTPUTS[example]
    RUN_FORMAT.check_destination(out, [], force)
    table_directory = shorten_path(out.resolve().with_name(f"{out.resolve().name}-tables"))
    prepare_demo = _prepare_database_demo if example == "database" else _prepare_import_demo
    for command in prepare_demo(table_directory, out, force):
        command += ["--force"] * force
        print_text(f"$ {shlex.join(['khop', *command])}")
        dispatch_command(command)


def _prepare_import_demo(table_directory: Path, out: Path, force: bool) -> list[list[str]]:
    """Write the edge and node tables, and return the command to run."""
    from khop.io.formulas import escape_formulas

    command = ["fit", "nodes"]
    for name, table in _build_import_graph().items():
        file = table_directory / f"{name}.csv"
        _write_if_changed(file, escape_formulas(table).write_csv().encode(), force)
        command += [f"--{name}", str(file)]
    return [[*command, "--label", "package", "--out", str(out)]]


def _prepare_database_demo(table_directory: Path, out: Path, force: bool) -> list[list[str]]:
    """Write the shop as a SQLite file, and return the commands to run."""
    from khop.data.shop import CHURN_QUERY, SHOP_SCHEMA, generate_shop
    from khop.persistence.outputs import check_file_output

    database, predictions = table_directory / "shop.sqlite", table_directory / "churn.csv"
    check_file_output(predictions, [], force)
    _write_if_changed(database, _serialize_sqlite(generate_shop(SHOP_ROWS), SHOP_SCHEMA), force)
    return [
        ["fit", "rows", "--database", str(database), "--out", str(out), "--query", CHURN_QUERY],
        ["predict", str(out), "--database", str(database), "--out", str(predictions)],
    ]


def _write_if_changed(file: Path, content: bytes, force: bool) -> None:
    from khop.persistence.outputs import check_file_output, write_file

    if not file.is_file() or file.read_bytes() != content:
        check_file_output(file, [], force)
        write_file(file, content, force)


def _serialize_sqlite(tables: dict[str, Any], schema: dict[str, dict[str, Any]]) -> bytes:
    """Return the content of a SQLite file that has `tables` and declares the keys in `schema`."""
    import sqlite3

    import polars as pl

    with closing(sqlite3.connect(":memory:")) as connection:
        for name, table in tables.items():
            definitions = [
                f"{column} {'TIMESTAMP' if dtype.is_temporal() else SQLITE_TYPES[str(dtype)]}"
                for column, dtype in table.schema.items()
            ]
            definitions.append(f"PRIMARY KEY ({schema[name]['primary_key']})")
            definitions += [
                f"FOREIGN KEY ({column}) REFERENCES {parent} ({schema[parent]['primary_key']})"
                for column, parent in schema[name]["foreign_keys"].items()
            ]
            connection.execute(f"CREATE TABLE {name} ({', '.join(definitions)})")
            rows = table.with_columns(pl.col(pl.Datetime).dt.to_string("%F %T")).iter_rows()
            connection.executemany(
                f"INSERT INTO {name} VALUES ({', '.join('?' * table.width)})", rows
            )
        connection.commit()
        return connection.serialize()


def _build_import_graph() -> dict[str, Any]:
    """Return the edge and node tables. Packages below MIN_PACKAGE_SIZE modules are unlabelled."""
    import polars as pl

    root = Path(sysconfig.get_path("stdlib"))
    modules, imports = [], []
    for file in sorted(_find_source_files(root)):
        *package, stem = file.relative_to(root).with_suffix("").parts
        name = ".".join(package if stem == "__init__" else [*package, stem])
        tree = ast.parse(file.read_bytes())
        docstring = " ".join((ast.get_docstring(tree) or "").split())
        modules.append((name, package[0] if package else None, docstring))
        imports += [(name, imported) for imported in _find_imports(tree, package)]
    nodes = pl.DataFrame(modules, ["id", "package", "docstring"], orient="row")
    edges = pl.DataFrame(imports, ["source", "target"], orient="row")
    edges = edges.filter(pl.col("target").is_in(nodes["id"].implode())).unique(maintain_order=True)
    is_labelled = pl.len().over("package") >= MIN_PACKAGE_SIZE
    return {"edges": edges, "nodes": nodes.with_columns(pl.when(is_labelled).then("package"))}


def _find_source_files(directory: Path) -> Iterator[Path]:
    yield from directory.glob("*.py")
    for child in directory.iterdir():
        if child.is_dir() and child.name not in EXCLUDED_NAMES:
            yield from _find_source_files(child)


def _find_imports(tree: ast.Module, package: list[str]) -> Iterator[str]:
    """Yield each module name that the top-level import statements of `tree` may refer to."""
    for statement in tree.body:
        if isinstance(statement, ast.Import):
            yield from (alias.name for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            parts = package[: len(package) + 1 - statement.level] if statement.level else []
            module = ".".join(filter(None, [*parts, statement.module]))
            yield from (module, *(f"{module}.{alias.name}" for alias in statement.names))
