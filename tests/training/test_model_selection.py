from functools import partial

import numpy as np
import pytest
import torch
from scipy.optimize import nnls
from torch.nn.functional import cross_entropy, mse_loss

from khop.model_selection.ensemble import L2_PENALTY, fit_ensemble_weights
from khop.model_selection.successive_halving import Trial, compute_budget, run_successive_halving
from khop.models.config import ModelConfig
from tests.training.objectives import create_trainer


def create_trials(trainers, epoch_cost):
    return [Trial(ModelConfig(), trainer, epoch_cost) for trainer in trainers]


def test_successive_halving_allocates_the_budget_to_the_best_trials():
    trainers, costs = [create_trainer(lr=lr) for lr in (1e-5, 4e-3, 1e-4, 2e-3)], []
    run_successive_halving(create_trials(trainers, 2.0), 600, costs.append)
    assert [trainer.epoch for trainer in trainers] == [25, 125, 25, 125]
    assert sum(costs) == 600


def test_unused_budget_after_early_stopping_is_reallocated_to_pruned_trials():
    trainers = [create_trainer(lr=0.01, best_slope=slope) for slope in (0.5, 0.6, 50.0)]
    run_successive_halving(create_trials(trainers, 1.0), 600, lambda cost: None)
    assert trainers[0].is_finished and trainers[1].is_finished
    assert sum(trainer.epoch for trainer in trainers) == pytest.approx(600, abs=5)


def test_higher_epoch_cost_gives_a_larger_budget_and_fewer_trials():
    small_budget, small_trial_count = compute_budget([1e6] * 5, "standard")
    large_budget, large_trial_count = compute_budget([1e9] * 5, "standard")
    assert small_budget < large_budget == 200e9
    assert (small_trial_count, large_trial_count) == (5, 3)


@pytest.mark.parametrize(("row_count", "expected"), [(20_000, [0.5, 0, 1]), (3, [1, 0, 0])])
def test_ensemble_weights_calibrate_and_stay_near_the_prior_for_few_rows(row_count, expected):
    generator = torch.Generator().manual_seed(0)
    first, noise, second = torch.randn(3, row_count, 4, generator=generator)
    labels = torch.multinomial((first + second).softmax(1), 1, generator=generator)[:, 0]
    scores = torch.stack([2 * first, noise, second])
    weights = fit_ensemble_weights(scores, partial(cross_entropy, target=labels), [1.0, 0.0, 0.0])
    assert weights == pytest.approx(expected, abs=0.05 if row_count > 3 else 0.2)


@pytest.mark.parametrize("row_count", [50, 5000])
@pytest.mark.parametrize("correlation", [0.0, 0.9])
def test_ensemble_weights_match_non_negative_ridge_regression(row_count, correlation):
    rng, prior = np.random.default_rng(0), np.array([0.5, 0.5, 0, 0])
    x = rng.normal(size=(row_count, 4)) * (1 - correlation) ** 0.5
    x += rng.normal(size=(row_count, 1)) * correlation**0.5
    y = x @ [0.8, -1.5, 0.4, 1.2] + 0.1 * rng.normal(size=row_count)
    ridge = L2_PENALTY**0.5
    expected = nnls(np.vstack([x, ridge * np.eye(4)]), np.append(y, ridge * prior))[0]
    assert expected[1] == 0  # The non-negativity constraint is active.

    scores, target = torch.tensor(x.T[..., None]).float(), torch.tensor(y[:, None]).float()
    weights = fit_ensemble_weights(scores, partial(mse_loss, target=target), prior.tolist())
    assert weights == pytest.approx(expected, abs=0.01)
