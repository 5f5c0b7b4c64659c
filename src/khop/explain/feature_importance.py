"""Feature importance as input × gradient, from one backward pass."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from khop.graph import SparseMatrix
from khop.graph.devices import to_device
from khop.ops.linear import to_dense
from khop.report.diagnostics import MAX_BARS
from khop.report.sections import BarChart


def plot_feature_importance(
    compute_objective: Callable[[dict[str, Any]], Tensor], **blocks: tuple[Any, list[str]]
) -> list[BarChart]:
    """Each value of `blocks` is a feature matrix and the column names of its leading features.

    `compute_objective` receives the matrices by name, with each feature multiplied by a factor of
    1. The gradient of that factor equals the sum of input × gradient over the rows.
    """
    blocks = {name: block for name, block in blocks.items() if block[1]}
    columns = np.array([column for _, names in blocks.values() for column in names], dtype=object)
    names, column_index = np.unique(columns, return_inverse=True)
    if len(names) < 2:
        return []
    with torch.enable_grad():
        factors = {name: torch.ones(x.shape[1]).requires_grad_() for name, (x, _) in blocks.items()}
        scaled = {name: _scale_columns(x, factors[name]) for name, (x, _) in blocks.items()}
        objective = compute_objective(scaled)
        gradients = torch.autograd.grad(objective, [*factors.values()], materialize_grads=True)
    pairs = zip(gradients, blocks.values(), strict=True)
    attributions = torch.cat([gradient[: len(block[1])] for gradient, block in pairs])
    totals = np.bincount(column_index, attributions.nan_to_num(0, 0, 0).numpy(), len(names))
    if totals.max() <= 0:
        return []
    top_indices = np.argsort(-totals, kind="stable")[:MAX_BARS]
    caption = (
        "Input × gradient of the best network for the true validation labels, as a fraction of "
        "the total over all columns. It includes the neighbours' features."
    )
    values = dict(zip(names[top_indices], totals[top_indices] / totals.clip(0).sum(), strict=True))
    return [BarChart("Feature importance", caption, values)]


def _scale_columns(x: Any, factors: Tensor) -> Any:
    if not isinstance(x, SparseMatrix):
        return to_dense(x) * factors.to(to_dense(x).device)
    values = x.values
    columns = to_device(x._adjacency.source, values.device)
    return x.with_values(values * factors.to(values.device)[columns])
