"""Adam with an exponential moving average of the weights, validation and early stopping."""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam  # The optimizer classes would import Dynamo, which takes 1.3 s.

from khop.errors import DivergenceError
from khop.graph.devices import to_device
from khop.ops.backends.selection import get_backend
from khop.ops.registry import foreach_lerp_, tree_map_only
from khop.training.context import Context
from khop.training.cuda_graph import CudaGraphStep
from khop.training.devices import fork_cpu_rng, fork_device_rng
from khop.training.distributed import GradientReducer
from khop.utils.state import State

VALIDATION_INTERVAL = 5
EARLY_STOPPING_EPOCHS = 150
LR_WARMUP_STEPS = 15  # Adam's parameter updates are large, and harm a deep network.


class Objective:
    """A network with its training loss and validation score."""

    network: nn.Module
    state: Any = None
    """Everything that persists between epochs, as tensors and JSON values. It is checkpointed."""
    is_capturable = False
    """Whether an epoch is one small step with no host-side decisions, as a CUDA graph needs."""

    def losses(self) -> Iterator[Tensor]:
        """Yield the loss of this rank's shard for each batch of one epoch."""
        raise NotImplementedError

    def validate(self) -> tuple[float, ...]:
        """Return the validation score. Higher is better, and later entries break ties."""
        return (0.0,)


class Trainer:
    """A resumable training loop. Each trainer has its own random state, so its weights do not
    depend on how its epochs are interleaved with those of other trainers."""

    def __init__(
        self,
        create_objective: Callable[[], Objective],
        *,
        lr: float,
        weight_decay: float,
        seed: int,
        epochs: int | None = None,
        tolerance: float = 0.0,
        early_stopping_epochs: int = EARLY_STOPPING_EPOCHS,
        validation_interval: int = VALIDATION_INTERVAL,
        context: Context | None = None,
    ) -> None:
        """Train for `epochs` or, if that is None, until the validation score stops improving.

        A later epoch is preferred while it scores within `tolerance` of the maximum, because on a
        small validation set the maximum is mostly noise.
        """
        self.lr, self.weight_decay, self.epochs = lr, weight_decay, epochs
        self.tolerance, self.early_stopping_epochs = tolerance, early_stopping_epochs
        self.validation_interval, self._context = validation_interval, context or Context()
        self._rng_state = torch.Generator().manual_seed(seed).get_state()
        with self._use_rng_state():
            self.objective = create_objective()
        network = self.objective.network.to(self._context.device)
        self._parameters: list[Tensor] = list(network.parameters())
        self._adam_moments = [[torch.zeros_like(p) for p in self._parameters] for _ in range(2)]
        self._adam_steps = [p.new_zeros(()) for p in self._parameters]
        self._ema_parameters = [p.detach().clone() for p in self._parameters]
        self._best_parameters = self._ema_parameters
        self._step_count = self.epoch = self.best_epoch = self._max_score_epoch = 0
        self.score: tuple[float, ...] = (-math.inf,)  # The maximum so far.
        self.diverged = False
        self._history: list[tuple[bool, list[float]]] = []  # Divergence and score of each epoch.
        self._is_finite = to_device(torch.tensor(True), self._context.device)
        self._compute_gradients = GradientReducer(network, self._context.process_group)
        if state := self._context.checkpoints.register(self._to_state):
            self._load_state(state)

    @property
    def is_finished(self) -> bool:
        if self.diverged:
            return True
        if self.epochs:
            return self.epoch >= self.epochs
        limit = max(self.early_stopping_epochs, self._max_score_epoch // 2)
        return self.epoch - self._max_score_epoch >= limit

    @property
    def learning_curve(self) -> list[tuple[int, float]]:
        """The epoch and score of each validation."""
        return [(epoch, score[0]) for epoch, (_, score) in enumerate(self._history, 1) if score]

    def train(self, epochs: int, on_epoch: Callable[[], None] = lambda: None) -> None:
        """Continue for `epochs`, rounded up to the next validation, or until finished."""
        last_epoch = self.epoch + epochs + -epochs % self.validation_interval
        with self._context.checkpoints.defer_signal():
            while self.epoch < last_epoch and not self.is_finished:
                self.epoch += 1
                if self.epoch > len(self._history):
                    self._run_epoch()
                else:
                    self._update_best_epoch()
                on_epoch()

    def best_weights(self) -> dict[str, Tensor]:
        """Return the network's state dict at `best_epoch`."""
        if not self.best_epoch:
            raise DivergenceError
        with self._swap_weights(self._best_parameters):
            return {name: x.cpu() for name, x in self.objective.network.state_dict().items()}

    def _to_state(self) -> State:
        adam_state = self._adam_moments, self._adam_steps
        optimizer = [*adam_state, self._ema_parameters, self._best_parameters, self._is_finite]
        return {
            "weights": self._parameters,
            "optimizer": optimizer,
            "objective": self.objective.state,
            "progress": [self._rng_state, self._step_count, self._history],
        }

    def _load_state(self, state: State) -> None:
        move = partial(tree_map_only, Tensor, partial(to_device, device=self._context.device))
        optimizer, self.objective.state = move([state["optimizer"], state["objective"]])
        self._adam_moments, self._adam_steps, *snapshots, self._is_finite = optimizer
        self._ema_parameters, self._best_parameters = snapshots
        self._rng_state, self._step_count, self._history = state["progress"]
        for parameter, weight in zip(self._parameters, state["weights"], strict=True):
            parameter.data.copy_(weight)

    def _run_epoch(self) -> None:
        context, has_diverged, score = self._context, False, []
        self.objective.network.train()
        captured_step = self._captured_step
        with self._use_rng_state(), fork_device_rng(context.device), torch.enable_grad():
            for is_finite, gradients in [captured_step()] if captured_step else self._run_batches():
                self._is_finite &= is_finite
                self._update_parameters(gradients)
            # The host synchronizes with the device only here.
            if self.epoch % self.validation_interval == 0 or self.epoch == self.epochs:
                sums = torch.stack([x.sum() for x in self._ema_parameters])
                self._is_finite &= sums.isfinite().all()
                has_diverged, score = not self._is_finite, self._validate()
        has_signal = bool(context.checkpoints.received_signal)
        has_diverged, should_stop = context.process_group.reduce_any(has_diverged, has_signal)
        self._history.append((has_diverged, score))
        if self._update_best_epoch():
            self._best_parameters = [average.clone() for average in self._ema_parameters]
        context.checkpoints.on_epoch_end(should_stop)

    def _run_batches(self) -> Iterator[tuple[Tensor, list[Tensor]]]:
        for loss in self.objective.losses():
            yield loss.isfinite(), self._compute_gradients(loss)

    @cached_property
    def _captured_step(self) -> CudaGraphStep | None:
        first = self._parameters[0]
        if not (self.objective.is_capturable and first.is_cuda and get_backend(first) == "triton"):
            return None
        with torch.random.fork_rng([first.device]), torch.enable_grad():
            return CudaGraphStep(lambda: next(self._run_batches()))

    @torch.no_grad()
    def _update_parameters(self, gradients: list[Tensor]) -> None:
        self._step_count += 1
        adam(
            self._parameters,
            [gradient.contiguous() for gradient in gradients],
            self._adam_moments[0],
            self._adam_moments[1],
            [],
            self._adam_steps,
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.99,
            lr=self.lr * min(1, self._step_count / LR_WARMUP_STEPS),
            weight_decay=self.weight_decay,
            eps=1e-8,
            maximize=False,
        )
        # Averaging about the last tenth of the steps replaces learning rate decay, and does not
        # need the total number of steps.
        foreach_lerp_(self._ema_parameters, self._parameters, 10 / (self._step_count + 9))

    def _validate(self) -> list[float]:
        self.objective.network.eval()
        with torch.no_grad(), self._swap_weights(self._ema_parameters):
            score = json.dumps(list(map(float, self.objective.validate())))
        # Processors round differently, and all ranks must stop at the same epoch.
        return json.loads(self._context.process_group.broadcast(score.encode()))

    def _update_best_epoch(self) -> bool:
        """Apply the recorded result of the current epoch, and return whether it is the best."""
        self.diverged, values = self._history[self.epoch - 1]
        if self.diverged or not (score := tuple(values)) or not all(map(math.isfinite, score)):
            return False
        if score > self.score:
            self.score, self._max_score_epoch = score, self.epoch
        if self._max_score_epoch == self.epoch or score[0] > self.score[0] - self.tolerance:
            self.best_epoch = self.epoch
        return self.best_epoch == self.epoch

    @contextmanager
    def _swap_weights(self, weights: list[Tensor]) -> Iterator[None]:
        previous = [parameter.data for parameter in self._parameters]
        for parameter, weight in zip(self._parameters, weights, strict=True):
            parameter.data = weight
        try:
            yield
        finally:
            for parameter, weight in zip(self._parameters, previous, strict=True):
                parameter.data = weight

    @contextmanager
    def _use_rng_state(self) -> Iterator[None]:
        with fork_cpu_rng():
            torch.set_rng_state(self._rng_state)
            yield
            self._rng_state = torch.get_rng_state()
