"""Reading the nodes that `--only` names, or a table of node pairs to score or embed."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import polars as pl

from khop.errors import DataError
from khop.io.table import format_count, quote_value
from khop.io.text import to_text
from khop.preprocessing import factorize
from khop.tables.columns import list_data_columns
from khop.tables.endpoints import resolve_endpoints
from khop.tables.join import TEXT_IDS_HINT, read_ids
from khop.tables.sources import Source, load_table, read


class OnlyArgument(str):
    """One `--only` value, parsed as an id, else as a file path, else as comma-separated ids."""

    __slots__ = ("path",)
    path: os.PathLike[str] | None  # Set if a file has this name.

    def __new__(cls, text: str, path: os.PathLike[str] | None = None) -> "OnlyArgument":
        argument = super().__new__(cls, text)
        argument.path = path
        return argument


def read_selected_nodes(
    only: Source | Iterable[object], key: str, get_indexer: Callable[[pl.Series], np.ndarray]
) -> tuple[pl.Series, np.ndarray]:
    """Return the ids that `only` selects, as a series named `key`, and their node indices.

    `only` is a frame, a path, one string as on the command line, or a collection of ids. A string
    in a collection is never a path, since such ids may be untrusted input.
    """

    def is_id(text: str) -> bool:
        return bool(get_indexer(pl.Series([text.strip()]))[0] >= 0)

    def read_table(source: Source) -> list[str]:
        table = load_table(source, "only")
        named = filter(None, map(table.find_column, [key, "id"]))
        data_columns = list_data_columns(table)
        # Prefer a single data column to a row index, even if the model's key was an index.
        if name := next((n for n in named if n in data_columns or len(data_columns) != 1), None):
            return read_ids(table, name).to_list()
        name = next(iter(data_columns), table.columns[0])
        is_first_id = table.has_header and name == table.columns[0] and is_id(name)
        return [name] * is_first_id + read_ids(table, name).to_list()

    def expand_item(item: object) -> list[str]:
        if isinstance(item, os.PathLike) or hasattr(item, "columns"):
            return read_table(item)
        if not isinstance(item, OnlyArgument) or is_id(item):
            return [str(item)]
        return read_table(item.path) if item.path else item.split(",")

    if isinstance(only, str):
        only = OnlyArgument(only, Path(only) if os.path.isfile(only) else None)  # noqa: PTH113
    is_single = isinstance(only, str | int | os.PathLike) or hasattr(only, "columns")
    items = [only] if is_single else list(only)  # type: ignore[arg-type]
    ids = pl.Series(key, [text.strip() for item in items for text in expand_item(item)], pl.String)
    if len(unknown := ids.filter((indices := get_indexer(ids)) < 0)):
        raise DataError(
            f"--only names {format_count(len(unknown), 'unknown node')}, first "
            f"{quote_value(unknown[0])}. {TEXT_IDS_HINT} Give ids, or the path of a table of them."
        )
    return ids, indices.astype(np.int64)


def read_pairs(source: Source, ids: pl.Series) -> tuple[pl.DataFrame, list[np.ndarray]]:
    """Return the two endpoint columns of the table `source`, and their indices in `ids`."""
    table = read(source, ids.to_frame()).edges
    columns = [to_text(table.frame[name]) for name in resolve_endpoints(table, [], [])]
    edge_index = [factorize.get_indexer(column, ids) for column in columns]
    for column, nodes in zip(columns, edge_index, strict=True):
        for row in np.flatnonzero(nodes < 0)[:1].tolist():
            problem = f"there is no node {quote_value(column[row] or '')}. {TEXT_IDS_HINT}"
            raise table.make_error(problem, column.name, row)
    return pl.DataFrame(columns), edge_index
