"""The examples of a predictive query."""

from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl

from khop.data.rows.entities import EntityTable, format_time, resolve_cutoff
from khop.data.rows.labelled import fit_labelled_examples, fit_targets, load_labelled_examples
from khop.data.rows.problem import RowExamples, RowProblem
from khop.data.rows.query.cutoffs import ExampleSampler, find_start_times
from khop.data.rows.query.evaluation import QueryEvaluator, QueryScope
from khop.data.rows.query.resolution import name_expression, resolve_query
from khop.data.rows.query.syntax import (
    ColumnReference,
    QueryCondition,
    list_aggregates,
    list_columns,
)
from khop.errors import OptionError
from khop.io.table import Table, format_count
from khop.options.rows import RowOptions
from khop.options.tables import ReadOptions
from khop.preprocessing.column import Column
from khop.preprocessing.labels import LabelEncoder, Split, Target
from khop.tables.database.linking import LinkedDatabase

PAST_WINDOW_COUNT = 4
MAX_LIST_CLASSES, MAX_PAST_CLASSES = 500, 32


def fit_query_examples(
    database: LinkedDatabase, options: RowOptions
) -> tuple[RowProblem, RowExamples]:
    query = resolve_query(str(options.query), database)
    evaluator = QueryEvaluator(query, database, options)
    if not query.future_aggregates:
        return _fit_column_examples(evaluator, options)
    if options.split:
        raise OptionError("A query with a window is split by time, so remove --split.")
    entities = EntityTable(database, query.entity.table)
    sampler = ExampleSampler(evaluator, entities, options)
    scope, split = sampler.sample()
    assert scope.cutoffs is not None
    problem = RowProblem(entities.name, True, query.text, query.horizon.seconds, top=query.top)
    targets = [] if query.top else [_fit_target(evaluator, scope, split, options)]
    examples = RowExamples(
        level="node",
        targets=targets,
        split=split,
        index=scope.index,
        time=scope.cutoffs,
        keys=entities.get_keys(scope.index, scope.cutoffs),
    )
    return problem, _add_past_labels(evaluator, examples, sampler.start_times)


def load_query_examples(
    problem: RowProblem,
    label_encoders: list[LabelEncoder],
    database: LinkedDatabase,
    labels: Table | None,
    at: object,
    options: ReadOptions,
) -> RowExamples:
    """Return the rows of `labels`, or else the entities that satisfy the query's WHERE."""
    frame = database.tables[problem.table].table.frame
    absent = [name for name in problem.excluded_columns if name not in frame]
    database = _set_columns(
        database, problem.table, *(pl.lit(None, pl.String).alias(n) for n in absent)
    )
    query = resolve_query(str(problem.query), database)
    evaluator = QueryEvaluator(query, database, options)
    if not query.future_aggregates:
        database, _ = _add_label_column(evaluator, problem.is_forecast, at)
        problem = replace(problem, query=None)
    examples = load_labelled_examples(problem, label_encoders, database, labels, at, options)
    if labels is None:
        mask = evaluator.compute_mask(
            query.entity_filter, QueryScope(examples.index, examples.time)
        )
        if query.entity_filter and not mask.any():
            message = f"no entity satisfies this on {format_time(examples.time.max())}."
            raise query.make_error(f"{message} Pass --at TIME.", query.entity_filter.position)
        examples = examples.select(np.flatnonzero(mask))
    if not query.future_aggregates:
        return examples
    start_times = find_start_times(EntityTable(database, problem.table))
    if count := np.count_nonzero(start_times[examples.index] > examples.time):
        database.notes.append(
            f"{problem.table}: {format_count(count, 'row')} had no history at the cutoff, unlike "
            "every training example, so those predictions are less reliable."
        )
    return _add_past_labels(evaluator, examples, start_times)


def _fit_column_examples(
    evaluator: QueryEvaluator, options: RowOptions
) -> tuple[RowProblem, RowExamples]:
    """Return the examples of a query whose target uses only the entity's own columns."""
    query = evaluator.query
    linked, columns = evaluator.database.tables[query.entity.table], list_columns(query.target)
    for column in columns:
        if column.column in [*linked.schema.key_columns, linked.schema.time_column]:
            raise query.make_error("a key or a time cannot be the target.", column.column_position)
    is_forecast = linked.time is not None and options.at is None
    database, mask = _add_label_column(evaluator, is_forecast, options.at)
    options = replace(options, table=query.entity.table, label=[str(query.name)])
    problem, examples = fit_labelled_examples(database, None, options)
    excluded = [*problem.excluded_columns, *(str(column.column) for column in columns)]
    excluded = [name for name in dict.fromkeys(excluded) if name in linked.table.columns]
    problem = replace(problem, query=query.text, excluded_columns=excluded)
    return problem, examples.select(np.flatnonzero(mask))


def _add_label_column(
    evaluator: QueryEvaluator, is_forecast: bool, at: object
) -> tuple[LinkedDatabase, np.ndarray]:
    """Return the database with the target as a column, and which rows satisfy the query's WHERE."""
    query, database = evaluator.query, evaluator.database
    linked = database.tables[query.entity.table]
    cutoffs = np.full(linked.table.frame.height, resolve_cutoff(database, at, evaluator.options))
    if is_forecast and linked.time is not None:
        cutoffs = np.where(np.isfinite(linked.time), linked.time, cutoffs)
    scope = QueryScope(np.arange(len(cutoffs)), cutoffs)
    mask = evaluator.compute_mask(query.entity_filter, scope)
    if isinstance(query.target, ColumnReference):
        values = linked.table.frame[str(query.target.column)]
    else:
        values = evaluator.evaluate(query.target, scope)
    label = pl.when(pl.Series(mask)).then(values).alias(str(query.name))
    return _set_columns(database, query.entity.table, label), mask


def _set_columns(database: LinkedDatabase, name: str, *columns: pl.Expr) -> LinkedDatabase:
    linked = database.tables[name]
    table = replace(linked.table, frame=linked.table.frame.with_columns(columns))
    return replace(database, tables=database.tables | {name: replace(linked, table=table)})


def _to_label_column(values: pl.Series, name: str, options: ReadOptions) -> Column:
    values = values.alias(name)
    return Column(Table("--query", values.to_frame(), range(1, len(values) + 1)), values, options)


def _fit_target(
    evaluator: QueryEvaluator, scope: QueryScope, split: Split, options: RowOptions
) -> Target:
    query, value_type = evaluator.query, evaluator.infer_type(evaluator.query.target)
    if value_type == "time":
        raise query.make_error("a date cannot be the target.", query.target.position)
    values = evaluator.evaluate(query.target, scope)
    if values.dtype == pl.List and (count := values.explode().n_unique()) > MAX_LIST_CLASSES:
        message = f"{count:,} distinct values are too many for labels. Add RANK TOP 10 after it."
        raise query.make_error(message, query.target.position)
    if values.dtype != pl.List and len(distinct := values.filter(~split.test).unique()) == 1:
        message = f"the target is {distinct[0]} for every training and validation example."
        raise query.make_error(f"{message} Check its conditions.", query.target.position)
    task = {"key": "multilabel", "number": "regress"}.get(value_type, "classify")
    if value_type == "number" and getattr(query.target, "function", "") in ("FIRST", "LAST"):
        task = ""  # The numbers may be class codes.
    column = _to_label_column(values, str(query.name), options)
    return fit_targets([column], split, options.task or task or None, np.ones(len(values), bool))[0]


def _add_past_labels(
    evaluator: QueryEvaluator, examples: RowExamples, start_times: np.ndarray
) -> RowExamples:
    if evaluator.query.top:
        return examples
    compute = partial(_compute_past_labels, evaluator, examples.targets[0].label, start_times)
    past_labels = compute(examples.index, examples.time)
    return replace(examples, past_labels=past_labels, compute_past_labels=compute)


def _compute_past_labels(
    evaluator: QueryEvaluator,
    label: LabelEncoder,
    start_times: np.ndarray,
    index: np.ndarray,
    cutoffs: np.ndarray,
) -> dict[str, np.ndarray]:
    """Return the target and its aggregates in the windows that precede each cutoff."""
    query, past_labels = evaluator.query, {}
    expressions = {str(query.name): query.target}
    if isinstance(query.target, QueryCondition):
        for number, aggregate in enumerate(list_aggregates(query.target), 1):
            name = name_expression(aggregate)
            if aggregate.end.amount > 0 and evaluator.infer_type(aggregate) == "number":
                expressions[f"{name}_{number}" if name in expressions else name] = aggregate
    for name, expression in expressions.items():
        is_numeric = evaluator.infer_type(expression) in ("number", "boolean")
        for lag in range(1, PAST_WINDOW_COUNT + 1):
            values = evaluator.evaluate(expression, QueryScope(index, cutoffs, lag))
            columns = {name: values.cast(pl.Float32).to_numpy()} if is_numeric else {}
            columns = columns or _encode_classes(label, values, evaluator.options)
            existed = start_times[index] <= query.horizon.shift(cutoffs, 1 - lag)
            for key, column in columns.items():
                past_labels[f"{key}_lag{lag}"] = np.where(existed, column, np.float32(np.nan))
    return past_labels


def _encode_classes(
    label: LabelEncoder, values: pl.Series, options: ReadOptions
) -> dict[str, np.ndarray]:
    """Return an indicator for each class of `label`, or only the class index if there are many."""
    target = label.transform(_to_label_column(values, label.name, options))
    if label.task == "multilabel":
        columns = dict(zip(label.classes[:MAX_PAST_CLASSES], target.values.T, strict=False))
    elif label.task == "classify" and len(label.classes) <= MAX_PAST_CLASSES:
        columns = {name: target.values == code for code, name in enumerate(label.classes)}
    else:
        columns = {"index": target.values}
    missing = np.where(target.is_labelled, 0, np.nan)
    return {f"{label.name}_{k}": (v + missing).astype(np.float32) for k, v in columns.items()}
