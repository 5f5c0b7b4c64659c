"""Shrinking the scores of examples whose cutoff is long after the latest visible row."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Self

import numpy as np
import torch
from torch import Tensor

from khop.data.rows.examples import RowExamples
from khop.model_selection.ensemble import fit_ensemble_weights
from khop.model_selection.evaluator import Evaluator
from khop.utils.state import Serializable

LAG_HORIZONS = 0, 4, 16, 64
MIN_FACTOR = 0.1  # It keeps the ranking of the examples.


@dataclass(frozen=True)
class StalenessDecay(Serializable):
    """A piecewise linear factor on the scores, by the seconds that a cutoff was moved back."""

    lags: Annotated[list[float], "lags"] = field(default_factory=lambda: [0.0])
    factors: Annotated[list[float], "factors"] = field(default_factory=lambda: [1.0])

    @classmethod
    def fit(
        cls,
        predict: Callable[[RowExamples], Tensor],
        examples: RowExamples,
        val: Evaluator,
        horizon: float,
    ) -> Self:
        """Fit each factor by predicting the labels of `val` from an earlier cutoff."""
        lags = horizon * np.array(LAG_HORIZONS)
        copies = examples.select(np.tile(val.rows.numpy(), len(lags)))
        scores = predict(copies.move_cutoffs(copies.time - lags.repeat(len(val.rows))))
        weights = [
            fit_ensemble_weights(lag_scores[None], val.compute_loss, [1.0])[0]
            for lag_scores in scores.chunk(len(lags))
        ]
        factors = np.minimum.accumulate(np.append(1, np.array(weights[1:]) / (weights[0] or 1)))
        return cls(lags.tolist(), factors.clip(MIN_FACTOR).tolist())

    def apply(self, scores: Tensor, lags: np.ndarray) -> Tensor:
        factors = np.interp(np.nan_to_num(lags), self.lags, self.factors)
        return scores * torch.from_numpy(factors).float()[:, None]
