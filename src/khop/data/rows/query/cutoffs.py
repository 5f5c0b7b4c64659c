"""Choosing the cutoffs and the entities of a query's examples, and their split."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from khop.data.rows.entities import EntityTable, find_period_end, format_time, resolve_cutoff
from khop.data.rows.query.evaluation import QueryEvaluator, QueryScope
from khop.data.rows.query.syntax import WindowAggregate
from khop.data.rows.splits import HELD_OUT_TIME_FRACTION, find_split_start
from khop.options.rows import RowOptions
from khop.preprocessing.dates import DAY
from khop.preprocessing.labels import Split
from khop.utils.hashing import hash_with_seed

MAX_TRAINING_EXAMPLES = {"quick": 100_000, "standard": 300_000, "thorough": 1_000_000}
HELD_OUT_LIMIT_FRACTION = 1 / 4  # Each held-out split's limit, relative to the training split's.
SUFFICIENT_HELD_OUT_EXAMPLES, MIN_HELD_OUT_FRACTION = 20_000, 0.05
MAX_CUTOFFS = 1000
# A ranking scores many candidates for each example, and counts co-occurrences for each cutoff.
RANKING_EXAMPLE_COST, RANKING_CUTOFF_RANGE = 15, (10, 40)
MAX_ROWS_PER_PARENT = 20
PILOT_SAMPLE_SIZE = 500_000
MAX_TESTED_PER_EXAMPLE = 30  # Bounds the work if few entities satisfy the query's conditions.


@dataclass(frozen=True)
class ExampleSampler:
    evaluator: QueryEvaluator
    entities: EntityTable
    options: RowOptions

    @cached_property
    def start_times(self) -> np.ndarray:
        return find_start_times(self.entities)

    @cached_property
    def _entity_order(self) -> np.ndarray:
        return hash_with_seed(self.entities.hashes, self.options.seed).argsort(kind="stable")

    def sample(self) -> tuple[QueryScope, Split]:
        """Return the examples in order of cutoff and key. The latest ones are val and test."""
        cutoffs, num_entities = self._list_cutoffs(), len(self.entities)
        pilot_size = min(num_entities, PILOT_SAMPLE_SIZE // max(len(cutoffs), 1))
        counts = np.array([len(rows) for rows in self._select_entities(cutoffs, pilot_size)])
        cutoffs, counts = cutoffs[counts > 0], counts[counts > 0] * num_entities / pilot_size
        self._check_cutoff_count(len(cutoffs))
        max_size = MAX_TRAINING_EXAMPLES[self.options.effort]
        if self.evaluator.query.top:
            max_size //= RANKING_EXAMPLE_COST
            kept = np.clip((counts[::-1].cumsum() < max_size).sum(), *RANKING_CUTOFF_RANGE)
            cutoffs, counts = cutoffs[-kept:], counts[-kept:]
        size = min(HELD_OUT_TIME_FRACTION * counts.sum(), SUFFICIENT_HELD_OUT_EXAMPLES)
        size = max(size, MIN_HELD_OUT_FRACTION * counts.sum())
        test_start = find_split_start(cutoffs, counts, size, 0, reserved_splits=2)
        val_start = find_split_start(cutoffs[:test_start], counts[:test_start], size, 0, 1)
        splits = np.digitize(np.arange(len(cutoffs)), [val_start, test_start])

        selections = []
        for split, fraction in enumerate([1, HELD_OUT_LIMIT_FRACTION, HELD_OUT_LIMIT_FRACTION]):
            limit, mask = fraction * max_size, splits == split
            size = num_entities * min(1, limit / counts[mask].sum())
            size = max(min(size, MAX_TESTED_PER_EXAMPLE * limit / mask.sum()), 1)
            selections += self._select_entities(cutoffs[mask], int(size))
        lengths, index = list(map(len, selections)), np.concatenate(selections)
        time, splits = cutoffs.repeat(lengths), splits.repeat(lengths)
        self._check_cutoff_count(len(np.unique(splits)))
        self._describe_split(time, splits, counts.sum())
        index = index[_sort_by_time_and_key(time, self.entities.get_keys(index))]
        return QueryScope(index, time), Split(splits == 0, splits == 1, splits == 2)

    def _check_cutoff_count(self, count: int) -> None:
        query = self.evaluator.query
        if count < 3:
            raise query.make_error(
                f"only {count} of the cutoffs have entities with a label, and training, validation "
                "and test need one each. Relax the conditions, or shorten the window.",
                (query.entity_filter or query.target).position,
            )

    def _list_cutoffs(self) -> np.ndarray:
        """Return ascending times that are a window apart, and end at the last complete window."""
        query, database = self.evaluator.query, self.entities.database
        step = query.horizon
        tables = {aggregate.column.table for aggregate in query.future_aggregates}
        times = [np.asarray(database.tables[name].time) for name in tables]
        start = np.max([-find_period_end(-time) for time in times])
        end = np.min([find_period_end(time) for time in times])
        position = query.future_aggregates[0].position
        if np.isnan(end):
            raise query.make_error("this table has no row with a time.", position)
        if self.options.at is not None:
            end = min(end, resolve_cutoff(database, self.options.at, self.options))
        period = f"{format_time(start)} to {format_time(end)}"
        if step.is_months:  # A month's window then holds one monthly row, whichever its day.
            end = np.datetime64(int(end), "s").astype("M8[M]").astype("M8[s]").astype(np.int64)
        else:
            end -= end % next(unit for unit in (DAY, 3600, 60, 1) if not step.amount % unit)
        count = max(int((end - start) / step.seconds) + 1, 1)
        # A random subset, since every nth cutoff could always be the same weekday or hour.
        rng = np.random.default_rng(self.options.seed)
        multiples = rng.choice(count, min(count, MAX_CUTOFFS), replace=False)
        multiples = np.union1d(multiples, [0])[::-1] + 1
        cutoffs = step.shift(np.full(len(multiples), end, np.float64), -multiples)
        if len(cutoffs := cutoffs[cutoffs >= start]) < 3:
            raise query.make_error(
                f"the rows span {period}, which is less than 3 of these windows: one each for "
                "training, validation and test. Shorten the window, or add history.",
                position,
            )
        return cutoffs

    def _select_entities(self, cutoffs: np.ndarray, size: int) -> list[np.ndarray]:
        """Return for each cutoff those of `size` sampled entities that exist and have a label."""
        evaluator, query, selections = self.evaluator, self.evaluator.query, []
        for number, cutoff in enumerate(cutoffs):
            # Consecutive cutoffs take consecutive ranges of the order, to cover more entities.
            positions = np.arange(number * size, (number + 1) * size)
            index = np.sort(self._entity_order.take(positions, mode="wrap"))
            index = index[self.start_times[index] <= cutoff]
            for condition in query.entity_filter, query.assumption:
                scope = QueryScope(index, np.full(len(index), cutoff))
                index = index[evaluator.compute_mask(condition, scope)]
            selections.append(
                index[self._has_label(QueryScope(index, np.full(len(index), cutoff)))]
            )
        return selections

    def _has_label(self, scope: QueryScope) -> np.ndarray:
        evaluator, target = self.evaluator, self.evaluator.query.target
        if not (isinstance(target, WindowAggregate) and target.function == "LIST_DISTINCT"):
            return evaluator.evaluate(target, scope).is_not_null().to_numpy()
        if not evaluator.query.top:
            return np.ones(len(scope.index), bool)
        events, _ = evaluator.get_events(target, "key")  # A ranking needs a true item.
        return events.aggregate("COUNT", evaluator.get_windows(target, scope)) > 0

    def _describe_split(self, time: np.ndarray, splits: np.ndarray, total: float) -> None:
        periods = []
        for split, name in enumerate(["training", "validation", "test"]):
            dates = dict.fromkeys(map(format_time, np.unique(time[splits == split])))
            periods.append(f"{name} {' to '.join([*dates][:: max(len(dates) - 1, 1)])}")
        sample = f" They are a sample of about {total:,.0f}." if len(time) < 0.9 * total else ""
        note = f"The query gives {len(time):,} examples.{sample} Cutoffs: {'; '.join(periods)}."
        self.entities.database.notes.append(note)


def find_start_times(entities: EntityTable) -> np.ndarray:
    """Return the time from which each entity exists: its own, or else its first child row's.

    An untimed row is often there because of a later event, so its mere presence tells the future.
    """
    tables, schema, time = entities.database.tables, entities.linked.schema, entities.linked.time
    parent_times = [tables[key.table].time for key in schema.foreign_keys]
    # An order dates its few items, but a shop does not date its many customers.
    sizes = [len(times) for times in parent_times if times is not None]
    is_dated = schema.time_column or len(entities) <= MAX_ROWS_PER_PARENT * max(sizes, default=0)
    if time is not None and is_dated and (time > -np.inf).all():
        return time
    first = _find_first_child_times(entities)
    if time is None:
        return first
    return np.where(time == -np.inf, first, time) if is_dated else np.maximum(first, time)


def _find_first_child_times(entities: EntityTable) -> np.ndarray:
    first = np.full(len(entities) + 1, np.inf)  # The last entry is for the parent -1.
    for child in entities.database.tables.values():
        for key in child.schema.foreign_keys:
            if key.table == entities.name and child.time is not None:
                parents = np.where(child.time > -np.inf, child.parents[key.name], -1)
                np.minimum.at(first, parents, child.time)
    return first[:-1]


def _sort_by_time_and_key(time: np.ndarray, keys: pl.DataFrame) -> np.ndarray:
    columns = [pl.Series(time)]
    for values in keys:  # Shorter text is first, so that 2 precedes 10.
        columns += [values.str.len_bytes(), values] if values.dtype == pl.String else [values]
    return pl.DataFrame(columns[0]).select(pl.arg_sort_by(columns)).to_series().to_numpy()
