"""The interactions of entities with items, for a query with RANK TOP."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl
from scipy.sparse import csr_array

from khop.data.rows.problem import RowExamples, RowProblem
from khop.data.rows.query.evaluation import QueryEvaluator, QueryScope
from khop.data.rows.query.events import EventIndex
from khop.data.rows.query.resolution import resolve_query
from khop.data.rows.query.syntax import WindowAggregate
from khop.io.table import make_unique_name
from khop.tables.database.linking import LinkedDatabase
from khop.tables.database.matching import match_rows


@dataclass(frozen=True)
class ItemEvents:
    """An item is an index into `items`, which are the sorted values of the target column."""

    evaluator: QueryEvaluator
    target: WindowAggregate
    events: EventIndex
    items: pl.Series
    item_table: str | None
    """The table that the target column refers to, if it is a foreign key."""
    item_rows: np.ndarray
    """Each item's row in `item_table`, or -1."""

    @classmethod
    def from_problem(cls, problem: RowProblem, database: LinkedDatabase) -> Self:
        query, options = resolve_query(str(problem.query), database), database.options
        evaluator, target = QueryEvaluator(query, database, options), query.target
        assert isinstance(target, WindowAggregate)
        events, items = evaluator.get_events(target, "key")
        assert items is not None
        linked = database.tables[target.column.table]
        for key in linked.schema.foreign_keys:
            if key.columns == [target.column.column]:
                table = replace(linked.table, frame=items.to_frame(key.columns[0]))
                parent = database.tables[key.table].table
                rows = match_rows(parent, key.referenced_columns, table, key.columns, options)
                return cls(evaluator, target, events, items, key.table, rows)
        return cls(evaluator, target, events, items, None, np.full(len(items), -1))

    @property
    def name(self) -> str:
        return str(self.evaluator.query.name)

    @property
    def horizon(self) -> float:
        return self.evaluator.query.horizon.seconds

    @cached_property
    def _columns(self) -> tuple[np.ndarray, ...]:
        """Each event's entity and time, and the time from which it and its entity both exist."""
        events, table = self.events, self.evaluator.query.entity.table
        entities, time = events.unpack_keys()
        visible_time = time if events.visible_time is None else events.visible_time
        if (entity_time := self.evaluator.database.tables[table].time) is not None:
            visible_time = np.maximum(visible_time, entity_time[entities])
        return entities, time, visible_time

    def select_history(self, cutoff: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the entity, item and age in windows of each event that is visible at `cutoff`.

        The events are in order of entity, time and item.
        """
        entities, time, visible_time = self._columns
        mask = visible_time <= cutoff
        assert self.events.values is not None
        ages = ((cutoff - time[mask]) / self.horizon).astype(np.float32)
        return entities[mask], self.events.values[mask], ages

    def find_existing_items(self, cutoff: float) -> np.ndarray:
        """Return whether each item may be recommended, which needs its row to exist."""
        if self.item_table is None:
            return np.ones(len(self.items), bool)
        time = self.evaluator.database.tables[self.item_table].time
        if time is None:
            return self.item_rows >= 0
        return np.append(time, np.inf)[self.item_rows] <= cutoff

    def find_true_items(self, examples: RowExamples) -> csr_array:
        """Return the boolean matrix [examples, items] of the items in each label window."""
        windows = self.evaluator.get_windows(self.target, QueryScope(examples.index, examples.time))
        return self.events.count_values(windows, len(self.items)).astype(bool)

    def to_frame(self, keys: pl.DataFrame, items: np.ndarray, scores: np.ndarray) -> pl.DataFrame:
        """Return a row for each of `items` [examples, ranks] that is not -1."""
        row, rank = np.nonzero(items >= 0)
        columns = keys[row].to_dict()
        outputs = [
            self.items.gather(items[row, rank]),
            *map(pl.Series, (rank + 1, scores[row, rank])),
        ]
        for name, values in zip([self.name, "rank", "score"], outputs, strict=True):
            columns[make_unique_name(name, columns)] = values
        return pl.DataFrame(columns)
