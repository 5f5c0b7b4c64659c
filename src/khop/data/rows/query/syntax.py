"""The syntax tree of a predictive query. Each `position` is an offset in the query's text."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from khop.errors import OptionError, escape_control_characters
from khop.preprocessing.dates import YEAR

MAX_EXCERPT_LENGTH = 100


class QueryError(OptionError):
    """A query is invalid. The message ends with an excerpt, and a caret under the cause."""

    def __init__(self, message: str, query: str = "", position: int = 0) -> None:
        super().__init__(message)
        self.message, self.query, self.position = message, query, position

    def __str__(self) -> str:
        before, _, prefix = self.query[: self.position].rpartition("\n")
        suffix = self.query[self.position :].partition("\n")[0].rstrip()
        line = f"line {before.count(chr(10)) + 2}, " if before else ""
        location = f"--query, {line}column {len(prefix) + 1}"
        if len(prefix) > MAX_EXCERPT_LENGTH:
            prefix = "..." + prefix[-MAX_EXCERPT_LENGTH:]
        prefix, suffix = (escape_control_characters(s.replace("\t", " ")) for s in (prefix, suffix))
        excerpt = f"  {prefix}{suffix[:MAX_EXCERPT_LENGTH]}\n  {' ' * len(prefix)}^"
        return f"{location}: {escape_control_characters(self.message)}\n{excerpt}"


@dataclass(frozen=True)
class TimeOffset:
    """A number of calendar months or of seconds."""

    amount: float
    is_months: bool = False

    @property
    def seconds(self) -> float:
        return self.amount * YEAR / 12 if self.is_months else self.amount

    def shift(self, time: np.ndarray, multiple: np.ndarray | int = 1) -> np.ndarray:
        """Add `multiple` times this offset to the Unix times `time`."""
        if not self.is_months or not np.isfinite(self.amount):
            return time + self.amount * multiple
        seconds = np.floor(time)
        dates = pl.Series(seconds.astype(np.int64) * 1000).cast(pl.Datetime("ms"))
        months = pl.Series(np.atleast_1d(int(self.amount) * multiple)).cast(pl.String) + "mo"
        return dates.dt.offset_by(months).dt.epoch("s").to_numpy() + (time - seconds)


@dataclass(frozen=True)
class JoinStep:
    """A foreign key, followed from the table `child` to the table `parent`."""

    child: str
    name: str
    parent: str


@dataclass(frozen=True)
class ColumnReference:
    table: str
    column: str | None
    """None for `*`."""
    position: int = field(default=0, compare=False)
    column_position: int = field(default=0, compare=False)
    path: tuple[JoinStep, ...] = ()
    """The keys that lead to `table` from the rows that a condition is tested on."""

    def __str__(self) -> str:
        return f"{self.table}.{self.column or '*'}"


@dataclass(frozen=True)
class QueryLiteral:
    value: float | str | bool
    position: int = field(default=0, compare=False)


@dataclass(frozen=True)
class WindowAggregate:
    function: str
    column: ColumnReference
    via: tuple[ColumnReference, ...]
    condition: "QueryExpression | None"
    start: TimeOffset
    end: TimeOffset
    position: int = field(default=0, compare=False)
    path: tuple[JoinStep, ...] = ()
    """The keys that lead from the aggregated rows to the entity."""


@dataclass(frozen=True)
class QueryCondition:
    """A comparison, a test such as IN or IS NULL, or AND, OR or NOT of other conditions."""

    operator: str
    operands: "tuple[QueryExpression, ...]"
    position: int = field(default=0, compare=False)


QueryExpression = ColumnReference | QueryLiteral | WindowAggregate | QueryCondition


@dataclass(frozen=True)
class PredictiveQuery:
    text: str
    target: QueryExpression
    name: str | None
    top: int | None
    entity: ColumnReference
    entity_filter: QueryExpression | None
    assumption: QueryExpression | None

    @property
    def future_aggregates(self) -> list[WindowAggregate]:
        aggregates = [*list_aggregates(self.target), *list_aggregates(self.assumption)]
        return [aggregate for aggregate in aggregates if aggregate.end.amount > 0]

    @property
    def horizon(self) -> TimeOffset:
        """The time from a cutoff until its label is known."""
        return max((item.end for item in self.future_aggregates), key=lambda end: end.amount)

    def make_error(self, message: str, position: int) -> QueryError:
        return QueryError(message, self.text, position)


def iter_operands(expression: QueryExpression | None) -> Iterator[QueryExpression]:
    """Yield the columns, literals and aggregates that `expression` compares."""
    if isinstance(expression, QueryCondition):
        for operand in expression.operands:
            yield from iter_operands(operand)
    elif expression is not None:
        yield expression


def list_aggregates(expression: QueryExpression | None) -> list[WindowAggregate]:
    operands = iter_operands(expression)
    return list(dict.fromkeys(item for item in operands if isinstance(item, WindowAggregate)))


def list_columns(expression: QueryExpression | None) -> list[ColumnReference]:
    """Return the columns that `expression` uses outside of its aggregates."""
    return [item for item in iter_operands(expression) if isinstance(item, ColumnReference)]
