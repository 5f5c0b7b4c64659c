"""A weighted sum of models' scores, with the weights fitted on validation data."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from khop.model_selection.successive_halving import NUM_FINALISTS
from khop.models.trained_network import TrainedNetwork
from khop.utils.state import Serializable, State

L2_PENALTY = 10.0
MIN_WEIGHT = 0.01  # A smaller weight is set to 0, which saves prediction time.
Scores = TypeVar("Scores")


@dataclass(frozen=True, eq=False)
class Member:
    kind: str
    model: Any
    weight: float
    weight_without_labels: float | None = None
    """The weight for nodes with no visible label nearby, where label inputs are uninformative."""

    @property
    def is_network(self) -> bool:
        return self.kind == TrainedNetwork.KIND

    @classmethod
    def from_state(cls, state: State, model_type: type[Serializable]) -> Self:
        model = model_type.from_state(state["model"])
        return cls(state["kind"], model, state["weight"], state["weight_without_labels"])

    def to_state(self) -> State:
        weights = {"weight": self.weight, "weight_without_labels": self.weight_without_labels}
        return {"kind": self.kind, **weights, "model": self.model.to_state()}

    def describe(self) -> dict[str, Any]:
        entry: State = {"kind": self.kind, "weight": self.weight}
        if self.weight_without_labels is not None:
            entry["weight_without_labels"] = self.weight_without_labels
        return entry | {"options": self.model.config.to_command_line() if self.is_network else None}


class Ensemble(list[Member]):
    @classmethod
    def from_state(cls, state: list[State], types: Mapping[str, type[Serializable]]) -> Self:
        """Restore the members. `types` maps each member's `kind` to its model class."""
        return cls(Member.from_state(member, types[member["kind"]]) for member in state)

    @classmethod
    def from_models(cls, models: list[tuple[str, Any]], weights: list[float]) -> Self:
        return cls(Member(*model, weight) for model, weight in zip(models, weights, strict=True))

    def to_state(self) -> list[State]:
        return [member.to_state() for member in self]

    @property
    def networks(self) -> list[Any]:
        return [member.model for member in self if member.is_network]

    @property
    def weights(self) -> list[float]:
        return [member.weight for member in self]

    def with_weights(self, weights: Iterable[float]) -> Self:
        return type(self)(replace(m, weight=float(w)) for m, w in zip(self, weights, strict=True))

    def prune(self, keep: Any = None) -> Self:
        """Return the members with a non-zero weight and the model `keep`, by decreasing weight."""
        kept = (m for m in self if m.weight or m.weight_without_labels or m.model is keep)
        return type(self)(sorted(kept, key=lambda member: -member.weight))

    def predict(
        self, score: Callable[[Any], Scores], combine: Callable[[list[Scores], list[float]], Scores]
    ) -> Scores:
        """Call `score` on each model with a non-zero weight, and `combine` the results."""
        active = [member for member in self if member.weight]
        return combine([score(m.model) for m in active], [m.weight for m in active])

    def describe(self) -> list[dict[str, Any]]:
        """Return the members' entries for metrics.json."""
        return [member.describe() for member in self.prune()]


class EnsembleEvaluator(Protocol):
    """A validation set, whose `compute_loss` takes only the scores of `rows`."""

    @property
    def rows(self) -> Tensor: ...

    @property
    def standard_error(self) -> float: ...

    def compute_loss(self, split_scores: Tensor) -> Tensor: ...

    def compute_validation_score(self, scores: Tensor) -> tuple[float, ...]: ...


def sum_weighted(scores: Iterable[Tensor], weights: Iterable[float]) -> Tensor:
    """Return the weighted sum of `scores`, which is the scalar 0 if they are empty."""
    return sum(map(torch.mul, scores, weights), torch.zeros(()))


def get_default_weights(network_count: int, baseline_count: int) -> list[float]:
    """Return equal weights for the best networks, and 0 for all other members."""
    count = min(NUM_FINALISTS, network_count)
    return [1 / count] * count + [0.0] * (network_count - count + baseline_count)


def fit_ensemble(
    prior: Ensemble, scores: Sequence[Tensor], val: EnsembleEvaluator, network_count: int
) -> Ensemble:
    """Minimize the validation loss, with the weights regularized toward those of `prior`.

    The members after the first `network_count` are baselines. One that beats the ensemble on the
    selection metric by more than a standard error replaces it.
    """

    def compute_score(weights: list[float]) -> float:
        return val.compute_validation_score(sum_weighted(scores, weights))[0]

    val_scores = torch.stack([member_scores[val.rows] for member_scores in scores])
    best_weights = fit_ensemble_weights(val_scores, val.compute_loss, prior.weights)
    best_score = compute_score(best_weights) + val.standard_error
    for index in range(network_count, len(scores)):
        weights = [0.0] * len(scores)
        (weights[index],) = fit_ensemble_weights(val_scores[index, None], val.compute_loss, [1.0])
        if (score := compute_score(weights)) > best_score:
            best_weights, best_score = weights, score
    return prior.with_weights(best_weights)


def fit_ensemble_weights(
    scores: Tensor, compute_loss: Callable[[Tensor], Tensor], prior: list[float]
) -> list[float]:
    """Fit non-negative weights for `scores` [models, rows, outputs] to minimize the mean loss.

    The L2 penalty toward `prior` shrinks as rows are added, so a small validation set cannot move
    the weights far. For one model's logits, this is temperature scaling (Guo et al., 2017).
    """
    from scipy.optimize import minimize  # Its import takes 0.2 s, and prediction does not need it.

    # Without this preconditioning, one model's extreme scores would stop L-BFGS-B early.
    scale = scores.flatten(1).double().square().mean(1).sqrt().nan_to_num(1, 1).clamp(min=1).numpy()

    @torch.enable_grad()
    def compute_objective(values: np.ndarray) -> tuple[float, np.ndarray]:
        weights = torch.tensor(values / scale, dtype=scores.dtype, requires_grad=True)
        penalty = L2_PENALTY / scores.shape[1] * (weights - torch.tensor(prior)).square().sum()
        loss = compute_loss(torch.tensordot(weights, scores, 1)) + penalty
        return loss.item(), torch.autograd.grad(loss, weights)[0].numpy() / scale

    bounds = [(0, None)] * len(prior)
    result = minimize(compute_objective, prior * scale, jac=True, bounds=bounds, tol=1e-6)
    weights = result.x / scale
    return np.where(weights < MIN_WEIGHT, 0, weights.round(3)).tolist()
