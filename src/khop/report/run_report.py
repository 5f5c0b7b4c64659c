"""A run's HTML report: main results, diagnostics, and the command that reproduces the run."""

import shlex
from typing import Any

from khop.io.table import format_count
from khop.metrics.supervised import LOWER_IS_BETTER
from khop.options.values import format_flag
from khop.report import render_template
from khop.report.report_data import ReportData
from khop.report.sections import BarChart, Chart, Report, Section, TableSection, format_number
from khop.report.summary import MetricComparison, compare_with_baselines, format_ensemble_rows
from khop.tables import Data

SPLIT_NAMES = {"val": "validation", "test": "test"}
MAX_CHARTED_LABELS, MAX_LISTED_LABELS, MIN_INTERVAL_ROWS = 4, 100, 30


def render_run_report(
    task: str, metrics: dict[str, Any], report_data: ReportData, command: str
) -> bytes:
    sections: list[Section] = []
    if task == "embeddings":
        title = f"Embeddings of {metrics['nodes']:,} nodes"
        summary = [f"Trained without labels, with {metrics['options']}."]
    else:
        comparisons = [c for c in compare_with_baselines(metrics) if c.model_scores]
        primary = [c for c in comparisons if c.is_primary][:MAX_CHARTED_LABELS]
        targets = "links" if task == "links" else " and ".join(c.title for c in primary)
        title = f"Predicting {targets or 'labels'}"
        summary = [*metrics.get("warnings", [])]
        summary += [
            line for c in primary for line in _describe_result(c, metrics, len(primary) > 1)
        ]
        sections += map(_build_baseline_chart, primary)
        if len(comparisons) > len(primary):
            rows = [
                (c.title, c.metric, format_number(c.score), format_number(c.best_baseline[1]))
                for c in comparisons[:MAX_LISTED_LABELS]
            ]
            header = ["Label", "Metric", "khop", "Best baseline"]
            sections.append(TableSection("Metrics by label", "", header, rows))
    if curves := report_data.curves:
        caption = "One curve per trial. Higher is better, so error metrics are negated."
        axis_labels = "epoch or round", "validation score"
        sections.append(Chart("Learning curves", caption, curves, *axis_labels))
    sections += report_data.sections
    if members := format_ensemble_rows(metrics):
        caption = "The model's output is the weighted sum of its members' scores."
        sections.append(TableSection("Ensemble", caption, ["Weight", "Member"], members))
    report = Report(title, summary, sections, report_data.description, command)
    return render_template("report.html", report=report).encode()


def format_fit_command(
    subcommand: str, estimator_repr: str, options: dict[str, Any], data: Data
) -> str:
    """Return the command that reproduces a fit, or the Python call if `data` has a data frame."""
    tables = [*data.tables.items(), *(("nodes", table) for table in data.nodes)]
    embedded = [table.node_table for table in data.tables.values()]
    tables = [(role, t) for role, t in tables if not any(t is other for other in embedded)]
    has_frames = not data.database.arguments if data.database else len(data.paths) < len(tables)
    if has_frames:
        return f"khop.{estimator_repr}.fit(data)"
    argv = ["khop", *subcommand.split()]
    files = [("store", data.store.name)] if data.store else [(role, t.name) for role, t in tables]
    files = list(data.database.arguments.items()) if data.database else files
    encoding = [("encoding", data.encoding)] if data.encoding else []
    for name, value in [*files, *encoding, *options.items(), ("out", "again")]:
        if isinstance(value, bool):
            argv.append(format_flag(name if value else f"no_{name}"))
            continue
        if isinstance(value, dict):
            value = [f"{key}={item}" for key, item in value.items()]
        for item in map(str, value if isinstance(value, list) else [value]):
            flag = format_flag(name)
            argv += [f"{flag}={item}"] if item.startswith("-") else [flag, item]
    return shlex.join(argv)


def _describe_result(
    comparison: MetricComparison, metrics: dict[str, Any], include_title: bool
) -> list[str]:
    """Return one paragraph on the model's score, and one that compares the best baseline."""
    split, (baseline, baseline_score) = comparison.split, comparison.best_baseline
    score, row_count = comparison.score, metrics["rows"][split]
    noun = "link" if "ranked" in metrics else "row"
    rows = format_count(row_count, f"{SPLIT_NAMES[split]} {noun}")
    usage = "held out from training" if split == "test" else "also used for model selection"
    result = f"On the {rows}, {usage}, khop's {comparison.metric} is {format_number(score)}"
    result += f" for {comparison.title}" if include_title else ""
    bounds = comparison.test_interval if row_count >= MIN_INTERVAL_ROWS else None
    if bounds and bounds[0] < bounds[1]:
        result += f" (95% confidence interval {' to '.join(map(format_number, bounds))})"
    result += ". This sample is too small to be reliable." if row_count < MIN_INTERVAL_ROWS else "."
    if comparison.is_baseline_better:
        return [f"A baseline wins: {baseline} scores {format_number(baseline_score)}.", result]
    text = f"The best of {len(comparison.baselines)} baselines ({baseline})"
    text += f" scores {format_number(baseline_score)}."
    if baseline_score == score or (bounds and bounds[0] <= baseline_score <= bounds[1]):
        return [result, f"{text} The difference is within sampling error."]
    return [result, f"{text} khop is better beyond sampling error." if bounds else text]


def _build_baseline_chart(comparison: MetricComparison) -> BarChart:
    rows, split = comparison.variants | comparison.baselines, comparison.split
    caption = f"The {comparison.metric} of {comparison.title} on the {SPLIT_NAMES[split]} split. "
    caption += "Lower is better." if comparison.metric in LOWER_IS_BETTER else "Higher is better."
    values = {name: row[split] for name, row in rows.items() if split in row}
    num_highlighted = len(values.keys() & comparison.variants)
    return BarChart("Baseline comparison", caption, values, num_highlighted)
