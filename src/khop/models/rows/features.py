"""Choosing and scaling the aggregates that trees and networks share."""

from dataclasses import dataclass, replace
from typing import Annotated, Self

import numpy as np
import torch
from torch import Tensor

from khop.data.graph_data import GraphData, NodeData
from khop.data.rows.examples import RowExamples
from khop.models.boosting import BoostedTrees, BoostingConfig
from khop.models.heads import Heads
from khop.models.rows.aggregates import Aggregator
from khop.models.rows.inputs import RowInputs
from khop.models.rows.label_inputs import LabelInputs
from khop.preprocessing.dates import DAY
from khop.utils.state import Serializable

MAX_Z_SCORE = 8.0
MISSING_VALUE = -MAX_Z_SCORE - 1  # For trees, a missing value is below all others.
MAX_SAMPLE_ROWS, MAX_MOMENT_ROWS, CHUNK_VALUES = 20_000, 4_000, 1 << 20
MAX_MATRIX_VALUES, WIDTH_RANGE = 50_000_000, (128, 256)  # They bound the number of features.
SELECTION_CONFIG = BoostingConfig(0.03, 200, max_depth=3, max_rows=5_000, max_features=96)
MIN_EXAMPLES_PER_CUTOFF, WINDOWS_PER_HISTORY, MIN_STALENESS_HORIZONS = 10, 40, 0.1


def order_examples(entities: NodeData, examples: RowExamples) -> np.ndarray:
    """Return the examples by cutoff and then by a hash of their key, whatever the row order."""
    return np.lexsort([entities.ids.hashes[examples.index], examples.time])


def choose_horizon(graph: GraphData, cutoffs: np.ndarray) -> float:
    """Return the usual step between `cutoffs` on a grid, or else a fraction of the history."""
    steps = np.diff(distinct := np.unique(cutoffs))
    if len(steps) and len(cutoffs) >= MIN_EXAMPLES_PER_CUTOFF * len(distinct):
        return float(np.median(steps))
    tables = (graph.node_types[child] for child, _, _ in graph.edge_types)
    times = (nodes.time for nodes in tables if nodes.time is not None)
    ages = (distinct[-1] - t[np.isfinite(t) & (t < distinct[-1])] for t in times)
    # Twice the median age is robust to placeholder dates, such as 1900-01-01.
    history = max((2 * float(np.median(age)) for age in ages if len(age)), default=0)
    return history / WINDOWS_PER_HISTORY or DAY


def _find_latest_times(graph: GraphData, cutoffs: np.ndarray) -> np.ndarray:
    """Return the time of the latest row in any table up to each of `cutoffs`, or -inf."""
    distinct, inverse = np.unique(cutoffs, return_inverse=True)
    latest = np.full(len(distinct) + 1, -np.inf)
    for nodes in graph.node_types.values():
        if nodes.time is not None:
            np.maximum.at(latest, distinct.searchsorted(nodes.time), nodes.time)
    return np.maximum.accumulate(latest)[inverse]


@dataclass(frozen=True)
class RowFeatures(Serializable):
    """Each aggregate x becomes (sign(x) log(1 + |x| / unit) - mean) / std."""

    aggregator: Annotated[Aggregator, "aggregator"]
    horizon: Annotated[float, "horizon"]
    max_staleness: Annotated[float, "max_staleness"]
    """A cutoff moves back to at most this many seconds after the latest row before it. A longer
    silence in all tables means that the export ends there, not that every entity is inactive."""
    moments: Annotated[Tensor, "moments"]  # [3, features]: the unit, mean and std.

    @classmethod
    def fit(
        cls, labels: LabelInputs, examples: RowExamples, rows: np.ndarray, horizon: float | None
    ) -> Self:
        """Keep the candidates that are useful on the training examples `rows`."""
        horizon = horizon or choose_horizon(labels.graph, examples.time[rows])
        sample = examples.select(rows[:: 1 + len(rows) // MAX_SAMPLE_ROWS])
        staleness = sample.time - _find_latest_times(labels.graph, sample.time)
        typical_staleness = float(np.quantile(np.nan_to_num(staleness, posinf=0), 0.95))
        max_staleness = max(MIN_STALENESS_HORIZONS * horizon, typical_staleness)
        aggregator = Aggregator.from_graph(labels, sample, horizon)
        x = torch.from_numpy(aggregator.compute(labels, sample))
        moments = _fit_moments(x[:: 1 + len(x) // MAX_MOMENT_ROWS])
        x = _standardize_in_place(x, moments).nan_to_num_(MISSING_VALUE)
        mask = _mask_distinct_features(x)
        width = int(np.clip(MAX_MATRIX_VALUES // len(examples.index), *WIDTH_RANGE))
        if labels.heads and mask.sum() > width:
            is_kept = np.array([b.is_own or b.is_own_label for b in aggregator.feature_blocks])
            importance = _compute_importance(x[:, torch.from_numpy(mask)], labels.heads, sample)
            mask[mask] = is_kept[mask] | (np.argsort(-importance, kind="stable").argsort() < width)
        moments = moments[:, torch.from_numpy(mask)].contiguous()
        return cls(aggregator.select(mask), horizon, max_staleness, moments)

    def select(self, mask: np.ndarray) -> Self:
        """Keep the features where `mask` is True."""
        moments = self.moments[:, torch.from_numpy(mask)].contiguous()
        return replace(self, aggregator=self.aggregator.select(mask), moments=moments)

    def limit_cutoffs(self, graph: GraphData, cutoffs: np.ndarray) -> np.ndarray:
        limits = _find_latest_times(graph, cutoffs) + self.max_staleness
        return np.where(np.isfinite(limits) & (limits < cutoffs), limits, cutoffs)

    def limit_staleness(self, graph: GraphData, examples: RowExamples) -> RowExamples:
        return examples.move_cutoffs(self.limit_cutoffs(graph, examples.time))

    def transform(
        self, labels: LabelInputs, examples: RowExamples, device: torch.device
    ) -> RowInputs:
        examples = self.limit_staleness(labels.graph, examples)
        x, time = self.aggregator.compute(labels, examples), examples.time
        _standardize_in_place(torch.from_numpy(x), self.moments)
        return RowInputs(labels.graph, labels.table, examples.index, time, self.horizon, x, device)


def _fit_moments(x: Tensor) -> Tensor:
    unit = x.abs().where(x != 0, np.nan).nanmedian(0).values.nan_to_num(1)
    mean = (x := _compress(x, unit)).nanmean(0).nan_to_num()
    std = (x - mean).square_().nanmean(0).sqrt().nan_to_num()
    return torch.stack([unit, mean, std.where(std > 1e-5, 1)])


def _standardize_in_place(x: Tensor, moments: Tensor) -> Tensor:
    unit, mean, std = moments
    for chunk in x.split(1 + CHUNK_VALUES // max(x.shape[1], 1)):
        chunk.copy_(_compress(chunk, unit).sub_(mean).div_(std).clamp_(-MAX_Z_SCORE, MAX_Z_SCORE))
    return x


def _mask_distinct_features(x: Tensor) -> np.ndarray:
    """Return a mask of the features that are neither constant nor copies of an earlier one."""
    weights = torch.from_numpy(np.random.default_rng(0).standard_normal((2, len(x)), np.float32))
    checksums, mask = (weights @ x).numpy().round(2), np.zeros(x.shape[1], bool)
    mask[np.unique(checksums, return_index=True, axis=1)[1]] = True
    return mask & (x.amax(0) - x.amin(0) > 1e-3).numpy()


def _compute_importance(x: Tensor, heads: Heads, sample: RowExamples) -> np.ndarray:
    """Return how often a small boosted model splits on each feature, with most weight on roots."""
    labels = heads.encode(sample.targets, sample.is_labelled)
    splits = BoostedTrees.fit_all_trees(x, labels, heads, SELECTION_CONFIG, seed=0).features.numpy()
    weights = 0.5 ** np.log2(np.arange(splits.shape[1]) + 1).astype(int)
    return np.bincount(splits.ravel(), np.tile(weights, len(splits)), x.shape[1])


def _compress(x: Tensor, unit: Tensor) -> Tensor:
    return (x / unit).abs_().clamp_(max=1e30).log1p_().copysign_(x)
