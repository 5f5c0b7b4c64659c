"""Inference of whether a numeric label is a regression target (a quantity) or a class index."""

import re
from collections.abc import Callable

import numpy as np

from khop.io.limits import MAX_CLASSES

QUANTITY_PREFIXES = {"n", "num", "nb", "total", "sum", "count"}
RATING_WORDS = {"rating", "ratings", "stars", "star", "score", "likert", "satisfaction", "nps"}
QUANTITY_WORDS = RATING_WORDS | set(
    """count counts cnt total sum quantity qty amount frequency size length duration age tenure
    price cost revenue spend sales points percent pct years months weeks days nights hours minutes
    seconds visits orders purchases clicks views likes shares comments replies posts votes calls
    claims complaints tickets sessions logins downloads citations admissions events errors defects
    failures accidents units items goals children rooms bedrooms rings""".split()  # noqa: SIM905
)
CLASS_WORDS = set(
    """class classes category cat type kind cluster group community department dept digit code id
    topic segment genre species region zip status band bucket bin bracket range tier
    """.split()  # noqa: SIM905
)

# A label with more distinct values is categorical only if its name or the features imply it.
MAX_NUMBERED_CLASSES = 64
PERMUTATION_COUNT = 4000
ORDERED_P_VALUE, UNORDERED_P_VALUE = 0.002, 0.1
MIN_ORDERED_VALUES = 7  # Fewer have too few permutations to reach ORDERED_P_VALUE.
MAX_COMPARED_VALUES = 32
MIN_ROWS_PER_VALUE = 4
MAX_COMPARED_FEATURES = 8
MIN_COUNT_DECAY = 20  # The count of the mode, divided by that of the second-largest value.


def split_words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def is_regression_target(
    name: str, values: np.ndarray, infer_order: Callable[[], bool | None]
) -> bool:
    """Return whether `values` are a regression target, by `name`, features, then histogram.

    `infer_order` returns the result of `infer_order_from_features`, and is called only if needed.
    """
    distinct, counts = np.unique(values, return_counts=True)
    if (distinct != distinct.round()).any():
        return True
    if len(distinct) <= 2:
        return False
    can_be_classes = len(distinct) <= max(20, min(MAX_CLASSES, len(values) / 2))
    if (by_name := _infer_from_name(name)) is not None:
        return by_name or not can_be_classes
    is_class_index = distinct[0] in (0, 1) and distinct[-1] <= 1.1 * len(distinct)
    if len(distinct) > 20 and not (is_class_index and can_be_classes):
        is_consecutive = np.ptp(distinct) <= 1.1 * len(distinct)
        can_be_codes = can_be_classes and is_consecutive and len(distinct) <= MAX_NUMBERED_CLASSES
        return not (can_be_codes and infer_order() is False)
    if len(distinct) >= MIN_ORDERED_VALUES:
        if (is_ordered := infer_order()) is not None:
            return is_ordered
        if len(distinct) <= MAX_NUMBERED_CLASSES and _has_quantity_histogram(distinct, counts):
            return True
    if len(distinct) <= 20:
        return not is_class_index and len(distinct) > len(values) / 3
    return len(distinct) > min(MAX_NUMBERED_CLASSES, len(values) / 10)


def infer_order_from_features(values: np.ndarray, features: np.ndarray) -> bool | None:
    """Return whether rows with adjacent label values have similar features; None if inconclusive.

    `values` has no NaN, and `features` is [len(values), columns].
    """
    _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    compared = np.flatnonzero(counts >= MIN_ROWS_PER_VALUE)
    if len(compared) < MIN_ORDERED_VALUES or not features.shape[1]:
        return None
    compared = compared[:: -(-len(compared) // MAX_COMPARED_VALUES)]
    groups = [features[codes == code].astype(np.float64) for code in compared]
    counts, means = counts[compared], np.stack([group.mean(0) for group in groups])
    within = counts @ np.stack([group.var(0) for group in groups]) / (counts - 1).sum()
    between = counts @ np.square(means - counts @ means / counts.sum()) / (len(counts) - 1)
    # The floor bounds the weight of a feature that is constant within each label value.
    within = within + 1e-3 * between / counts.mean() + 1e-12
    f_statistic = between / within
    columns = np.argsort(-f_statistic, kind="stable")[:MAX_COMPARED_FEATURES]
    columns = columns[f_statistic[columns] > 5]
    if not len(columns):
        return None
    means = means[:, columns] / np.sqrt(within[columns])
    distances = np.square(means[:, None] - means).sum(2)
    distances -= len(columns) * (1 / counts[:, None] + 1 / counts)  # The sampling variance.
    p_value = _compute_order_p_value(distances)
    # Among many values, any true order gives a tiny p-value.
    is_inconclusive = ORDERED_P_VALUE < p_value <= UNORDERED_P_VALUE and len(compared) < 16
    return None if is_inconclusive else p_value <= ORDERED_P_VALUE


def _infer_from_name(name: str) -> bool | None:
    """Return whether `name` implies a quantity (`group_size`), a class (`age_group`) or None."""
    words = split_words(name)
    has_prefix = len(words) > 1 and words[0] in QUANTITY_PREFIXES
    if has_prefix or words[:2] in (["number", "of"], ["no", "of"]):
        return True
    keywords = [word for word in words if word in QUANTITY_WORDS or word in CLASS_WORDS]
    return keywords[-1] in QUANTITY_WORDS if keywords else None


def _has_quantity_histogram(distinct: np.ndarray, counts: np.ndarray) -> bool:
    """Return whether `counts` form a smooth curve, unlike classes sorted by frequency."""
    sqrt_counts = np.sqrt(counts)  # Stabilizes the variance: the standard deviation is 0.5.
    if np.ptp(sqrt_counts) < 3:
        return False
    if _has_count_distribution(distinct, counts):
        return True
    # A clipped or zero-inflated quantity has a spike at an end.
    can_trim = len(sqrt_counts) > MIN_ORDERED_VALUES + 1
    candidates = [sqrt_counts, sqrt_counts[1:-1]] if can_trim else [sqrt_counts]
    for curve in candidates:
        if _compute_order_p_value(np.square(curve[:, None] - curve)) > ORDERED_P_VALUE:
            continue
        # The histogram has an interior mode, or increases non-monotonically.
        if curve.max() - curve[0] > 1.5 and (np.diff(curve) < 0).any():
            return True
        is_sorted = (np.diff(counts) <= 0).all() and (np.diff(distinct) == 1).all()
        if counts[-2:].max() <= min(3, counts.max() / 25) and not is_sorted:  # The tail vanishes.
            return True
    return False


def _has_count_distribution(distinct: np.ndarray, counts: np.ndarray) -> bool:
    """Return whether `counts` decay like a Poisson or geometric distribution.

    Their logarithm is then a concave parabola or a line, within sampling error. For classes sorted
    by frequency it is stepped, convex (Zipf's law), or free of sampling noise.
    """
    values, counts = distinct[:-1], counts[:-1]  # The largest value may be clipped.
    if distinct[0] != 0 or counts.max() < MIN_COUNT_DECAY * counts[-1]:
        return False
    weights = np.sqrt(counts + 0.5)  # The reciprocal of each logarithm's standard error.
    logs = np.log(counts + 0.5)
    coefficients, covariance = np.polyfit(values, logs, 2, w=weights, cov="unscaled")
    chi_square = np.square(weights * (logs - np.polyval(coefficients, values))).sum()
    is_convex = coefficients[0] > 2 * np.sqrt(covariance[0, 0])
    return bool(0.15 < chi_square / len(values) < 2 and not is_convex)


def _compute_order_p_value(distances: np.ndarray) -> float:
    """Return the permutation-test p-value of the length of the path 0..n-1 in `distances`."""
    size = len(distances)
    orders = np.random.default_rng(0).random((PERMUTATION_COUNT, size)).argsort(1)
    lengths = distances[orders[:, :-1], orders[:, 1:]].sum(1)
    return float((lengths <= np.trace(distances, 1) + 1e-9).mean())
