"""A one-parameter objective for the tests of the trainer and of successive halving."""

from functools import partial

import torch
from torch.nn.functional import dropout, mse_loss

from khop.training import Objective, Trainer


class LinearObjective(Objective):
    """Fits y = 3x with noise, in two batches. The validation score peaks at `best_slope`."""

    def __init__(self, best_slope=3.0, loss_scale=1.0):
        self.network = torch.nn.Linear(1, 1, bias=False)
        self.best_slope, self.loss_scale = best_slope, loss_scale

    def losses(self):
        for x in torch.randn(2, 16, 1):
            yield self.loss_scale * mse_loss(self.network(x), 3 * x + dropout(x, 0.1) - x)

    def validate(self):
        return (-abs(self.network.weight.item() - self.best_slope),)


def create_trainer(lr=0.05, epochs=None, tolerance=0.0, **objective_options):
    create_objective = partial(LinearObjective, **objective_options)
    return Trainer(
        create_objective, lr=lr, weight_decay=0, seed=0, epochs=epochs, tolerance=tolerance
    )
