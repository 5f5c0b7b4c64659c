"""Examples whose labels are given, in a label table or in a column of the entity table."""

from dataclasses import replace

import numpy as np
import polars as pl

from khop.data.dataset import Examples
from khop.data.duplicates import group_duplicate_rows
from khop.data.rows.entities import (
    EntityTable,
    append_cutoffs,
    format_time,
    parse_cutoffs,
    parse_label_delay,
    resolve_cutoff,
    resolve_forecast_cutoff,
)
from khop.data.rows.label_roles import LabelRoles
from khop.data.rows.problem import RowExamples, RowProblem
from khop.data.rows.splits import split_by_time
from khop.data.splits import choose_split
from khop.errors import OptionError
from khop.io.table import NO_ROWS_MESSAGE, Table, format_count, format_values
from khop.options.rows import RowOptions
from khop.options.tables import ReadOptions
from khop.preprocessing.column import Column, iter_columns, read_column
from khop.preprocessing.features import TableEncoder
from khop.preprocessing.labels import LabelEncoder, Split, Target
from khop.tables.columns import find_required_column, list_data_columns
from khop.tables.database.linking import LinkedDatabase


def fit_labelled_examples(
    database: LinkedDatabase, labels: Table | None, options: RowOptions
) -> tuple[RowProblem, RowExamples]:
    if labels is None:
        roles = LabelRoles.from_entity_table(database, options)
    else:
        roles = LabelRoles.from_label_table(database, labels, options)
    problem = _define_problem(database, roles, options)
    entities = EntityTable(database, problem.table, tuple(problem.excluded_columns))
    table = labels or entities.linked.table
    examples = _list_examples(entities, problem, labels, roles, options.at, options)
    database.notes.extend(_describe_cutoffs(entities, problem, examples, options.at))

    columns = [read_column(table, name, options) for name in roles.labels]
    predefined = _read_split(table, roles, options)
    is_usable = _find_usable_rows(entities, problem, examples, options)
    targets = fit_targets(columns, predefined, options.task, is_usable)
    examples = replace(examples, targets=targets, split=predefined)
    if labels is not None and not problem.is_forecast:
        _check_one_label_per_entity(labels, examples)
    split = _split_examples(entities, problem, examples, options)
    if predefined is None:  # The test rows are known only now.
        columns = [read_column(table, name, options) for name in roles.labels]
        targets = fit_targets(columns, split, options.task, is_usable)
    for column, target in zip(columns, targets, strict=True):
        target.label.check_multiple_classes(table)
        database.notes.extend(dict.fromkeys(column.notes))
    examples = replace(examples, targets=targets, split=split)
    return problem, replace(examples, known_labels=_select_known(problem, examples, split.train))


def load_labelled_examples(
    problem: RowProblem,
    label_encoders: list[LabelEncoder],
    database: LinkedDatabase,
    labels: Table | None,
    at: object,
    options: ReadOptions,
) -> RowExamples:
    """Return the rows of `labels`, or else all entities that exist at the time `at`.

    With both, and a time column in `labels`, that table only supplies the known labels.
    """
    entities, names = EntityTable(database, problem.table), [e.name for e in label_encoders]
    has_own_labels = not problem.key_columns and not problem.query

    def read_examples(source: Table | None) -> tuple[RowExamples, LabelRoles]:
        table = source or entities.linked.table
        roles = LabelRoles.from_problem(problem, names, table)
        if source is not None:
            roles = roles.resolve_keys(database, problem, source)
        elif not has_own_labels:
            roles = LabelRoles(problem.table, [], None, None)
        elif problem.time_column:
            roles = replace(roles, time=find_required_column([table], problem.time_column))
        examples = _list_examples(entities, problem, source, roles, at, options)
        found = [table.find_column(name) if roles.labels else None for name in names]
        columns = [read_column(table, name, options) for name in found]
        targets = [e.transform(c) for e, c in zip(label_encoders, columns, strict=True)]
        split = _read_split(table, roles, options)
        return replace(examples, targets=targets, split=split), roles

    examples, roles = read_examples(labels)
    # A label column of the entity table is known for all rows, whichever of them are predicted.
    history = read_examples(None)[0] if labels is not None and has_own_labels else examples
    split = history.split
    mask = ~(split.val | split.test) if split else np.ones(len(history.index), bool)
    known_labels = _select_known(problem, history, mask)
    if known_labels is not None and not known_labels.is_labelled.any():
        database.notes.append(
            "No known label was given, so only the models without label inputs are used. "
            + ("Pass labels with --labels." if problem.key_columns else "Keep the label column.")
        )
    if labels is not None and (at is None or not roles.time or has_own_labels):
        return replace(examples, known_labels=known_labels)
    if labels is not None:
        examples, _ = read_examples(None)
    if at is not None or not has_own_labels:
        cutoff = examples.time[0] if at is None else resolve_cutoff(database, at, options)
        examples = examples.select(entities.list_existing_rows(cutoff))
    return replace(examples, known_labels=known_labels)


def fit_targets(
    columns: list[Column], split: Split | None, task: str | None, mask: np.ndarray
) -> list[Target]:
    """Fit an encoder to each of `columns` without its test rows, and encode the rows in `mask`."""
    targets = []
    for column in columns:
        sample = split.drop_test_rows(column) if split else column
        target = LabelEncoder.fit(sample, task).transform(column)
        column.notes += sample.notes if split else []
        targets.append(replace(target, is_labelled=target.is_labelled & mask))
    return targets


def _define_problem(database: LinkedDatabase, roles: LabelRoles, options: RowOptions) -> RowProblem:
    linked = database.tables[roles.table]
    if roles.time and options.at is not None:
        raise OptionError(f"The cutoffs are in column {roles.time!r}, so --at cannot set them.")
    has_own_times = not roles.keys and linked.time is not None and options.at is None
    is_forecast = bool(roles.time) or has_own_times
    delay = parse_label_delay(options.label_delay)
    if delay and not is_forecast:
        raise OptionError("--label-delay needs a cutoff for each example. Name them with --time.")
    # A label table may have been exported from the entity table, which then has its columns.
    copies = map(linked.table.find_column, filter(None, [*roles.labels, roles.split]))
    structural = {*linked.schema.key_columns, linked.schema.time_column}
    excluded = [name for name in copies if name and name not in structural]
    if roles.keys and excluded:
        names = format_values(excluded)
        database.notes.append(f"{roles.table}: ignored {names}, since the label table has it too.")
    return RowProblem(
        roles.table,
        is_forecast,
        label_delay=delay,
        excluded_columns=excluded,
        key_columns=roles.keys,
        time_column=roles.time,
        split_column=roles.split,
    )


def _read_split(table: Table, roles: LabelRoles, options: ReadOptions) -> Split | None:
    return Split.from_column(read_column(table, roles.split, options)) if roles.split else None


def _list_examples(
    entities: EntityTable,
    problem: RowProblem,
    labels: Table | None,
    roles: LabelRoles,
    at: object,
    options: ReadOptions,
) -> RowExamples:
    """Return an example without labels for each row of `labels`, or else of `entities`."""
    database, table = entities.database, labels or entities.linked.table
    if not table.frame.height:
        raise table.make_error(NO_ROWS_MESSAGE)
    index = np.arange(len(entities))
    if labels is not None:
        index = database.find_rows(problem.table, labels, roles.keys).astype(np.int64)
        message = f"is not a key of table {problem.table!r}. Remove the row, or add the entity."
        read_column(labels, roles.keys[0], options).reject_rows(index < 0, message)
    if labels is not None and roles.time:
        time = parse_cutoffs(database, column := read_column(labels, roles.time, options))
        column.reject_rows(~np.isfinite(time), "is not a time. Every example needs a cutoff.")
    elif problem.is_forecast and not problem.key_columns and not problem.query:
        time = _get_own_times(entities, problem, options)[index]
        time = np.where(np.isfinite(time), time, resolve_cutoff(database, at, options))
    else:
        resolve = resolve_forecast_cutoff if problem.is_forecast else resolve_cutoff
        time = np.full(len(index), resolve(database, at, options))

    if labels is None:
        keys = entities.get_keys(index)
    else:
        keys = pl.DataFrame([labels.frame[name] for name in [*roles.keys, roles.time] if name])
    if problem.is_forecast and not (labels is not None and roles.time):
        keys = append_cutoffs(keys, time, problem.time_column)
    return RowExamples(level="node", targets=[], split=None, index=index, time=time, keys=keys)


def _get_own_times(entities: EntityTable, problem: RowProblem, options: ReadOptions) -> np.ndarray:
    table = entities.linked.table
    if problem.time_column:
        name = find_required_column([table], problem.time_column)
        return parse_cutoffs(entities.database, read_column(table, name, options))
    if entities.linked.time is None:
        raise table.make_error("its rows had times in training, and now have none.")
    return entities.linked.time


def _find_usable_rows(
    entities: EntityTable, problem: RowProblem, examples: RowExamples, options: ReadOptions
) -> np.ndarray:
    """Return which examples may be trained on: a label column's rows must exist at the cutoff."""
    is_usable, own_time = np.ones(len(examples.index), bool), entities.linked.time
    if problem.key_columns:
        return is_usable
    if problem.is_forecast:
        is_usable, cause = np.isfinite(_get_own_times(entities, problem, options)), "with no time"
    elif own_time is not None:
        is_usable, cause = np.zeros_like(is_usable), "that did not exist at the cutoff"
        is_usable[entities.list_existing_rows(examples.time[0])] = True
    if not is_usable.all():
        rows = format_count((~is_usable).sum(), "row")
        entities.database.notes.append(f"{problem.table}: ignored the labels of {rows} {cause}.")
    return is_usable


def _describe_cutoffs(
    entities: EntityTable, problem: RowProblem, examples: RowExamples, at: object
) -> list[str]:
    if problem.is_forecast and not problem.key_columns:
        return [
            f"Each row of {problem.table} is predicted as of its own time, from earlier rows. "
            "To predict all rows as of one time, pass --at TIME."
        ]
    tables = entities.database.tables.values()
    if problem.is_forecast or at is not None or all(linked.time is None for linked in tables):
        return []
    return [
        f"All predictions use the database up to {format_time(examples.time[0])}. If the labels "
        "describe a period, pass its start with --at, so that its events are not inputs."
    ]


def _check_one_label_per_entity(labels: Table, examples: RowExamples) -> None:
    for target in examples.targets:
        rows = np.flatnonzero(target.is_labelled)
        _, first, group = np.unique(examples.index[rows], return_index=True, return_inverse=True)
        differs = target.values[rows] != target.values[rows[first[group]]]
        for row in rows[differs.reshape(len(rows), -1).any(1)][:1]:
            raise labels.make_error(
                "an earlier row gives this entity another label. If labels change over time, "
                "name the cutoffs with --time. For several labels, write a|b in one row.",
                target.label.name,
                row,
            )


def _split_examples(
    entities: EntityTable, problem: RowProblem, examples: RowExamples, options: RowOptions
) -> Split:
    keys, predefined = entities.hashes[examples.index], examples.split
    if problem.is_forecast:
        return split_by_time(examples, keys, problem.label_delay or 0, options.seed)
    if not (predefined and (predefined.val & examples.is_labelled).any()):
        table, schema = entities.linked.table, entities.linked.schema
        names = list_data_columns(table, *schema.key_columns, *problem.excluded_columns)
        table = table if not problem.key_columns else table.take(examples.index)
        columns = iter_columns(table, names, options)
        encoder, features = TableEncoder.fit_transform(columns, {}, len(keys), [])
        keys = group_duplicate_rows(keys, features, encoder, examples)
    return choose_split(examples, keys, options.seed)


def _select_known(problem: RowProblem, examples: RowExamples, mask: np.ndarray) -> Examples | None:
    """Return the labels in `mask`, or for a forecast all labels, with the times they are known."""
    time = None
    if problem.is_forecast:
        if problem.query or not problem.label_delay:
            return None
        mask, time = np.ones(len(mask), bool), examples.time + problem.label_delay
    targets = []
    for target in examples.targets:
        is_known_class = target.values >= 0 if target.label.task == "classify" else True
        targets.append(replace(target, is_labelled=target.is_labelled & is_known_class & mask))
    rows = np.flatnonzero(np.any([target.is_labelled for target in targets], axis=0))
    time = None if time is None else time[rows]
    return Examples("node", [target[rows] for target in targets], None, examples.index[rows], time)
