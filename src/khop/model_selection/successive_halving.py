"""Successive halving (Jamieson & Talwalkar, 2016), with a budget in the cost model's units."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from statistics import mean
from typing import Protocol

from khop.errors import DivergenceError
from khop.models.config import ModelConfig
from khop.options.training import Effort
from khop.training import Trainer
from khop.training.context import Context
from khop.training.progress import track_progress

NUM_FINALISTS = 2  # An ensemble of two networks beats one network that trains twice as long.
# For each effort: the budget, and the minimum number of epochs for each finalist.
BUDGETS = {"quick": (5e9, 40), "standard": (2e10, 100), "thorough": (1e11, 400)}
MIN_TRIAL_EPOCHS = 20  # A shorter trial does not predict the final score.
EXTRA_TRIAL_BUDGET_FRACTION = 0.25


@dataclass(frozen=True, eq=False)
class Trial:
    config: ModelConfig
    trainer: Trainer
    epoch_cost: float


class SearchProblem(Protocol):
    @property
    def full_batch_steps_per_epoch(self) -> float:
        """The number of full-batch steps that one epoch is equivalent to."""

    @property
    def extra_trial(self) -> ModelConfig | None:
        """Overrides for the best config, to be trained as one more trial after the search."""

    def estimate_epoch_cost(self, config: ModelConfig) -> float: ...

    def create_trainer(self, config: ModelConfig) -> Trainer: ...


def run_search(
    problem: SearchProblem, search_space: list[ModelConfig], effort: Effort, context: Context
) -> list[Trial]:
    """Train as many configs, from the start of `search_space`, as `effort` allows.

    Returns the trials, the best first. One that diverged before any validation has `best_epoch` 0.
    """

    def create_trial(config: ModelConfig) -> Trial:
        return Trial(config, problem.create_trainer(config), problem.estimate_epoch_cost(config))

    if not search_space:  # The task has only baselines.
        return []
    configs = [c for index, c in enumerate(search_space) if c not in search_space[:index]]
    steps_per_epoch = problem.full_batch_steps_per_epoch
    costs = [problem.estimate_epoch_cost(config) / steps_per_epoch for config in configs]
    budget, trial_count = compute_budget(costs, effort)
    trials = list(map(create_trial, configs[:trial_count]))
    if all(trial.trainer.epochs for trial in trials):
        budget = sum((trial.trainer.epochs or 0) * trial.epoch_cost for trial in trials)
    extra_budget = budget * EXTRA_TRIAL_BUDGET_FRACTION * (problem.extra_trial is not None)
    allow_bar = context.process_group.size == 1
    with track_progress(context.logger, budget + extra_budget, allow_bar) as advance:
        run_successive_halving(trials, budget, advance)
        if problem.extra_trial is not None:
            config = _sort_by_score(trials)[0].config | problem.extra_trial
            if config not in configs[:trial_count]:
                trials.append(create_trial(config))
                run_successive_halving(trials[-1:], extra_budget, advance)
    if not any(trial.trainer.best_epoch for trial in trials):
        raise DivergenceError
    for trial in trials:
        if (trainer := trial.trainer).diverged:
            best = trainer.best_epoch
            outcome = f"keeps its weights of epoch {best}" if best else "is excluded"
            context.log_to_report(
                f"Training diverged by epoch {trainer.epoch}, so one {trial.config.model} network "
                f"{outcome}."
            )
    return _sort_by_score(trials)


def compute_budget(epoch_costs: list[float], effort: Effort) -> tuple[float, int]:
    """Return the budget for `effort`, and how many configs with `epoch_costs` fit in it."""
    min_budget, epochs = BUDGETS[effort]
    budget = max(min_budget, NUM_FINALISTS * epochs * mean(epoch_costs[:NUM_FINALISTS]))
    count = sum(MIN_TRIAL_EPOCHS * total <= budget / 3 for total in accumulate(epoch_costs))
    return budget, max(NUM_FINALISTS, count)


def run_successive_halving(
    trials: list[Trial], budget: float, on_progress: Callable[[float], None]
) -> None:
    """Train `trials` in rungs, each of which divides its budget equally and prunes the worse half.

    Budget left unused by early stopping is spent on later rungs, then on the best pruned trials.
    A trial with a fixed number of epochs runs them all.
    """
    remaining_budget = budget

    def consume_budget(cost: float) -> None:
        nonlocal remaining_budget
        remaining_budget -= cost
        on_progress(cost)

    survivors = trials
    rung_count = 1 + max(0, math.ceil(math.log2(len(trials) / NUM_FINALISTS)))
    for remaining_rungs in range(rung_count, 0, -1):
        rung_budget = remaining_budget / (2**remaining_rungs - 1)  # Doubles with each rung.
        active = [trial for trial in survivors if not trial.trainer.is_finished]
        for index, trial in enumerate(active):
            epochs = max(1, round(rung_budget / (len(active) - index) / trial.epoch_cost))
            previous = remaining_budget
            on_epoch = partial(consume_budget, trial.epoch_cost)
            trial.trainer.train(trial.trainer.epochs or epochs, on_epoch)
            rung_budget -= previous - remaining_budget
        survivors = _sort_by_score(survivors)[: max(NUM_FINALISTS, len(survivors) // 2)]
    for trial in _sort_by_score(trials):
        if (epochs := int(remaining_budget / trial.epoch_cost)) >= MIN_TRIAL_EPOCHS:
            trial.trainer.train(epochs, partial(consume_budget, trial.epoch_cost))


def _sort_by_score(trials: list[Trial]) -> list[Trial]:
    return sorted(trials, key=lambda trial: trial.trainer.score, reverse=True)
