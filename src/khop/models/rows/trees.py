"""Boosted trees on the aggregates."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Self

import numpy as np
import torch
from torch import Tensor

from khop.models.boosting import BoostedTrees, BoostingConfig
from khop.models.heads import EncodedLabels, Heads
from khop.models.rows.features import MISSING_VALUE
from khop.models.rows.inputs import RowInputs
from khop.utils.state import Serializable

if TYPE_CHECKING:
    from khop.model_selection.evaluator import Evaluator

PREDICT_CHUNK_VALUES = 1 << 22
MIN_DEPTH, MIN_ROWS_PER_LEAF = 3, 1_000


@dataclass(frozen=True, eq=False)
class RowTrees(Serializable):
    columns: Annotated[list[int], "columns"]
    """The aggregates that the trees read."""
    config: Annotated[BoostingConfig, "config"]
    trees: Annotated[BoostedTrees, "trees"]
    refitted: Annotated[BoostedTrees | None, "refitted"] = None
    """Trees that were also trained on the validation labels, for cutoffs from `refit_time` on."""
    refit_time: Annotated[float, "refit_time"] = 0.0

    @classmethod
    def fit(
        cls,
        inputs: RowInputs,
        columns: list[int],
        rows: np.ndarray,
        labels: EncodedLabels,
        val: "Evaluator",
        config: BoostingConfig,
        seed: int,
    ) -> Self:
        """Train on the examples `rows`, with early stopping on `val`."""
        depth = np.clip(np.log2(len(rows) / MIN_ROWS_PER_LEAF), MIN_DEPTH, config.max_depth)
        config = replace(config, max_depth=int(depth))
        x, x_val = (_gather(inputs, index, columns) for index in (rows, val.rows.numpy()))
        trees = BoostedTrees.fit(x, labels[torch.from_numpy(rows)], x_val, val, config, seed)
        return cls(columns, config, trees)

    def refit(
        self,
        inputs: RowInputs,
        rows: np.ndarray,
        labels: EncodedLabels,
        heads: Heads,
        time: float,
        seed: int,
    ) -> Self:
        """Train as many trees on `rows`, whose labels must all be known at `time`."""
        config = replace(self.config, max_trees=len(self.trees.leaves))
        x, labels = _gather(inputs, rows, self.columns), labels[torch.from_numpy(rows)]
        trees = BoostedTrees.fit_all_trees(x, labels, heads, config, seed)
        return replace(self, refitted=trees, refit_time=time)

    def predict(
        self, inputs: RowInputs, heads: Heads, examples: np.ndarray | None = None
    ) -> Tensor:
        """Return a row of scores for every example. It is 0 for those outside `examples`."""
        scores = torch.zeros(len(inputs), heads.num_outputs)
        examples = np.arange(len(inputs)) if examples is None else examples
        is_late = (inputs.time[examples] >= self.refit_time) & (self.refitted is not None)
        for trees, rows in (self.trees, examples[~is_late]), (self.refitted, examples[is_late]):
            if trees and len(rows):
                chunk_count = 1 + len(rows) * len(self.columns) // PREDICT_CHUNK_VALUES
                for chunk in np.array_split(rows, chunk_count):
                    scores[chunk] = trees.predict(_gather(inputs, chunk, self.columns))
        return scores


def _gather(inputs: RowInputs, rows: np.ndarray, columns: list[int]) -> Tensor:
    """Return a submatrix of the aggregates, without NaN."""
    x = inputs.aggregates
    x = x.take(rows, 0) if len(columns) == x.shape[1] else x[np.ix_(rows, np.array(columns))]
    return torch.from_numpy(x).nan_to_num_(MISSING_VALUE)
