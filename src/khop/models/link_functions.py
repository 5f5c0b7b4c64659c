"""Link functions and losses for numeric labels, chosen from the training labels.

As in a generalized linear model, every link but `MedianLink` predicts the conditional mean. A link
receives standardized labels, and near the constant prediction each loss is about half their squared
error, so the same learning rates and penalties work for all links.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from khop.preprocessing.task_inference import RATING_WORDS, split_words

MIN_SKEWNESS, MIN_VARIATION = 1.0, 0.5  # For the log link. Variation is std / |mean|.
MAX_OPPOSITE_SIGN_FRACTION = 0.02  # The fraction of sum(|y|) whose sign may differ from the mean's.
RATING_SCALE_MAXIMA = (5, 7, 10, 100)
PERCENT_WORDS = {"percent", "percentage", "pct"}
MIN_RATIO_TO_MEAN = 0.01  # A lower bound on prediction / mean, so that its logarithm is finite.


class IdentityLink:
    """prediction = mean + std × score, with the squared error loss."""

    def __init__(self, mean: float, std: float, extreme_label: float) -> None:
        self.mean, self.std, self.extreme_label = mean, std, extreme_label

    def predict(self, scores: Tensor) -> Tensor:
        """Return the prediction in the label's unit."""
        return scores * self.std + self.mean

    def to_standardized(self, scores: Tensor) -> Tensor:
        return scores

    def to_scores(self, standardized: Tensor) -> Tensor:
        return standardized

    def to_input_features(self, standardized: Tensor) -> Tensor:
        """Convert `standardized` labels to input features, mapping 0 to 0."""
        return standardized

    def compute_loss(self, scores: Tensor, standardized: Tensor) -> Tensor:
        """Return half the scaled deviance, which is 0 for an exact prediction."""
        return (scores - standardized).square() / 2

    def compute_derivatives(self, scores: Tensor, standardized: Tensor) -> tuple[Tensor, Tensor]:
        """Return the loss's negative gradient, and a positive estimate of its second derivative."""
        return standardized - scores, torch.ones_like(scores)


class MedianLink(IdentityLink):
    """The absolute error loss, whose minimizer is the median. `mean` holds the overall median."""

    def compute_loss(self, scores: Tensor, standardized: Tensor) -> Tensor:
        return (scores - standardized).abs()

    def compute_derivatives(self, scores: Tensor, standardized: Tensor) -> tuple[Tensor, Tensor]:
        return (standardized - scores).sign(), torch.ones_like(scores)


class LogLink(IdentityLink):
    """prediction = mean × exp(slope × score), with the Tweedie deviance of power 1.5.

    That deviance admits zeros and lies between Poisson's, for counts, and the gamma, for amounts.
    Labels are divided by their mean, so negative labels work too.
    """

    def __init__(self, mean: float, std: float, extreme_label: float) -> None:
        super().__init__(mean, std, extreme_label)
        self.variation = std / mean
        self.slope = math.copysign(_compute_log_std(self.variation), mean)
        self.max_log_ratio = math.log(extreme_label / mean)

    def predict(self, scores: Tensor) -> Tensor:
        return self.mean * self._to_log_ratio(scores).exp()

    def to_standardized(self, scores: Tensor) -> Tensor:
        return self._to_log_ratio(scores).expm1() / self.variation

    def to_scores(self, standardized: Tensor) -> Tensor:
        return self._to_ratio(standardized).clamp(min=MIN_RATIO_TO_MEAN).log() / self.slope

    def to_input_features(self, standardized: Tensor) -> Tensor:
        return ((self._to_ratio(standardized) + 0.1) / 1.1).log() / self.slope

    def compute_loss(self, scores: Tensor, standardized: Tensor) -> Tensor:
        root = (self._to_log_ratio(scores) / 2).exp()
        return 2 * (self._to_ratio(standardized).sqrt() - root).square() / (root * self.slope**2)

    def compute_derivatives(self, scores: Tensor, standardized: Tensor) -> tuple[Tensor, Tensor]:
        root = (self._to_log_ratio(scores) / 2).exp()
        scaled = self._to_ratio(standardized) / root
        return (scaled - root) / self.slope, (scaled + root) / 2

    def compute_root_deviance(self, labels: np.ndarray, y_pred: np.ndarray) -> float:
        """Return the counterpart of the standardized RMSE, from values in the label's unit."""
        roots = [np.sqrt((values / self.mean).clip(1e-12)) for values in (labels, y_pred)]
        return float(np.sqrt(np.mean(4 * (roots[0] - roots[1]) ** 2 / roots[1])) / abs(self.slope))

    def _to_ratio(self, standardized: Tensor) -> Tensor:
        return (1 + standardized * self.variation).clamp(min=0)

    def _to_log_ratio(self, scores: Tensor) -> Tensor:
        """Beyond the largest training label the prediction grows linearly, not exponentially."""
        log_ratio = (scores * self.slope).clamp(min=-30)
        excess = (log_ratio - self.max_log_ratio).relu()
        return log_ratio - excess + excess.log1p()


class LogitLink(IdentityLink):
    """prediction = sigmoid(logit(mean) + slope × score), with cross-entropy, for proportions."""

    def __init__(self, mean: float, std: float, extreme_label: float) -> None:
        super().__init__(mean, std, extreme_label)
        self.intercept = math.log(mean / (1 - mean))
        self.slope = _compute_log_std(std / (mean * (1 - mean)))
        self.variance = mean * (1 - mean)

    def predict(self, scores: Tensor) -> Tensor:
        return (self.intercept + self.slope * scores).sigmoid()

    def to_standardized(self, scores: Tensor) -> Tensor:
        return (self.predict(scores) - self.mean) / self.std

    def to_scores(self, standardized: Tensor) -> Tensor:
        logits = self._to_proportion(standardized).logit(MIN_RATIO_TO_MEAN * self.variance)
        return (logits - self.intercept) / self.slope

    def compute_loss(self, scores: Tensor, standardized: Tensor) -> Tensor:
        logits, labels = self.intercept + self.slope * scores, self._to_proportion(standardized)
        entropy = torch.special.entr(labels) + torch.special.entr(1 - labels)
        divergence = binary_cross_entropy_with_logits(logits, labels, reduction="none") - entropy
        return divergence / (self.variance * self.slope**2)

    def compute_derivatives(self, scores: Tensor, standardized: Tensor) -> tuple[Tensor, Tensor]:
        y_pred = self.predict(scores)
        residual = self._to_proportion(standardized) - y_pred
        return residual / (self.variance * self.slope), y_pred * (1 - y_pred) / self.variance

    def _to_proportion(self, standardized: Tensor) -> Tensor:
        return (self.mean + standardized * self.std).clamp(0, 1)


LINKS = {"identity": IdentityLink, "log": LogLink, "logit": LogitLink, "median": MedianLink}


def choose_range(
    name: str, values: np.ndarray, censoring: np.ndarray | None
) -> tuple[float | None, float | None]:
    """Infer the label's (minimum, maximum), with None for an unbounded side.

    0 is a bound if all `values` have one sign. Proportions and ratings also have a maximum.
    """
    if censoring is not None:  # Move censored values past their bounds: `<0` counts as negative.
        values = np.where(censoring == 0, values, values + censoring * 1e-9 * abs(values).max())
    lowest, highest = values.min(), values.max()
    if lowest < 0:
        return None, 0.0 if highest <= 0 else None
    if highest <= 1:
        return 0.0, 1.0
    words = set(split_words(name))
    if highest <= 100 and ("%" in name or words & PERCENT_WORDS):
        return 0.0, 100.0
    if highest in RATING_SCALE_MAXIMA:
        top_count, next_count = (np.count_nonzero(values == highest - k) for k in (0, 1))
        if words & RATING_WORDS or top_count >= 10 + 1.5 * next_count:
            return float(lowest == 1), float(highest)
    return 0.0, None


def choose_link(values: np.ndarray, minimum: float | None, maximum: float | None) -> str:
    """Return the key in LINKS for these training labels, given the result of `choose_range`."""
    mean, std = values.mean(), values.std()
    if not (mean and std):
        return "identity"
    if (minimum, maximum) == (0, 1) and values.max() > 0.5:
        return "logit" if std > 0.01 else "identity"
    ratios = values / mean
    opposite_fraction = -ratios.clip(max=0).sum() / abs(ratios).sum()
    skewness = np.mean(((ratios - 1) / ratios.std()) ** 3)
    is_skewed = skewness > MIN_SKEWNESS and ratios.std() > MIN_VARIATION
    has_one_sign = opposite_fraction <= MAX_OPPOSITE_SIGN_FRACTION and np.mean(ratios < 0) <= 0.05
    return "log" if is_skewed and has_one_sign else "identity"


def _compute_log_std(variation: float) -> float:
    """Return std(log y) for a log-normal y with the coefficient of variation `variation`."""
    return math.sqrt(math.log1p(variation**2))
