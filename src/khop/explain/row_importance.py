"""Permutation importance of a database's tables, columns and aggregates."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from torch import Tensor

from khop.models.rows.aggregates import FeatureName
from khop.models.rows.inputs import RowInputs
from khop.models.rows.label_inputs import LABEL_TABLE

MAX_PREDICTIONS, SAMPLE_SIZE_RANGE, MAX_RANKED_NAMES = 20_000, (100, 1_000), 50
Importance = dict[str, dict[str, float]]
"""For `tables`, `columns` and `aggregates`: each name's fraction, in decreasing order."""


def format_column_name(table: str, column: str | None) -> str:
    if table == LABEL_TABLE and not column:
        return "(past labels)"
    return f"{table}.{column}" if column else f"{table}: counts and times"


def compute_importance(
    predict: Callable[[RowInputs], Tensor],
    inputs: RowInputs,
    rows: np.ndarray,
    names: list[FeatureName],
) -> Importance:
    """Rank the aggregates `names`, alone and in groups, on a sample of the examples `rows`."""
    groupings = {
        "tables": [name.table for name in names],
        "columns": [format_column_name(name.table, name.column) for name in names],
        "aggregates": [name.description for name in names],
    }
    return {key: _rank_groups(predict, inputs, rows, groups) for key, groups in groupings.items()}


def _rank_groups(
    predict: Callable[[RowInputs], Tensor], inputs: RowInputs, rows: np.ndarray, groups: list[str]
) -> dict[str, float]:
    """Return each group's fraction of the mean absolute change in the scores when the aggregates
    of one group are permuted among the examples. `groups` has the group of each aggregate."""
    names, group_index = np.unique(groups, return_inverse=True)
    size = np.clip(MAX_PREDICTIONS // len(names), *SAMPLE_SIZE_RANGE)
    rows = np.random.default_rng(0).permutation(rows)[:size]
    x, index = inputs.aggregates[rows], np.tile(rows, len(names) + 1)
    is_permuted = group_index == np.arange(-1, len(names))[:, None, None]  # Copy 0 is unchanged.
    x = np.where(is_permuted, np.roll(x, 1, axis=0), x).reshape(len(index), -1)
    copies = replace(inputs, index=inputs.index[index], time=inputs.time[index], aggregates=x)
    scores = predict(copies).numpy().reshape(len(names) + 1, -1)
    changes = abs(scores[1:] - scores[0]).mean(1, dtype=float)
    fractions = (changes / (changes.sum() or 1)).round(4)
    order = np.argsort(-fractions, kind="stable")[:MAX_RANKED_NAMES]
    return {str(names[i]): float(fractions[i]) for i in order if fractions[i]}
