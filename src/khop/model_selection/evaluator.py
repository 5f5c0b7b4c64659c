"""The metrics of a model's scores on the validation or the test rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from khop.errors import OptionError
from khop.metrics.supervised import LOWER_IS_BETTER, compute_bootstrap_interval
from khop.models.heads import Head, Heads, to_label_matrix
from khop.models.link_functions import LogLink
from khop.preprocessing.labels import Target


def select_metrics(heads: Heads, metric: str | None) -> list[str]:
    """Return each label's selection metric: `metric` if it applies, else the default."""
    choices = [list(head.metric_functions) for head in heads]
    if metric and not any(metric in names for names in choices):
        raise OptionError(
            f"--metric {metric} does not apply to the label {heads[0].label.name!r}. "
            f"Choose {', '.join(choices[0])}."
        )
    return [metric if metric and metric in names else names[0] for names in choices]


class Evaluator:
    """Evaluates one held-out split. All methods but `compute_loss` take every example's scores."""

    def __init__(
        self, heads: Heads, targets: list[Target], mask: np.ndarray, metrics: list[str]
    ) -> None:
        self.heads, self.metrics, self._all_targets = heads, metrics, targets
        self.rows = torch.from_numpy(np.flatnonzero(mask))
        targets = [target[mask] for target in targets]
        self.labels = heads.encode(targets, mask[mask])
        self.label_masks = [target.is_labelled for target in targets]
        self.targets = [target[target.is_labelled] for target in targets]
        self._y_true = list(map(to_label_matrix, self.targets))

    def subsample(self, max_rows: int, seed: int) -> "Evaluator":
        mask = np.zeros(len(self._all_targets[0].is_labelled), bool)
        mask[np.random.default_rng(seed).permutation(self.rows.numpy())[:max_rows]] = True
        return Evaluator(self.heads, self._all_targets, mask, self.metrics)

    @property
    def standard_error(self) -> float:
        """The approximate standard error of the difference between two validation scores."""
        return 0.25 / len(self.rows) ** 0.5

    def compute_loss(self, split_scores: Tensor) -> Tensor:
        """Compute the training loss from `split_scores`, which are the scores of `rows` only."""
        return self.heads.compute_loss(split_scores, self.labels)

    def compute_validation_score(self, scores: Tensor) -> tuple[float, float]:
        """Return the mean metric over labels and the negative loss. Higher is better for both."""
        total, scores = 0.0, scores.cpu()
        for head, metric, y_true, y_pred in self.iterate_predictions(scores):
            if isinstance(head.link_function, LogLink) and metric in ("rmse", "r2"):
                # A few large labels dominate the squared error. The conditional mean also
                # minimizes the deviance, which varies far less between samples.
                total -= head.link_function.compute_root_deviance(y_true, y_pred)
                continue
            value = np.nan_to_num(head.metric_functions[metric](y_true, y_pred))
            total += -value / head.scale if metric in LOWER_IS_BETTER else value
        return float(total) / len(self.heads), -float(self.compute_loss(scores[self.rows]))

    def compute_metrics(self, scores: Tensor) -> dict[str, Any]:
        """Return each defined metric by name, nested by label if there are several labels."""
        by_label = {}
        for head, _, y_true, y_pred in self.iterate_predictions(scores):
            by_label[head.label.name] = {
                name: float(value)
                for name, function in head.metric_functions.items()
                if np.isfinite(value := function(y_true, y_pred))
            }
        return self._unwrap_single_label(by_label)

    def compute_intervals(self, scores: Tensor, seed: int) -> dict[str, Any]:
        """Return the 95% bootstrap interval of each label's selection metric."""
        by_label = {}
        for head, metric, y_true, y_pred in self.iterate_predictions(scores):
            bounds = compute_bootstrap_interval(head.metric_functions[metric], y_true, y_pred, seed)
            by_label[head.label.name] = {metric: bounds} if bounds else {}
        return self._unwrap_single_label(by_label)

    def iterate_predictions(
        self, scores: Tensor
    ) -> Iterator[tuple[Head, str, np.ndarray, np.ndarray]]:
        """Yield (head, metric, y_true, y_pred) for each label that has a value in this split.

        A prediction that satisfies a censored label such as `<2` becomes that bound, with error 0.
        """
        for index, (head, head_scores) in enumerate(self.heads.split(scores[self.rows])):
            y_true, censoring = self._y_true[index], self.targets[index].censoring
            if not len(y_true):
                continue
            y_pred = head.predict(head_scores)[self.label_masks[index]]
            if censoring is not None:
                y_pred = np.where((y_pred - y_true) * censoring[:, None] > 0, y_true, y_pred)
            yield head, self.metrics[index], y_true, y_pred

    def _unwrap_single_label(self, by_label: dict[str, Any]) -> dict[str, Any]:
        return by_label if len(self.heads) > 1 else by_label[self.heads[0].label.name]
