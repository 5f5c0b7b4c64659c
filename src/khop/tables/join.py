"""The id join: reading and checking ids, and matching the endpoints of edges to nodes.

Tables in memory, chunked tables and collections of graphs all use `EndpointMatcher`.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from khop.errors import DataError
from khop.io.table import FILE_ROW_STRIDE, Table, format_count, quote_value
from khop.io.text import to_text
from khop.preprocessing.factorize import factorize, get_indexer
from khop.tables.ids import HashIdIndex, SeriesIdIndex

TEXT_IDS_HINT = "Ids are compared as text, so '007', '7' and '7.0' differ."
EMPTY_ID_MESSAGE = "the id is empty. Fill it in, or remove the row."
UNIQUE_NODES_ADVICE = "Keep one row per node, or name the key with --id"
SCIENTIFIC_NOTATION = r"^\d\.\d+E\+\d\d$"
INTEGRAL_FLOAT = r"^-?\d+\.0$"
TOTALS_ROW = re.compile(r"(?i)((grand )?totals?|sum):?")


def read_ids(table: Table, column: str) -> pl.Series:
    ids = to_text(_get_id_values(table, column))
    if ids.has_nulls():
        raise table.make_error(EMPTY_ID_MESSAGE, column, ids.is_null().arg_true()[0])
    return ids


def _get_id_values(table: Table, column: str) -> pl.Series:
    values = table.frame[column]
    if values.dtype.is_nested() or values.dtype in (pl.Object, pl.Binary):
        raise table.make_error("ids must be text or integers. Convert the column.", column)
    max_exact = 2.0 ** (53 if values.dtype == pl.Float64 else 24)
    if values.dtype.is_float() and (values.drop_nans().abs() >= max_exact).any():
        raise table.make_error("ids this long lose digits as floats. Store them as text.", column)
    return values


def check_unique_ids(
    table: Table, ids: pl.Series, keys: pl.Series, advice: str, is_seen: np.ndarray | None = None
) -> None:
    """Raise if `ids` have duplicate `keys`. `is_seen` marks ids that occur in an earlier chunk."""
    is_repeat = ~keys.is_first_distinct().to_numpy()
    repeats = np.flatnonzero(is_repeat if is_seen is None else is_repeat | is_seen)
    if not len(repeats):
        return
    row = int(repeats[0])
    first_row = keys.index_of(keys[row]) or 0
    details = " in another Unicode form" * (ids[first_row] != ids[row])
    details += f" from row {table.row_numbers[first_row] % FILE_ROW_STRIDE}" * (first_row < row)
    details += f" ({format_count(len(repeats), 'repeat')} in total)" * (is_seen is None)
    problem = f"the id {quote_value(ids[row])} is repeated{details}. {advice}"
    raise table.make_error(problem, ids.name, row)


@dataclass(frozen=True)
class Endpoints:
    """The ids in the source and target columns of an edge table."""

    table: Table
    columns: Sequence[str]
    ids: pl.Series
    codes: np.ndarray | None
    """[2, num_rows] indices into `ids`. None if `ids` is all sources followed by all targets."""

    @classmethod
    def from_table(cls, table: Table, columns: Sequence[str], *, deduplicate: bool = False) -> Self:
        values = [_get_id_values(table, name) for name in columns]
        if values[0].dtype != values[1].dtype:
            values = list(map(to_text, values))
        codes, ids = factorize(pl.concat(values)) if deduplicate else (None, pl.concat(values))
        result = cls(table, columns, to_text(ids), None if codes is None else codes.reshape(2, -1))
        if result.ids.has_nulls():
            raise result.build_error(result.ids.is_null(), lambda _: EMPTY_ID_MESSAGE)
        return result

    def expand(self, values: np.ndarray) -> np.ndarray:
        """Gather `values`, which has one entry for each of `ids`, into shape [2, num_rows]."""
        return values.reshape(2, -1) if self.codes is None else values[self.codes]

    def build_error(self, mask: pl.Series, describe: Callable[[str], str]) -> DataError:
        """Return an error for the first row with an id in `mask`, worded by `describe(id)`."""
        row, endpoint = np.argwhere(self.expand(mask.to_numpy()).T)[0]
        problem = describe(self.quote_id(endpoint, row))
        return self.table.make_error(problem, self.columns[endpoint], row)

    def quote_id(self, endpoint: int, row: int) -> str:
        return quote_value(to_text(self.table.frame[self.columns[endpoint]].slice(int(row), 1))[0])

    def check_not_rounded(self) -> None:
        """Raise if an id is in scientific notation, since rounding makes distinct ids equal."""
        if (is_rounded := self.ids.str.contains(SCIENTIFIC_NOTATION)).any():
            problem = "{} is an id that a spreadsheet has rounded. Export the column as text."
            raise self.build_error(is_rounded, problem.format)

    def check_not_floats(self) -> None:
        """Raise if ids were converted to floats, which would merge or split nodes."""
        if not self.ids.str.contains(".", literal=True).any():
            return
        self.check_not_rounded()
        is_integer = self.expand(self.ids.str.contains(r"^\d+$").to_numpy())
        is_float = self.expand(self.ids.str.contains(r"^\d+\.0$").to_numpy())
        for endpoint, other in (0, 1), (1, 0):
            if is_float[endpoint].all() and is_integer[other].all():
                raise self.table.make_error(
                    f"its ids are written like {self.quote_id(endpoint, 0)}, and those of "
                    f"{self.columns[other]!r} as integers. {TEXT_IDS_HINT} Use one spelling.",
                    self.columns[endpoint],
                )


class EndpointMatcher:
    """Matches the endpoints of an edge table to the nodes in `index`, one chunk at a time.

    Listed nodes are those in `index` at construction. The `unknown_nodes` option applies to
    all other ids: "keep" adds them to `index`, and "drop" gives them index -1. By default they
    are kept, unless the node tables have features: then `report_unknown_nodes` raises.
    """

    endpoints: Endpoints  # The most recent non-empty chunk.

    def __init__(
        self, index: SeriesIdIndex | HashIdIndex, unknown_nodes: str | None, has_features: bool
    ) -> None:
        self.index, self.listed_count = index, len(index)
        self.policy = unknown_nodes or ("error" if has_features else "keep")
        self.has_edges = np.zeros(self.listed_count, bool)
        self.edge_count = self.unknown_edge_count = 0
        self._float_ids = pl.Series(dtype=pl.String)  # Unlisted ids such as `7.0`.
        self._first_unknown: tuple[Endpoints, pl.Series] | None = None

    def match(self, endpoints: Endpoints, keys: pl.Series | None = None) -> np.ndarray:
        """Return the [2, num_rows] edge index of `endpoints`, looking up `keys` if given."""
        if len(ids := endpoints.ids):
            self.endpoints = endpoints
        get_indices = self.index.add if self.policy == "keep" else self.index.get_indexer
        indices = get_indices(ids if keys is None else keys)
        is_in_node_table = (indices >= 0) & (indices < self.listed_count)
        self.has_edges[indices[is_in_node_table]] = True
        if not is_in_node_table.all():
            unlisted = ids.filter(~is_in_node_table)
            if len(floats := unlisted.filter(unlisted.str.ends_with(".0"))):
                floats = floats.filter(floats.str.contains(INTEGRAL_FLOAT))
                self._float_ids = pl.concat([self._float_ids, floats]).unique(maintain_order=True)
        if (is_unknown := indices < 0).any():
            self.unknown_edge_count += int(endpoints.expand(is_unknown).any(axis=0).sum())
            if self.policy == "error" and not self._first_unknown:
                self._first_unknown = endpoints, pl.Series(is_unknown)
        self.edge_count += endpoints.table.frame.height
        return endpoints.expand(indices)

    def check_float_duplicates(self, node_ids: pl.Series | None = None) -> None:
        """Raise if an unlisted id is spelled like `7.0`, and `7` has edges or is in `node_ids`."""
        if not len(floats := self._float_ids):
            return
        integers = floats.str.strip_suffix(".0")
        if node_ids is None:  # Every unlisted node has edges.
            indices = self.index.get_indexer(integers).clip(max=self.listed_count)
            is_duplicate = np.append(self.has_edges, [True, False])[indices]
        else:
            is_duplicate = get_indexer(integers, node_ids.unique()) >= 0
        if is_duplicate.any():
            row = int(is_duplicate.argmax())
            problem = (
                f"one id is spelled both {quote_value(floats[row])} and "
                f"{quote_value(integers[row])}, which would be two nodes. A data frame writes "
                "integers as floats if a column has a missing value. Use one spelling or, if they "
                "differ, list both in a node table."
            )
            if (mask := self.endpoints.ids == floats[row]).any():
                raise self.endpoints.build_error(mask, lambda _: problem)
            raise self.endpoints.table.make_error(problem)

    def report_unknown_nodes(self, problem: str, hints: Iterable[str] = ()) -> list[str]:
        """Return a note on dropped edges, or raise with `problem` and the first of `hints`."""
        if self._first_unknown:
            endpoints, mask = self._first_unknown
            problem += (
                f". In total, {self.unknown_edge_count:,} of {self.edge_count:,} edges name a "
                f"missing node. {next(iter(hints), TEXT_IDS_HINT)} Add the nodes, or use "
                "--unknown-nodes keep or --unknown-nodes drop."
            )
            raise endpoints.build_error(mask, lambda quoted_id: f"{quoted_id} {problem}")
        note = f"Dropped {format_count(self.unknown_edge_count, 'edge')} of unknown nodes."
        return [note] if self.unknown_edge_count else []


@dataclass(frozen=True)
class ListedNodes:
    """A matched node table, with checks that its ids are consistent with the edge table's."""

    table: Table
    ids: pl.Series
    has_edges: np.ndarray  # Whether the node of each row has an edge.

    def check_no_totals_row(self) -> None:
        if not self.has_edges[-1] and TOTALS_ROW.fullmatch(self.ids[-1]):
            problem = "this is a row of totals, not a node. Remove it."
            raise self.table.make_error(problem, self.ids.name, len(self.ids) - 1)

    def check_near_duplicate_ids(self, unlisted_ids: pl.Series, edges: Table) -> None:
        """Raise if an isolated id equals one of `unlisted_ids` up to case and zero padding."""
        if self.has_edges.all() or not len(unlisted_ids):
            return
        isolated_ids, padding = self.ids.filter(~self.has_edges), r"^0+|\.0+$"
        isolated = isolated_ids.str.to_lowercase().str.replace_all(padding, "")
        unlisted = unlisted_ids.str.to_lowercase().str.replace_all(padding, "")
        if len(rows := isolated.is_in(unlisted.implode()).arg_true()):
            first = isolated_ids[rows[0]]
            similar = unlisted_ids.filter(unlisted == isolated[rows[0]])
            problem = (
                f"{quote_value(first)} has no edges, while {edges.name} has "
                f"{quote_value(similar[0])} ({format_count(len(rows), 'such id')} in total). "
                f"{TEXT_IDS_HINT} Use one spelling, or use --unknown-nodes keep if they are "
                "different nodes."
            )
            raise self.table.make_error(problem, self.ids.name, self.ids.index_of(first))

    def build_overlap_error(self, endpoints: Endpoints, hint: str | None = None) -> DataError:
        advice = f"{TEXT_IDS_HINT} Use one spelling in both tables, or name the key with --id."
        return self.table.make_error(
            f"only {self.has_edges.sum():,} of its {len(self.ids):,} ids appear in "
            f"{endpoints.table.name}: it has {quote_value(self.ids.filter(~self.has_edges)[0])}, "
            f"and the edges have {quote_value(endpoints.ids[0])}. {hint or advice}",
            self.ids.name,
        )


def describe_missing_rows(table: Table, num_nodes: int) -> list[str]:
    count = num_nodes - len(table.row_numbers)
    return [f"{table.name} has no row for {format_count(count, 'node')}."] if count else []


def align_rows(table: Table, node_indices: np.ndarray, num_nodes: int) -> Table:
    """Return `table` with row i moved to `node_indices[i]`, and null rows for other nodes."""
    if np.array_equal(node_indices, np.arange(num_nodes)):
        return table
    rows = np.full(num_nodes, -1)
    rows[node_indices] = np.arange(len(node_indices))
    return table.take(rows)
