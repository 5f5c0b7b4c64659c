"""Classification and regression metrics, and their bootstrap confidence intervals.

The values equal those of `sklearn.metrics`, whose import and input validation would add 10% to a
small run's time. Each metric takes `y_true` and `y_pred` of shape [rows, outputs]: class indicators
and probabilities, or regression values. An undefined metric is NaN.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

MetricFunction = Callable[[np.ndarray, np.ndarray], float]

LOWER_IS_BETTER = ("log_loss", "rmse", "mae")
NUM_RESAMPLES, MAX_RESAMPLE_SIZE = 200, 50_000


def _predict_multiclass(probabilities: np.ndarray) -> np.ndarray:
    """Return the one-hot mask of each row's most probable class."""
    return probabilities.argmax(1, keepdims=True) == np.arange(probabilities.shape[1])


def predict_multilabel(probabilities: np.ndarray) -> np.ndarray:
    """Return the mask of each row's most probable class and of all `probabilities` above 0.5."""
    return _predict_multiclass(probabilities) | (probabilities > 0.5)


def _f1_score(
    y_true: np.ndarray, y_pred: np.ndarray, *, predict: Callable, axis: int | None
) -> float:
    """Return the macro-averaged F1 score for `axis=0`, or the micro-averaged one for None."""
    mask = predict(y_pred)
    true_positives, total = np.atleast_1d((y_true * mask).sum(axis), (y_true + mask).sum(axis))
    return np.mean(2 * true_positives[total > 0] / total[total > 0], dtype=float)


def _roc_auc(positives: np.ndarray, negatives: np.ndarray) -> float:
    positives_above = positives.cumsum() - positives / 2
    return (positives_above * negatives).sum() / (positives.sum() * negatives.sum())


def _average_precision(positives: np.ndarray, negatives: np.ndarray) -> float:
    precision = positives.cumsum() / (positives + negatives).cumsum()
    return (precision * positives).sum() / positives.sum()


def _average_curve_area(
    y_true: np.ndarray, y_pred: np.ndarray, *, area: MetricFunction, pos_label: int | None
) -> float:
    """Return the macro average of `area`, or its value for the class `pos_label`.

    `area` takes the counts of positives and of negatives at each threshold, in descending order.
    """
    areas = []
    for column in range(y_true.shape[1]) if pos_label is None else [pos_label]:
        if 0 < y_true[:, column].sum() < len(y_true):
            threshold_index = np.unique(-y_pred[:, column], return_inverse=True)[1]
            positives = np.bincount(threshold_index, y_true[:, column])
            areas.append(area(positives, np.bincount(threshold_index) - positives))
    return float(np.mean(areas)) if areas else np.nan


def _log_loss(likelihoods: np.ndarray) -> float:
    return -np.log(likelihoods.clip(1e-7)).mean(dtype=float)


def _r2_score(y_true: np.ndarray, y_pred: np.ndarray) -> float:
    return 1 - np.square(y_true - y_pred).mean() / y_true.var() if y_true.var() else np.nan


def get_metric_functions(task: str, class_prior: list[float]) -> dict[str, MetricFunction]:
    """Return the metric functions of `task` by name. The first is the default metric.

    In binary classification, the positive class is the rarer one under `class_prior`.
    """
    if task == "regress":
        return {
            "rmse": lambda y_true, y_pred: np.sqrt(np.square(y_true - y_pred).mean()),
            "mae": lambda y_true, y_pred: np.abs(y_true - y_pred).mean(),
            "r2": _r2_score,
        }
    is_binary = task == "classify" and len(class_prior) == 2
    pos_label = int(class_prior[1] <= class_prior[0]) if is_binary else None
    curve_area = partial(_average_curve_area, pos_label=pos_label)
    score_metrics: dict[str, MetricFunction] = {
        "roc_auc": partial(curve_area, area=_roc_auc),
        "average_precision": partial(curve_area, area=_average_precision),
    }
    if task == "multilabel":
        return dict(reversed(score_metrics.items())) | {
            "micro_f1": partial(_f1_score, predict=predict_multilabel, axis=None),
            "macro_f1": partial(_f1_score, predict=predict_multilabel, axis=0),
            "log_loss": lambda y_true, y_pred: _log_loss(np.where(y_true, y_pred, 1 - y_pred)),
        }
    class_metrics: dict[str, MetricFunction] = {
        "accuracy": lambda y_true, y_pred: y_true[_predict_multiclass(y_pred)].mean(dtype=float),
        "macro_f1": partial(_f1_score, predict=_predict_multiclass, axis=0),
    }
    return (score_metrics | class_metrics if is_binary else class_metrics | score_metrics) | {
        "log_loss": lambda y_true, y_pred: _log_loss((y_true * y_pred).sum(1))
    }


def compute_bootstrap_interval(
    metric: MetricFunction, y_true: np.ndarray, y_pred: np.ndarray, seed: int
) -> list[float]:
    """Return the 95% percentile bootstrap interval of `metric`, or [] if it is undefined.

    Above MAX_RESAMPLE_SIZE rows this is the m-out-of-n bootstrap, rescaled by sqrt(m / n).
    """
    rng, size = np.random.default_rng(seed), min(len(y_true), MAX_RESAMPLE_SIZE)
    resamples = (rng.integers(len(y_true), size=size) for _ in range(NUM_RESAMPLES))
    values = np.array([metric(y_true[rows], y_pred[rows]) for rows in resamples])
    values = values[np.isfinite(values)]
    if size < len(y_true) and len(values):
        values = metric(y_true, y_pred) + (values - values.mean()) * (size / len(y_true)) ** 0.5
    return np.quantile(values, [0.025, 0.975]).tolist() if len(values) else []
