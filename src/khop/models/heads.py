"""Output heads, which map between a model's scores and labels.

A model outputs one row of *scores* for each example, with the columns of all labels concatenated:
logits for classes, and for regression the standardized linear predictor of a link function. Scores
are offsets from the constant prediction, so an ensemble is a weighted sum of scores.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Self

import numpy as np
import polars as pl
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from khop.errors import DataError
from khop.graph.devices import CPU, to_device
from khop.io.table import make_unique_name
from khop.metrics.supervised import get_metric_functions, predict_multilabel
from khop.models.link_functions import LINKS, IdentityLink, choose_link, choose_range
from khop.preprocessing.labels import LabelEncoder, Target
from khop.utils.state import Serializable, State


def to_label_matrix(target: Target, dtype: type = np.float64) -> np.ndarray:
    """Return `target` as an [examples, outputs] matrix: one-hot, multi-hot or numeric."""
    if target.label.task == "classify":
        return (target.values[:, None] == np.arange(len(target.label.classes))).astype(dtype)
    return (target.values if target.values.ndim == 2 else target.values[:, None]).astype(dtype)


def _apply_over_classes(function: Callable[[Tensor, int], Tensor], scores: Tensor) -> Tensor:
    """Apply `function` along axis 1, transposing if rows are shorter than a SIMD register."""
    if scores.ndim == 2 and scores.shape[1] < 16 and len(scores) > 256 and scores.is_cpu:
        return function(scores.T, 0).T.contiguous()
    return function(scores, 1)


def _compute_elementwise_loss(task: str, logits: Tensor, y: Tensor) -> Tensor:
    if task == "classify":
        return -_apply_over_classes(Tensor.log_softmax, logits) * y
    if task == "multilabel":
        return binary_cross_entropy_with_logits(logits, y, reduction="none")
    return (logits - y).square() / 2


class _DeviceCache(dict[torch.device, Tensor]):
    """A CPU tensor, copied once to each device that is used as a key."""

    def __missing__(self, device: torch.device) -> Tensor:
        return self.setdefault(device, self[CPU].to(device))


@dataclass(frozen=True)
class Head(Serializable):
    """One label, with its mean and standard deviation over the training rows."""

    label: Annotated[LabelEncoder, "label"]
    mean: Annotated[list[float], "mean"]
    scale: Annotated[float, "scale"] = 1.0
    link: Annotated[str, "link"] = "identity"
    """The key in LINKS of a regression label's link function."""
    minimum: Annotated[float | None, "minimum"] = None
    maximum: Annotated[float | None, "maximum"] = None
    """Regression predictions are clipped to [minimum, maximum]."""
    extreme_label: Annotated[float, "extreme"] = 0.0
    """The largest training label of a regression, or the smallest if the mean is negative."""

    @classmethod
    def fit(cls, target: Target, train_mask: np.ndarray, use_median: bool = False) -> Self:
        target = target[train_mask & target.is_labelled]
        values, label = target.values, target.label
        if label.task == "regress":
            if (largest := abs(values).max()) and not 1e-100 < largest < 1e100:
                raise DataError(
                    f"Column {label.name!r} has labels of about {largest:.0e}, whose squares are "
                    "outside the range of float64. Rescale the column."
                )
            minimum, maximum = choose_range(label.name, values, target.censoring)
            link = choose_link(values, minimum, maximum)
            extreme_label = values.max() if values.mean() > 0 else values.min()
            moments = [float(values.mean())], float(values.std()) or 1.0
            if use_median:
                link, median = "median", float(np.median(values))
                moments = [median], float(abs(values - median).mean()) or 1.0
            return cls(label, *moments, link, minimum, maximum, float(extreme_label))
        # Additive smoothing gives a class without training rows a probability above 0.
        counts, class_count = values.sum(0), 2
        if label.task == "classify":
            class_count = len(label.classes)
            counts = np.bincount(values[values >= 0], minlength=class_count)
        return cls(label, ((counts + 0.5) / (len(values) + class_count / 2)).tolist())

    @property
    def is_regression(self) -> bool:
        return self.label.task == "regress"

    @property
    def metric_functions(self) -> dict[str, Any]:
        return get_metric_functions(self.label.task, self.mean)

    @cached_property
    def link_function(self) -> IdentityLink:
        return LINKS[self.link](self.mean[0], self.scale, self.extreme_label)

    @cached_property
    def prior(self) -> Tensor:
        """The constant prediction, in the units of `encode`."""
        return torch.zeros(1) if self.is_regression else torch.tensor(self.mean)

    @cached_property
    def intercept(self) -> _DeviceCache:
        intercept = self.prior if self.is_regression else self._to_logits(self.prior)
        return _DeviceCache({CPU: intercept})

    def encode(self, target: Target) -> Tensor:
        if self.is_regression:
            return torch.from_numpy((to_label_matrix(target) - self.mean) / self.scale).float()
        return torch.from_numpy(to_label_matrix(target, np.float32))

    def to_expectation(self, scores: Tensor) -> Tensor:
        """Convert `scores` to probabilities, or to standardized regression values."""
        if self.is_regression:
            return self.link_function.to_standardized(scores)
        logits = scores + self.intercept[scores.device]
        is_multilabel = self.label.task == "multilabel"
        return logits.sigmoid() if is_multilabel else _apply_over_classes(Tensor.softmax, logits)

    def to_scores(self, expectation: Tensor) -> Tensor:
        if self.is_regression:
            return self.link_function.to_scores(expectation)
        return self._to_logits(expectation) - self.intercept[CPU]

    def compute_losses(self, scores: Tensor, y: Tensor) -> Tensor:
        """Return loss terms whose row sums are the negative log-likelihoods."""
        if self.is_regression:
            return self.link_function.compute_loss(scores, y)
        return _compute_elementwise_loss(self.label.task, scores + self.intercept[scores.device], y)

    def compute_derivatives(self, scores: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the negative gradient of the loss, and the diagonal of its Hessian."""
        if self.is_regression:
            return self.link_function.compute_derivatives(scores, y)
        probabilities = self.to_expectation(scores)
        return y - probabilities, probabilities * (1 - probabilities)

    def predict(self, scores: Tensor) -> np.ndarray:
        """Convert `scores` to probabilities, or to regression values in the label's unit."""
        if self.label.task == "classify":  # Transposing would make rounding depend on batch size.
            return (scores + self.intercept[CPU]).softmax(1).numpy()
        if self.label.task == "multilabel":
            return self.to_expectation(scores).numpy()
        y_pred = self.link_function.predict(scores.double()).numpy()
        return y_pred.clip(-np.inf if self.minimum is None else self.minimum, self.maximum)

    def to_columns(self, scores: Tensor) -> list[pl.Series]:
        """Return this label's columns in the table of predictions."""
        label, y_pred = self.label, self.predict(scores)
        if self.is_regression:
            return [label.inverse_transform(y_pred[:, 0]).alias(f"{label.name}_predicted")]
        classes = y_pred.argmax(1) if label.task == "classify" else predict_multilabel(y_pred)
        return [label.inverse_transform(classes).alias(f"{label.name}_predicted")] + [
            pl.Series(f"{label.name}_probability_{name}", column)
            for name, column in zip(label.classes, y_pred.T, strict=True)
        ]

    def _to_logits(self, probabilities: Tensor) -> Tensor:
        return probabilities.log() if self.label.task == "classify" else probabilities.logit()


@dataclass(frozen=True)
class EncodedLabels:
    """Labels as [examples, outputs] matrices. `values` is 0 wherever `mask` is."""

    values: Tensor
    mask: Tensor
    censoring: Tensor | None = None
    """The censoring direction of each value, as in `Target`, or None if none is censored."""

    def __getitem__(self, rows: Tensor) -> "EncodedLabels":
        censoring = None if self.censoring is None else self.censoring[rows]
        return EncodedLabels(self.values[rows], self.mask[rows], censoring)

    def to(self, device: torch.device) -> "EncodedLabels":
        tensors = self.values, self.mask, self.censoring
        return EncodedLabels(*(to_device(tensor, device) for tensor in tensors))

    def mask_rows(self, is_kept: Tensor) -> "EncodedLabels":
        """Mask the labels of the rows where `is_kept` is False."""
        is_kept = is_kept[:, None]
        return EncodedLabels(self.values * is_kept, self.mask * is_kept, self.censoring)


class Heads(list[Head]):
    """The heads of all labels, over the concatenated columns."""

    @classmethod
    def fit(cls, targets: list[Target], train_mask: np.ndarray, use_median: bool = False) -> Self:
        return cls(Head.fit(target, train_mask, use_median) for target in targets)

    @classmethod
    def from_state(cls, state: list[State]) -> Self:
        return cls(map(Head.from_state, state))

    @cached_property
    def num_outputs(self) -> int:
        return sum(len(head.mean) for head in self)

    @property
    def prior(self) -> Tensor:
        return self._constants[CPU][0]

    @property
    def is_regression(self) -> Tensor:
        """A boolean mask of the regression outputs."""
        return torch.tensor([head.is_regression for head in self for _ in head.mean])

    @cached_property
    def _has_nonlinear_link(self) -> bool:
        return any(head.link != "identity" for head in self)

    @cached_property
    def _is_batchable(self) -> bool:
        """Whether there are several labels of one task and width, all with the identity link."""
        shapes = {(head.label.task, len(head.mean)) for head in self}
        return len(self) > 1 and len(shapes) == 1 and not self._has_nonlinear_link

    @cached_property
    def _constants(self) -> _DeviceCache:
        """The prior and the intercept, stacked with shape [2, outputs]."""
        rows = [head.prior for head in self], [head.intercept[CPU] for head in self]
        return _DeviceCache({CPU: torch.stack(list(map(torch.cat, rows)))})

    def split(self, *matrices: Tensor) -> list[tuple]:
        """Return a tuple for each head: the head, then its columns of each of `matrices`."""
        widths = [len(head.mean) for head in self]
        return list(zip(self, *(matrix.split(widths, 1) for matrix in matrices), strict=True))

    def to_frame(self, ids: pl.Series | pl.DataFrame, scores: Tensor) -> pl.DataFrame:
        """Return the table of predictions, with a row for each of `ids`."""
        columns = {ids.name: ids} if isinstance(ids, pl.Series) else ids.to_dict()
        for head, head_scores in self.split(scores):
            for column in head.to_columns(head_scores):
                columns[make_unique_name(column.name, columns)] = column
        return pl.DataFrame(columns)

    def encode(self, targets: list[Target], row_mask: np.ndarray) -> EncodedLabels:
        """Encode `targets`, masking the rows outside `row_mask`."""
        values, masks = [], []
        for head, target in zip(self, targets, strict=True):
            mask = torch.from_numpy(row_mask & target.is_labelled)[:, None]
            values.append(head.encode(target).where(mask, 0))
            masks.append(mask.expand_as(values[-1]))
        censoring = None
        if any(t.censoring is not None and t.censoring[row_mask].any() for t in targets):
            columns = [
                torch.zeros(mask.shape, dtype=torch.int8)
                if target.censoring is None
                else torch.from_numpy(target.censoring * row_mask)[:, None]
                for target, mask in zip(targets, masks, strict=True)
            ]
            censoring = torch.cat(columns, 1)
        return EncodedLabels(torch.cat(values, 1), torch.cat(masks, 1).float(), censoring)

    def center(self, labels: EncodedLabels) -> Tensor:
        """Return the labels minus the prior, and 0 where they are unknown."""
        return labels.values - self._constants[labels.mask.device][0] * labels.mask

    def to_features(self, labels: EncodedLabels) -> Tensor:
        """Convert `labels` to centred input features, with skewed labels on a log scale."""
        centered = self.center(labels)
        if not self._has_nonlinear_link:
            return centered
        columns = [head.link_function.to_input_features(y) for head, y in self.split(centered)]
        return torch.cat(columns, 1)

    def to_expectation(self, scores: Tensor) -> Tensor:
        return torch.cat([head.to_expectation(x) for head, x in self.split(scores)], 1)

    def to_scores(self, expectation: Tensor) -> Tensor:
        return torch.cat([head.to_scores(x) for head, x in self.split(expectation)], 1)

    def compute_loss(self, scores: Tensor, labels: EncodedLabels) -> Tensor:
        """Return the mean over labels of each label's mean loss on the rows where it is known."""
        if self._is_batchable:  # One call for all labels, because call overhead dominates.
            logits = scores + self._constants[scores.device][1]
            matrices = logits, labels.values, labels.mask, self._get_loss_mask(scores, labels)
            logits, y, mask, loss_mask = (x.unflatten(1, (len(self), -1)).mT for x in matrices)
            weights = loss_mask / (len(self) * mask[:, :1].sum(0).clamp(min=1))
            return (_compute_elementwise_loss(self[0].label.task, logits, y) * weights).sum()
        terms = self._compute_loss_terms(scores, labels)
        return torch.stack([losses.sum() / row_count for losses, row_count in terms]).mean()

    def compute_row_losses(self, scores: Tensor, labels: EncodedLabels) -> Tensor:
        """Return each row's contribution to `compute_loss`."""
        terms = self._compute_loss_terms(scores, labels)
        return torch.stack([losses.sum(1) / row_count for losses, row_count in terms]).mean(0)

    def compute_derivatives(self, scores: Tensor, labels: EncodedLabels) -> tuple[Tensor, Tensor]:
        """Return the negative gradient and the Hessian diagonal of each row's loss."""
        results = [head.compute_derivatives(*x) for head, *x in self.split(scores, labels.values)]
        negative_gradient, hessian = (torch.cat(x, 1) for x in zip(*results, strict=True))
        return negative_gradient * self._get_loss_mask(scores, labels), hessian * labels.mask

    def _compute_loss_terms(
        self, scores: Tensor, labels: EncodedLabels
    ) -> list[tuple[Tensor, Tensor]]:
        """Return each label's losses [rows, outputs] and its number of labelled rows."""
        matrices = scores, labels.values, labels.mask, self._get_loss_mask(scores, labels)
        return [
            (head.compute_losses(x, y) * loss_mask, mask[:, 0].sum().clamp(min=1))
            for head, x, y, mask, loss_mask in self.split(*matrices)
        ]

    def _get_loss_mask(self, scores: Tensor, labels: EncodedLabels) -> Tensor:
        """Return `labels.mask` without the censored labels whose bound the prediction satisfies."""
        if labels.censoring is None:
            return labels.mask
        margin = (self.to_expectation(scores.detach()) - labels.values) * labels.censoring
        return labels.mask * (margin <= 0)
