"""A plain-text summary of a run's metrics."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from khop.io.table import quote_value
from khop.metrics.supervised import LOWER_IS_BETTER
from khop.report.sections import format_number

MAX_SEPARATE_LABELS = 3
SPLITS = "val", "test"
BASELINE_NAMES = {
    "constant": "constant prediction",
    "no_graph": "MLP without the graph",
    "label_propagation": "label propagation",
    "neighbour_vote": "label propagation, one hop",
    "boosting": "gradient boosting",
    "own_table": "own table only",
    "without_labels": "boosting without labels",
    "past_labels": "past labels only",
    "aggregates": "boosting on aggregates",
    "fingerprints": "forest on fingerprints",
    "no_edges": "forest without edges",
    "common_neighbours": "common neighbours",
    "resource_allocation": "resource allocation",
    "walks": "3-hop path count",
    "popularity": "popularity",
    "recent_popularity": "recent popularity",
    "repeats": "repeats, then popularity",
    "ranker": "boosted ranker",
    "recent_walks": "recent resource allocation",
    "feature_similarity": "feature similarity",
}
VARIANT_NAMES = {"without_labels": "without label inputs", "known_sources": "known sources"}


@dataclass(frozen=True)
class MetricComparison:
    """The scores of the model and the baselines for one label, or averaged over labels.

    `variants` and `baselines` map a display name to the metric's value on each split. The first
    variant is the model itself. A better baseline causes a warning only if `is_primary`.
    """

    title: str
    metric: str
    variants: dict[str, dict[str, float]]
    baselines: dict[str, dict[str, float]]
    test_interval: list[float] | None
    is_primary: bool

    @property
    def model_scores(self) -> dict[str, float]:
        return next(iter(self.variants.values()))

    @property
    def split(self) -> str:
        """The test split if the metric is defined on it, else the validation split."""
        return list(self.model_scores)[-1]

    @property
    def score(self) -> float:
        return self.model_scores[self.split]

    @property
    def best_baseline(self) -> tuple[str, float]:
        """The name and score of the best baseline on `split`."""
        scores = {name: row[self.split] for name, row in self.baselines.items()}
        select = min if self.metric in LOWER_IS_BETTER else max
        return select(scores.items(), key=lambda item: item[1])

    @property
    def is_baseline_better(self) -> bool:
        difference = self.best_baseline[1] - self.score
        return difference < 0 if self.metric in LOWER_IS_BETTER else difference > 0


def compare_with_baselines(metrics: dict[str, Any]) -> Iterator[MetricComparison]:
    # Many labels with one metric are averaged, since a baseline may be better on one by chance.
    metric_by_label = metrics["chosen_by"]
    label_count, (metric, *other_metrics) = len(metric_by_label), set(metric_by_label.values())
    groups = {quote_value(label): [label] for label in metric_by_label}
    is_averaged = label_count > MAX_SEPARATE_LABELS and not other_metrics
    if is_averaged := is_averaged and metric not in LOWER_IS_BETTER:
        groups[f"mean of {label_count} labels"] = list(metric_by_label)
    for title, labels in groups.items():
        metric = metric_by_label[labels[0]]
        get_scores = partial(_get_scores, labels=labels if label_count > 1 else None, metric=metric)
        model_scores = get_scores(metrics)
        variants = {f"khop ({metrics['model']})": model_scores}
        for key, name in VARIANT_NAMES.items():
            if key in metrics and (scores := get_scores(metrics[key])) != model_scores:
                variants[f"khop, {name}"] = scores
        baselines = {BASELINE_NAMES[k]: get_scores(v) for k, v in metrics["baselines"].items()}
        intervals = get_scores(metrics, keys=["test_interval"]) if len(labels) == 1 else {}
        interval = intervals.get("test_interval")
        is_primary = len(labels) > 1 or not is_averaged
        yield MetricComparison(title, metric, variants, baselines, interval, is_primary)


def format_ensemble_rows(metrics: dict[str, Any]) -> list[tuple[str, str]]:
    """Return the weight and description of each ensemble member whose weight is not zero."""
    members = (member for member in metrics.get("blend", []) if member["weight"])
    return [(f"{m['weight']:.2f}", m["options"] or BASELINE_NAMES[m["kind"]]) for m in members]


def format_summary(metrics: dict[str, Any], row_noun: str = "Labelled rows") -> str:
    """Format `metrics` as warnings about better baselines, a table per label and the ensemble."""
    warnings, tables = [f"{warning}\n" for warning in metrics.get("warnings", [])], []
    for comparison in compare_with_baselines(metrics):
        title, metric, scores = comparison.title, comparison.metric, comparison.model_scores
        if scores and comparison.is_primary and comparison.is_baseline_better:
            (name, baseline_score), split = comparison.best_baseline, comparison.split
            result = f"{format_number(baseline_score)}, against {format_number(scores[split])}"
            warnings.append(f"A baseline wins on {title}: {name} has {split} {metric} {result}.\n")
        lines = [f"{title + ', by ' + metric:<30}" + "".join(f"{split:>10}" for split in scores)]
        for name, row in (comparison.variants | comparison.baselines).items():
            values = (format_number(row[split]) if split in row else "" for split in scores)
            lines.append(f"  {name:<28}" + "".join(f"{value:>10}" for value in values))
        if bounds := comparison.test_interval:
            lines[1] += f"   95% interval {' to '.join(map(format_number, bounds))}"
        if splits := " and ".join(s for s in SPLITS if metrics["rows"][s] and s not in scores):
            lines.append(f"  {metric} is undefined on the {splits} split: too few distinct labels.")
        tables += [*lines, ""]
    counts = ", ".join(f"{count:,} {split}" for split, count in metrics["rows"].items())
    members = [f"  {weight} × {member}" for weight, member in format_ensemble_rows(metrics)]
    members = members or ["  constant prediction (no model was better on validation data)"]
    return "\n".join([*warnings, *tables, f"{row_noun}: {counts}. Ensemble:", *members])


def _get_scores(
    results: dict[str, Any], labels: list[str] | None, metric: str, keys: Sequence[str] = SPLITS
) -> dict[str, Any]:
    """Return `metric` for each of `keys`, averaged over the `labels` for which it is defined."""
    scores = {}
    for key in keys:
        result = results.get(key, {})
        entries = [result] if labels is None else [result.get(label, {}) for label in labels]
        if values := [entry[metric] for entry in entries if metric in entry]:
            scores[key] = np.mean(values, axis=0).tolist()
    return scores
