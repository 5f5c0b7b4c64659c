"""`khop prepare`: from tables of any size to a store."""

import os
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from khop.data.database_inspection import DatabaseInspection, select_read_options
from khop.data.inspection import describe_dataset
from khop.data.loading import fit_node_dataset
from khop.errors import OptionError
from khop.io.decoding import check_encoding
from khop.options.tables import TableOptions
from khop.options.values import validate_options
from khop.persistence.outputs import STORE_FORMAT
from khop.tables import Data
from khop.tables.database.linking import link_database
from khop.tables.database.reading import DatabaseSource, read_database
from khop.tables.database.store import DatabaseWriter
from khop.tables.sources import Source, list_node_sources, read
from khop.tables.store.directory import Store
from khop.tables.store.writing import write_store
from khop.training.context import Context
from khop.training.progress import create_logger
from khop.utils.fork_guard import fork_safe


@fork_safe
def prepare(
    edges: Source | None = None,
    nodes: Source | Sequence[Source] | None = None,
    *,
    database: DatabaseSource | None = None,
    schema: DatabaseSource | None = None,
    out: str | os.PathLike[str],
    force: bool = False,
    quiet: bool = True,
    encoding: str | None = None,
    **options: Any,
) -> Data:
    """Stream tables, or directories of their partitions, into a store, atomically.

    A `database` is stored with its `schema`, which is inferred where it is not declared.
    `options` are table options, which become the defaults of any fit on the store. Returns what
    `khop.read(store=out)` does.
    """
    table_options, directory = validate_options(TableOptions(**options)), Path(out)
    log = Context(logger=create_logger(quiet)).log
    check_encoding(encoding)
    sources = list_node_sources([] if nodes is None else nodes)[0]
    if database is not None and edges is None and not sources:
        _prepare_database(database, schema, directory, force, table_options, encoding, log)
        return read(store=directory, encoding=encoding)
    if edges is None or database is not None or schema is not None:
        raise OptionError(
            "Give either --edges, with any --nodes, or --database, with any --schema."
        )
    paths = [Path(source) for source in (edges, *sources) if isinstance(source, str | os.PathLike)]
    STORE_FORMAT.check_destination(directory, paths, force)
    with STORE_FORMAT.write_atomically(directory, paths, force) as staged:
        write_store(staged, edges, sources, table_options, log, encoding)
        with closing(Store(staged)) as store:
            log(*describe_dataset(fit_node_dataset(Data({}, (), (), store), table_options, log)))
    return read(store=directory, encoding=encoding)


def _prepare_database(
    source: DatabaseSource,
    schema: DatabaseSource | None,
    directory: Path,
    force: bool,
    table_options: TableOptions,
    encoding: str | None,
    log: Callable[..., None],
) -> None:
    """Write the tables one at a time, so that only the largest has to fit in memory."""
    options = select_read_options(table_options)
    paths: list[Path] = []  # The inputs are known once they are read, and checked on exit.
    STORE_FORMAT.check_destination(directory, paths, force)
    with STORE_FORMAT.write_atomically(directory, paths, force) as staged:
        writer = DatabaseWriter(staged)
        database = read_database(source, schema, encoding, store_table=writer.add_table)
        paths += database.paths
        linked = link_database(database, options)
        writer.finish(database, linked.schema, options)
        log(*DatabaseInspection(linked).describe())
        del database, linked  # Windows cannot rename a directory while its files are mapped.
