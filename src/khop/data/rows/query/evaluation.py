"""The values of a query's expressions for given entities and cutoffs.

As in SQL, a comparison with a missing value is neither true nor false.
"""

import operator
import re
from dataclasses import dataclass
from functools import reduce
from typing import Literal

import numpy as np
import polars as pl

from khop.data.rows.entities import parse_time
from khop.data.rows.query.events import EventIndex, EventWindows
from khop.data.rows.query.resolution import LOGICAL_OPERATORS, KeyPath
from khop.data.rows.query.syntax import (
    ColumnReference,
    PredictiveQuery,
    QueryCondition,
    QueryExpression,
    QueryLiteral,
    WindowAggregate,
    list_columns,
)
from khop.errors import DataError
from khop.io.numbers import NULL_MARKERS, nullify_missing
from khop.options.tables import ReadOptions
from khop.preprocessing.column import Column, read_column
from khop.preprocessing.encoders import TimestampEncoder
from khop.tables.database.linking import LinkedDatabase, parse_times

ValueType = Literal["number", "text", "time", "boolean", "key"]
"""How a column is read. A "key" is only tested for equality, so it needs no parsing."""

COMPARISONS = {"=": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le}
COMPARISONS |= {">": operator.gt, ">=": operator.ge}
TEXT_PATTERNS = {"CONTAINS": "{}", "STARTS WITH": "^{}", "ENDS WITH": "{}$"}
SELECTING_FUNCTIONS = "FIRST", "LAST", "MIN", "MAX"
LITERAL_TYPES: dict[type, ValueType] = {float: "number", str: "text", bool: "boolean"}


@dataclass(frozen=True)
class QueryScope:
    """The rows that an expression is evaluated for."""

    index: np.ndarray
    cutoffs: np.ndarray | None = None
    lag: int = 0
    """The number of label windows by which all windows are moved into the past."""


class QueryEvaluator:
    def __init__(
        self, query: PredictiveQuery, database: LinkedDatabase, options: ReadOptions
    ) -> None:
        self.query, self.database, self.options = query, database, options
        self._columns: dict[tuple[str, str | None], Column] = {}
        self._events: dict[tuple, tuple[EventIndex, pl.Series | None]] = {}

    def compute_mask(self, condition: QueryExpression | None, scope: QueryScope) -> np.ndarray:
        """Return whether `condition` is true for each row of `scope`."""
        if condition is None:
            return np.ones(len(scope.index), bool)
        return self.evaluate(condition, scope).fill_null(False).to_numpy()

    def evaluate(
        self, node: QueryExpression, scope: QueryScope, value_type: ValueType | None = None
    ) -> pl.Series:
        value_type = value_type or self.infer_type(node)
        match node:
            case ColumnReference():
                rows = self._follow_keys(node.path, scope.index, scope.cutoffs)[0]
                return _gather(self._read_values(node, value_type), rows)
            case QueryLiteral():
                return pl.Series([self._convert_literal(node, value_type)])
            case WindowAggregate():
                return self._evaluate_aggregate(node, scope, value_type)
        return self._evaluate_condition(node, scope)

    def infer_type(self, node: QueryExpression) -> ValueType:
        match node:
            case QueryLiteral():
                return LITERAL_TYPES[type(node.value)]
            case QueryCondition():
                return "boolean"
            case WindowAggregate(function="LIST_DISTINCT"):
                return "key"
            case WindowAggregate():
                is_selecting = node.function in SELECTING_FUNCTIONS
                return self.infer_type(node.column) if is_selecting else "number"
        column, schema = self._get_column(node), self.database.tables[node.table].schema
        if node.column == schema.time_column or TimestampEncoder.matches(column):
            return "time"
        return "number" if column.is_numeric and not column.has_leading_zeros else "text"

    def get_events(
        self, node: WindowAggregate, value_type: ValueType | None
    ) -> tuple[EventIndex, pl.Series | None]:
        """Return the rows that `node` aggregates, with values unless `value_type` is None.

        Text and keys are replaced by indices into their sorted distinct values, also returned.
        """
        key = node.column, node.condition, node.path, value_type
        if key not in self._events:
            self._events[key] = self._index_events(node, value_type)
        return self._events[key]

    def get_windows(self, node: WindowAggregate, scope: QueryScope) -> EventWindows:
        assert scope.cutoffs is not None
        anchor = self.query.horizon.shift(scope.cutoffs, -scope.lag) if scope.lag else scope.cutoffs
        start, end = node.start.shift(anchor), node.end.shift(anchor)
        if node.end.amount > 0 and not scope.lag:
            return EventWindows(scope.index, start, end)
        return EventWindows(scope.index, start, np.minimum(end, scope.cutoffs), scope.cutoffs)

    def _evaluate_condition(self, node: QueryCondition, scope: QueryScope) -> pl.Series:
        if node.operator in LOGICAL_OPERATORS:
            values = [self.evaluate(operand, scope) for operand in node.operands]
            combine = operator.and_ if node.operator == "AND" else operator.or_
            return ~values[0] if node.operator == "NOT" else reduce(combine, values)
        value_type = self._infer_common_type(node)
        left, *others = (self.evaluate(operand, scope, value_type) for operand in node.operands)
        if node.operator in COMPARISONS:
            return COMPARISONS[node.operator](left, others[0])
        if node.operator == "IS NULL":
            return left.is_null()
        if node.operator == "IN":
            return left.is_in(pl.concat(others).implode())
        if node.operator == "LIKE":
            parts = re.split("([%_])", others[0].item())
            pattern = "".join({"%": ".*", "_": "."}.get(p) or pl.escape_regex(p) for p in parts)
            return left.str.contains(f"(?s)^{pattern}$")
        pattern = TEXT_PATTERNS[node.operator].format(pl.escape_regex(others[0].item()))
        return left.str.contains(pattern)

    def _infer_common_type(self, node: QueryCondition) -> ValueType:
        """Return the type in which the operands of `node` are compared. Literals decide it."""
        literals = [item for item in node.operands if isinstance(item, QueryLiteral)]
        others = [item for item in node.operands if not isinstance(item, QueryLiteral)]
        types, literal_types = (set(map(self.infer_type, items)) for items in (others, literals))
        if node.operator != "LIKE" and node.operator not in TEXT_PATTERNS:
            if types == {"time"}:  # As in `orders.date > '2024-01-31'`.
                return "time"
            is_quoted_number = (types, literal_types) == ({"number"}, {"text"})
            # A column of codes such as 536365 and C536379 is mostly numeric.
            columns = map(self._get_column, list_columns(node))
            if is_quoted_number and not any(len(c.parsed.invalid_rows) for c in columns):
                return "number"
        common = literal_types or types
        is_number = [getattr(item, "function", "MIN") not in SELECTING_FUNCTIONS for item in others]
        if len(common) > 1 or (any(is_number) and common != {"number"}):
            names = " and ".join(sorted(types | literal_types))
            raise self.query.make_error(f"{names} cannot be compared.", node.operands[-1].position)
        return common.pop()

    def _convert_literal(self, node: QueryLiteral, value_type: ValueType) -> float | str:
        try:
            if value_type == "time":
                return parse_time(self.database, str(node.value).removesuffix(".0"), self.options)
            return str(node.value) if value_type == "text" else float(node.value)
        except ValueError:
            message = f"{node.value!r} is compared with a {value_type}, and is not one."
            raise self.query.make_error(message, node.position) from None

    def _evaluate_aggregate(
        self, node: WindowAggregate, scope: QueryScope, value_type: ValueType
    ) -> pl.Series:
        value_type = "key" if node.function == "COUNT_DISTINCT" else value_type
        events, distinct = self.get_events(node, None if node.function == "COUNT" else value_type)
        windows = self.get_windows(node, scope)
        if node.function == "LIST_DISTINCT":
            assert distinct is not None
            counts, sizes = events.count_values(windows, len(distinct)), pl.col("size")
            items = distinct.cast(pl.String).gather(counts.indices).implode()
            ranges = pl.DataFrame({"start": counts.indptr[:-1], "size": np.diff(counts.indptr)})
            return ranges.select(pl.lit(items).list.slice("start", sizes)).to_series()
        values = events.aggregate(node.function, windows)
        if distinct is not None and node.function in SELECTING_FUNCTIONS:
            return _gather(distinct, np.nan_to_num(values, nan=-1).astype(np.int64))
        return pl.Series(values, nan_to_null=True)

    def _index_events(
        self, node: WindowAggregate, value_type: ValueType | None
    ) -> tuple[EventIndex, pl.Series | None]:
        time = self.database.tables[node.column.table].time
        assert time is not None
        scope = QueryScope(np.arange(len(time), dtype=np.int32))
        mask = np.isfinite(time) & self.compute_mask(node.condition, scope)
        visible_time = time
        # The entity exists at every cutoff, so its own time does not matter.
        for path in {node.path[:-1], *(column.path for column in list_columns(node.condition))}:
            rows, latest = self._follow_keys(path, scope.index, track_time=True)
            mask &= rows >= 0
            visible_time = visible_time if latest is None else np.maximum(visible_time, latest)
        entities = self._follow_keys(node.path, scope.index)[0]
        mask &= entities >= 0
        values, distinct = None, None
        if node.column.column is not None:
            series = self._read_values(node.column, value_type or "key")
            mask &= series.is_not_null().to_numpy()
            series = series.filter(pl.Series(mask))
            if value_type in ("text", "key"):
                distinct = series.unique().sort()
                codes = pl.Series(np.arange(len(distinct), dtype=np.int32))
                # An empty series would keep its dtype without the cast.
                series = series.replace_strict(distinct, codes).cast(pl.Int32)
            values = series.to_numpy() if value_type else None
        is_delayed = visible_time is not time and (visible_time > time)[mask].any()
        delays = visible_time[mask] if is_delayed else None
        return EventIndex.from_events(entities[mask], time[mask], values, delays), distinct

    def _follow_keys(
        self,
        path: KeyPath,
        rows: np.ndarray,
        cutoffs: np.ndarray | None = None,
        track_time: bool = False,
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the row that `path` leads to from each of `rows`, or -1, and the latest time."""
        latest = None
        for step in path:
            rows = np.append(self.database.tables[step.child].parents[step.name], np.int32(-1))[
                rows
            ]
            time = self.database.tables[step.parent].time
            if time is not None and (track_time or cutoffs is not None):
                time = np.append(time, -np.inf)[rows]
                latest = time if latest is None else np.maximum(latest, time)
                rows = rows if cutoffs is None else np.where(time <= cutoffs, rows, -1)
        return rows, latest

    def _get_column(self, node: ColumnReference) -> Column:
        if (key := (node.table, node.column)) not in self._columns:
            table = self.database.tables[node.table].table
            self._columns[key] = read_column(table, node.column, self.options)
        return self._columns[key]

    def _read_values(self, node: ColumnReference, value_type: ValueType) -> pl.Series:
        column = self._get_column(node)
        if value_type == "key" and column.values.dtype.is_integer():
            return column.values
        if value_type in ("text", "key"):
            return nullify_missing(column.text, NULL_MARKERS)
        try:
            if value_type == "boolean":
                column.reject_rows(column.booleans.invalid_rows, "is neither true nor false.")
                values = column.booleans.values
            elif value_type == "time":
                values = parse_times(column)
            else:
                values = column.to_numbers("The query uses this column as numbers.")
        except DataError as error:
            raise self.query.make_error(str(error), node.position) from None
        return pl.Series(values, nan_to_null=True)


def _gather(values: pl.Series, rows: np.ndarray) -> pl.Series:
    """Return `values[rows]`, with null for -1."""
    return values.gather(pl.Series(rows).cast(pl.UInt32, strict=False))
