"""The description of a database task, and the sections of its report."""

from collections import defaultdict
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from khop.data.dataset import Dataset
from khop.data.inspection import describe_label
from khop.data.rows.entities import format_time
from khop.data.rows.examples import RowExamples, RowProblem
from khop.explain.row_importance import Importance, compute_importance
from khop.io.table import format_count, format_values, quote_value
from khop.model_selection.evaluator import Evaluator
from khop.models.rows.trees import RowTrees
from khop.preprocessing.dates import DAY
from khop.report.diagnostics import MAX_BARS, MIN_BIN_ROWS, plot_diagnostics
from khop.report.schema_diagram import plot_schema
from khop.report.sections import BarChart, Section

if TYPE_CHECKING:
    from khop.tasks.rows.task import RowTask

MAX_DESCRIBED_TABLES, MAX_NOTES, MAX_PERIODS = 12, 12, 6
IMPORTANCE_HEADINGS = {
    "tables": (
        "Table importance",
        "How much the boosted trees' validation scores change when the aggregates of a table are "
        "permuted, as a fraction of the total.",
    ),
    "columns": ("Column importance", "The same for the aggregates of each column."),
    "aggregates": (
        "Aggregate importance",
        "The same for each aggregate. ← leads to the rows that refer to a row, and → to the row "
        "that it refers to.",
    ),
}


def describe_row_dataset(dataset: Dataset, problem: RowProblem) -> list[str]:
    """Return the summary lines and notes that are logged before a fit."""
    examples, notes = dataset.examples, [f"Note: {note}" for note in dataset.notes]
    assert isinstance(examples, RowExamples)
    if len(notes) > MAX_NOTES + 1:
        # The task's notes follow those of the tables, and are kept.
        half, count = MAX_NOTES // 2, len(notes) - MAX_NOTES
        notes[half:-half] = [f"({count} more notes: see `khop inspect --database`)"]
    dropped = defaultdict(list)
    for table, schema in dataset.schema.node_types.items():
        for column, reason in schema.encoder.dropped_columns.items():
            dropped[reason].append(f"{table}.{column}")
    return [
        *_describe_tables(dataset, problem.table),
        *(f"Dropped, {reason}: {format_values(names)}" for reason, names in dropped.items()),
        *_describe_task(examples, problem),
        *notes,
    ]


def _describe_tables(dataset: Dataset, entity: str) -> list[str]:
    assert dataset.schema.database
    nodes, keys = dataset.graph.node_types, dataset.graph.edge_types
    counts = {"table": len(nodes), "row": sum(map(len, nodes.values())), "foreign key": len(keys)}
    lines = [f"Database: {', '.join(format_count(n, noun) for noun, n in counts.items())}"]
    children = {child for child, _, parent in keys if parent == entity}
    names = sorted(nodes, key=lambda n: (n != entity, n not in children, -len(nodes[n]), n))
    for name in names[:MAX_DESCRIBED_TABLES]:
        schema = dataset.schema.database.tables[name]
        items = [format_count(len(nodes[name]), "row")]
        items += [f"key {quote_value('+'.join(schema.primary_key))}"] * bool(schema.primary_key)
        time = "no time" if nodes[name].time is None else "time of its parents"
        items.append(f"time {quote_value(schema.time_column)}" if schema.time_column else time)
        parents = list(dict.fromkeys(parent for child, _, parent in keys if child == name))
        items += [f"refers to {format_values(parents, 4)}"] * bool(parents)
        lines.append(f"Table {quote_value(name)}: {', '.join(items)}")
    others = names[MAX_DESCRIBED_TABLES:]
    return lines + [f"Other tables: {format_values(others)}"] * bool(others)


def _describe_task(examples: RowExamples, problem: RowProblem) -> list[str]:
    split = examples.split
    assert split
    verb = "forecast" if problem.is_forecast else "predict"
    task = f"Task: {verb} for each row of {quote_value(problem.table)}"
    if delay := problem.label_delay:
        task += f"; a label is known {delay / DAY:.4g} days after its cutoff"
    lines = [task, *(describe_label(target, split, 3) for target in examples.targets[:MAX_BARS])]
    if not problem.is_forecast:
        sizes = (f"{size:,} {name}" for name, size in split.count_rows().items())
        return [*lines, f"Split: {', '.join(sizes)}"]
    for name, size in split.count_rows().items():
        if len(cutoffs := np.unique(examples.time[getattr(split, name)])):
            line = f"{format_count(size, 'example')} at {format_count(len(cutoffs), 'cutoff')}"
            labels = f"; labels until {format_time(cutoffs[-1] + delay)}" if delay else ""
            lines.append(f"Split {name}: {line}, {_format_period(cutoffs)}{labels}")
    return lines


def _format_period(times: np.ndarray) -> str:
    """Format the range of `times`, with times of day only if it is short."""
    width = 10 if np.ptp(times) > 30 * DAY else None
    return " to ".join(dict.fromkeys(format_time(t)[:width] for t in (times.min(), times.max())))


def rank_inputs(task: "RowTask", trees: RowTrees | None, rows: np.ndarray) -> Importance:
    """Return the importance to `trees`, which read all aggregates, on the examples `rows`."""
    if trees is None or not len(rows):
        return {}
    schemas = task.dataset.schema.node_types
    names = task.features.aggregator.list_names(schemas, task.label_inputs, task.examples)
    return compute_importance(lambda x: trees.predict(x, task.heads), task.inputs, rows, names)


def create_sections(task: "RowTask", scores: Tensor, importance: Importance) -> list[Section]:
    rankings = [
        BarChart(*IMPORTANCE_HEADINGS[key], dict(islice(values.items(), MAX_BARS)))
        for key, values in importance.items()
        if values
    ]
    by_cutoff = _plot_by_cutoff(task.val, task.test, scores, task.examples.time)
    return [
        *([by_cutoff] if task.problem.is_forecast and len(by_cutoff.values) > 1 else []),
        *plot_diagnostics(task.val, task.test, scores, "child rows", _count_children(task)),
        *rankings,
        plot_schema(task.dataset, task.problem.table),
    ]


def _count_children(task: "RowTask") -> np.ndarray:
    """Return the number of rows that refer to each example's row at its cutoff."""
    index, time, counts = task.inputs.index, task.inputs.time, np.zeros(len(task.inputs), int)
    for (_, _, parent), edges in task.dataset.graph.edge_types.items():
        if parent == task.problem.table:
            ranges = edges.directions[0].get_edge_ranges(index, time)
            counts += ranges.stops - ranges.starts
    return counts


def _plot_by_cutoff(val: Evaluator, test: Evaluator, scores: Tensor, time: np.ndarray) -> BarChart:
    """Plot the first label's metric for consecutive periods with similar numbers of examples."""
    values = {}
    for name, split in ("test", test), ("val", val):
        if not split.label_masks[0].any():
            continue
        head, metric, y_true, y_pred = next(split.iterate_predictions(scores))
        cutoffs = time[split.rows.numpy()[split.label_masks[0]]]
        count = np.clip(len(cutoffs) // (5 * MIN_BIN_ROWS), 1, MAX_PERIODS)
        periods = np.sort(cutoffs).searchsorted(cutoffs) * count // len(cutoffs)
        for mask in (periods == period for period in np.unique(periods)[::-1]):
            if np.isfinite(value := head.metric_functions[metric](y_true[mask], y_pred[mask])):
                values[f"{_format_period(cutoffs[mask])} ({mask.sum():,} {name})"] = float(value)
    caption = f"The {val.metrics[0]} by period, latest first. Test periods are highlighted."
    test_count = sum(name.endswith("test)") for name in values)
    return BarChart("Score by cutoff", caption, values, test_count)
