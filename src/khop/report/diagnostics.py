"""Report sections that analyse a model's errors on held-out rows."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from khop.io.table import quote_value
from khop.metrics.supervised import get_metric_functions
from khop.model_selection.evaluator import Evaluator
from khop.models.heads import Head
from khop.report.sections import BarChart, Chart, Heatmap, Section, Series

MAX_CLASSES, MAX_POINTS, MAX_BARS, NUM_BINS, MIN_BIN_ROWS = 9, 1500, 12, 10, 10
OTHER_CLASSES = "(others)"


def plot_diagnostics(
    val: Evaluator, test: Evaluator, scores: Tensor, size_name: str, sizes: np.ndarray
) -> list[Section]:
    """Plot the first label's errors. `sizes` is each example's number of `size_name`."""
    split, split_name = (test, "test") if test.label_masks[0].any() else (val, "validation")
    head, metric, y_true, y_pred = next(split.iterate_predictions(scores))
    subject = f"the {split_name} rows"
    subject += f" of {quote_value(head.label.name)}" if len(split.heads) > 1 else ""
    scorer = get_metric_functions(head.label.task, head.mean)[metric]
    sizes = sizes[split.rows.numpy()[split.label_masks[0]]]
    plots = {"classify": _plot_confusion, "regress": _plot_residuals, "multilabel": _plot_by_class}
    caption = f"{metric} on {subject}"
    return [
        plots[head.label.task](head, y_true, y_pred, subject),
        _plot_calibration(head, y_true, y_pred, subject),
        plot_by_size(size_name, sizes, lambda rows: scorer(y_true[rows], y_pred[rows]), caption),
    ]


def plot_by_size(
    size_name: str, sizes: np.ndarray, compute_metric: Callable[[np.ndarray], float], subject: str
) -> BarChart:
    """Plot `compute_metric` for power-of-two bins of `sizes`, merging bins with few rows."""
    bins, values, mask = np.ceil(np.log2(sizes + 1)), {}, np.zeros(len(sizes), bool)
    for index in np.unique(bins):
        mask |= bins == index
        remaining = np.count_nonzero(bins > index)
        if not remaining or min(mask.sum(), remaining) >= MIN_BIN_ROWS:
            bounds = " to ".join(f"{x:,}" for x in sorted({sizes[mask].min(), sizes[mask].max()}))
            if np.isfinite(value := compute_metric(mask)):
                values[f"{bounds} ({mask.sum():,} rows)"] = value
            mask[:] = False
    return BarChart(f"Score by number of {size_name}", f"The {subject}.", values)


def plot_embeddings(vectors: Tensor, groups: Sequence[str] | None, subject: str) -> Chart:
    centered = vectors.cpu().double().nan_to_num(0, 0, 0)
    centered = torch.nn.functional.pad(centered - centered.mean(0), (0, 1))
    x, y = (centered @ torch.linalg.eigh(centered.T @ centered).eigenvectors[:, [-1, -2]]).T.numpy()
    names = np.array([""] * len(x) if groups is None else groups, dtype=object)
    unique, counts = np.unique(names, return_counts=True)
    names[~np.isin(names, unique[np.argsort(-counts, kind="stable")[:MAX_CLASSES]])] = OTHER_CLASSES
    legend = sorted(set(names), key=lambda name: (name == OTHER_CLASSES, name))
    series = [Series(name, x[names == name], y[names == name]) for name in legend]
    caption = f"{len(x):,} {subject} on the first two principal components of their embeddings."
    return Chart("Embeddings (PCA)", caption, series)


def get_label_groups(split: Evaluator) -> list[str]:
    """Return each row's class for the first label, or its tercile if that label is numeric."""
    head, is_known = split.heads[0], split.label_masks[0]
    values = split.labels.values[:, : len(head.mean)].numpy()
    if head.is_regression:
        terciles = np.quantile(values[is_known], [1 / 3, 2 / 3]) if is_known.any() else [0, 0]
        names = ["low tercile", "middle tercile", "high tercile"]
        indices = np.searchsorted(terciles, values[:, 0])
    else:
        names, indices = head.label.classes, values.argmax(1)
    return np.where(is_known, np.array(names, dtype=object)[indices], "(unknown)").tolist()


def _plot_confusion(head: Head, y_true: np.ndarray, y_pred: np.ndarray, subject: str) -> Section:
    top_classes = np.sort(np.argsort(-y_true.sum(0), kind="stable")[:MAX_CLASSES])
    indices = np.full(y_true.shape[1], len(top_classes))
    indices[top_classes] = np.arange(len(top_classes))
    rows = np.where(y_true.any(1), indices[y_true.argmax(1)], len(top_classes))
    size = max(indices.max(), rows.max()) + 1
    counts = np.bincount(rows * size + indices[y_pred.argmax(1)], minlength=size**2)
    names = [*(head.label.classes[index] for index in top_classes), OTHER_CLASSES][:size]
    caption = f"Counts of {subject}. Rows are true classes, and columns are predicted classes."
    return Heatmap("Confusion matrix", caption, names, counts.reshape(size, size))


def _plot_by_class(head: Head, y_true: np.ndarray, y_pred: np.ndarray, subject: str) -> Section:
    scorer = get_metric_functions("multilabel", [])["average_precision"]
    top_classes = np.argsort(-y_true.sum(0), kind="stable")[:MAX_BARS]
    values = {head.label.classes[k]: scorer(y_true[:, [k]], y_pred[:, [k]]) for k in top_classes}
    values = {name: value for name, value in values.items() if np.isfinite(value)}
    caption = f"The most frequent classes, on {subject}."
    return BarChart("Average precision by class", caption, values)


def _plot_residuals(head: Head, y_true: np.ndarray, y_pred: np.ndarray, subject: str) -> Section:
    x, y = (values[:: 1 + len(y_true) // MAX_POINTS, 0] for values in (y_pred, y_true - y_pred))
    series = [Series("", x, y), Series("", [x.min(), x.max()], [0, 0], "guide")]
    caption = f"For {subject}. Unbiased residuals are centred on 0 for every predicted value."
    return Chart("Residuals", caption, series, "predicted", "true minus predicted")


def _plot_calibration(head: Head, y_true: np.ndarray, y_pred: np.ndarray, subject: str) -> Section:
    axes = "predicted probability", "observed frequency"
    if head.is_regression:
        axes = "mean prediction", "mean true value"
    elif head.label.task == "classify":
        columns = y_pred.argmax(1) if len(head.mean) > 2 else np.argmin(head.mean)
        y_true, y_pred = (values[np.arange(len(values)), columns] for values in (y_true, y_pred))
    order = y_pred.ravel().argsort(kind="stable")
    bins = np.array_split(order, np.clip(len(order) // MIN_BIN_ROWS, 1, NUM_BINS))
    x, y = ([values.ravel()[rows].mean() for rows in bins] for values in (y_pred, y_true))
    limits = [min(x + y), max(x + y)]
    series = [Series("", x, y, "marked"), Series("", limits, limits, "guide")]
    caption = f"Equal-sized bins of {subject}. The dashed line is perfect calibration."
    return Chart("Calibration", caption, series, *axes)
