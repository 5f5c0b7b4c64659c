"""Loading files and frames. Column roles are assigned later, since a model may supply them."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import polars as pl

from khop.errors import DataError, OptionError
from khop.io.decoding import check_encoding
from khop.io.files import TableFile, read_file, translate_read_errors
from khop.io.frames import clean_table, convert_frame
from khop.io.graph_files import convert_networkx, is_networkx_graph
from khop.io.header import restore_first_edge, restore_first_node
from khop.io.matrices import convert_adjacency_matrix
from khop.io.table import Table, format_count
from khop.options.values import format_flag
from khop.tables.database.declarations import Database
from khop.tables.database.reading import read_database
from khop.tables.database.store import is_database_store, open_database_store
from khop.tables.store.directory import Store
from khop.utils.fork_guard import fork_safe
from khop.utils.resources import format_gigabytes, get_memory_limit

Source: TypeAlias = str | os.PathLike[str] | pl.DataFrame | pl.LazyFrame | Any  # pandas, Arrow.
MIN_BYTES_PER_EDGE = 100  # A lower bound on memory use.


@dataclass(frozen=True, repr=False)
class Data:
    """The input tables, as `khop.read` returns them."""

    tables: Mapping[str, Table]  # Keyed by parameter name in `read`, except `nodes`.
    nodes: tuple[Table, ...]
    paths: tuple[Path, ...]  # The input files.
    store: Store | None = None  # If set, there are no tables.
    encoding: str | None = None
    database: Database | None = None  # If set, `tables` has at most the labels.

    def load_into_memory(self) -> "Data":
        """Return this data with the tables of its store, if any, loaded into memory."""
        if not self.store:
            return self
        if (byte_count := MIN_BYTES_PER_EDGE * self.store.num_rows) > get_memory_limit():
            raise DataError(
                f"{self.store.name}: this model needs the whole graph in memory, which takes "
                f"{format_gigabytes(byte_count)} or more. Use a node model, or `--method gnn`, "
                "fitted with --store."
            )
        edges, nodes = self.store.read_tables()
        return Data({"edges": edges}, nodes, self.paths, encoding=self.encoding)

    @property
    def edges(self) -> Table:
        if "edges" not in self.tables:
            raise DataError("There is no table of edges. Give one with --edges.")
        return self.tables["edges"]

    def __repr__(self) -> str:
        if self.store:
            return f"Data({self.store.name}: {format_count(self.store.num_nodes, 'node')})"
        tables = [*self.tables.values(), *self.nodes]
        tables += self.database.tables.values() if self.database else []
        sizes = (f"{table.name}: {format_count(table.frame.height, 'row')}" for table in tables)
        return f"Data({', '.join(sizes)})"


@fork_safe
def read(
    edges: Source | None = None,
    nodes: Source | Sequence[Source] | None = None,
    *,
    graphs: Source | None = None,
    source_nodes: Source | None = None,
    target_nodes: Source | None = None,
    val_edges: Source | None = None,
    test_edges: Source | None = None,
    database: str | os.PathLike[str] | Mapping[str, Source] | None = None,
    schema: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    labels: Source | None = None,
    store: str | os.PathLike[str] | None = None,
    encoding: str | None = None,
) -> Data:
    """Load tables from paths, or from Polars, pandas or Arrow frames.

    A NetworkX graph or a graph file, such as GraphML, as `edges` also supplies its nodes
    and all attributes.

    Several node tables are joined on the id. `graphs` is for `GraphPredictor`, and the other
    tables are for `LinkPredictor`. A `store` from `khop.prepare` replaces all tables.

    `database` is for `RowPredictor`: a dict of frames, a directory of tables, a workbook, a SQLite
    or DuckDB file, or a PostgreSQL URL. `schema`, a dict or a JSON file, declares its keys and time
    columns, and `labels` is a table of examples.

    `encoding` is that of any text file that is not Unicode, such as "cp1251".
    """
    inputs = {role: source for role, source in locals().items() if source is not None}
    check_encoding(inputs.pop("encoding", None))
    sources, roles = list_node_sources(inputs.pop("nodes", []))
    if database is not None or (store is not None and is_database_store(Path(store).expanduser())):
        allowed = {"schema", "labels", "store" if database is None else "database"}
        if unused := {*inputs, *["nodes"] * bool(sources)} - allowed:
            raise OptionError(f"{format_flag(min(unused))} does not apply to a database. Omit it.")
        return _read_database_inputs(database, store, schema, labels, encoding)
    if unused := inputs.keys() & {"schema", "labels"}:
        raise OptionError(f"{format_flag(min(unused))} needs --database, or a store of a database.")
    if store is not None:
        if sources or len(inputs) > 1:
            raise OptionError("--store stands for all the tables. Omit the other table options.")
        path = Path(store).expanduser()
        return Data({}, (), (path,), Store(path), encoding)
    files = [s for s in (*inputs.values(), *sources) if isinstance(s, str | os.PathLike)]
    tables = {role: load_table(source, role, encoding) for role, source in inputs.items()}
    node_tables = tuple(load_table(*pair, encoding) for pair in zip(sources, roles, strict=True))
    endpoint_tables = [tables[role] for role in ("source_nodes", "target_nodes") if role in tables]
    for role in [role for role in tables if role.endswith("edges")]:
        (table,) = convert_adjacency_matrix(iter([tables[role]]), node_tables)
        others = [tables["edges"]] if role != "edges" and "edges" in tables else []
        tables[role] = restore_first_edge(table, [*node_tables, *endpoint_tables], others)
    if edge_table := tables.get("edges"):
        node_tables = tuple(restore_first_node(table, edge_table) for table in node_tables)
        if edge_table.node_table:
            node_tables = (edge_table.node_table, *node_tables)
    paths = tuple(Path(file).expanduser() for file in files)
    return Data(tables, node_tables, paths, encoding=encoding)


def _read_database_inputs(
    source: Any, store: Any, schema: Any, labels: Source | None, encoding: str | None
) -> Data:
    tables = {} if labels is None else {"labels": load_table(labels, "labels", encoding)}
    label_paths = [Path(labels).expanduser()] if isinstance(labels, str | os.PathLike) else []
    if source is None:
        database = open_database_store(Path(store).expanduser(), schema, tables.get("labels"))
    else:
        label_path = next(iter(label_paths), None)
        database = read_database(source, schema, encoding, tables.get("labels"), label_path)
    if tables:
        arguments = database.arguments | {"labels": tables["labels"].name}
        is_repeatable = database.arguments and label_paths
        database = replace(database, arguments=arguments if is_repeatable else {})
    return Data(tables, (), (*database.paths, *label_paths), encoding=encoding, database=database)


def with_encoding(source: Source, encoding: str | None) -> Source:
    """Attach `encoding` to a path. Any other source is returned unchanged."""
    if encoding and isinstance(source, str | os.PathLike):
        return TableFile(os.fspath(source), encoding)
    return source


def list_node_sources(nodes: Source | Sequence[Source]) -> tuple[list[Source], list[str]]:
    """Return `nodes` as a list, and the name that messages use for each in-memory frame."""
    sources = list(nodes) if isinstance(nodes, list | tuple) else [nodes]
    return sources, ["nodes"] if len(sources) == 1 else [f"nodes[{i}]" for i in range(len(sources))]


def load_table(source: Source, role: str, encoding: str | None = None) -> Table:
    source = with_encoding(source, encoding)
    if isinstance(source, str | os.PathLike):
        (table,) = read_file(source, role)
        return table
    if is_networkx_graph(source):
        with translate_read_errors("the NetworkX graph") as name:
            table = convert_networkx(name, source)
            return table.node_table if table.node_table and "nodes" in role else table
    with translate_read_errors(role):
        return clean_table(convert_frame(source, role))
