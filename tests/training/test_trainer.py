import math
from unittest.mock import Mock

import pytest
import torch

from khop.training import Trainer
from tests.training.objectives import LinearObjective, create_trainer


def test_early_stopping_keeps_the_best_weights():
    trainer = create_trainer(lr=0.01, best_slope=1.0)
    trainer.train(10_000)
    assert trainer.epoch == trainer.best_epoch + 150
    assert trainer.best_weights()["weight"].item() == pytest.approx(1, abs=0.06)


def test_later_epoch_within_the_tolerance_is_preferred():
    trainer = create_trainer(lr=0.01, tolerance=0.5, best_slope=1.0)
    trainer.train(10_000)
    assert trainer.best_weights()["weight"].item() == pytest.approx(1.45, abs=0.05)


def test_incremental_training_equals_a_single_call():
    single_call, incremental = create_trainer(epochs=43), create_trainer(epochs=43)
    single_call.train(1000)
    while not incremental.is_finished:
        torch.rand(1)  # The global generator must have no effect.
        incremental.train(7)
    assert incremental.epoch == single_call.epoch == 43
    assert torch.equal(incremental.best_weights()["weight"], single_call.best_weights()["weight"])


def test_divergence_stops_training_at_the_first_validation():
    trainer = create_trainer(loss_scale=math.nan)
    trainer.train(100)
    assert (trainer.epoch, trainer.best_epoch) == (5, 0)


def test_parameters_are_restored_when_validation_raises():
    objective = LinearObjective()
    objective.validate = Mock(side_effect=ValueError("validation failed"))
    data_pointer = objective.network.weight.data_ptr()
    with pytest.raises(ValueError, match="validation failed"):
        Trainer(lambda: objective, lr=0.1, weight_decay=0, seed=0).train(5)
    assert objective.network.weight.data_ptr() == data_pointer
