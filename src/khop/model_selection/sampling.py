"""The memory check for full-batch training, and the schedule of mini-batch training."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np

from khop.data.graph_data import GraphData
from khop.errors import OptionError
from khop.model_selection.cost_model import estimate_training_bytes
from khop.models.config import ModelConfig
from khop.options.training import NetworkOptions
from khop.sampling.prefetch import get_prefetch_thread_count, prefetch_map
from khop.training.context import Context
from khop.training.devices import get_training_memory
from khop.utils.resources import format_gigabytes

MAX_MEMORY_FRACTION = 0.8
MIN_ROUND_STEPS, MAX_ROUND_STEPS = 8, 32
MIN_BATCH_SIZE, MAX_BATCH_SIZE, DEFAULT_BATCH_COUNT = 64, 1024, 16
EARLY_STOPPING_STEPS = 250
Sampled = TypeVar("Sampled")


def describe_memory_shortage(
    graph: GraphData, options: Any, num_outputs: int, context: Context
) -> str | None:
    """Return a note if full-batch training would not fit in memory, else None."""
    config = ModelConfig.from_options(options, NetworkOptions)
    required = estimate_training_bytes(config, graph, num_outputs)
    available = get_training_memory(context.device)
    if required <= MAX_MEMORY_FRACTION * available:
        return None
    return (
        "Training on sampled neighbourhoods: the whole graph would take about "
        f"{format_gigabytes(required)} of the {format_gigabytes(available)} of memory."
    )


def resolve_steps(config: ModelConfig, row_count: int) -> ModelConfig:
    """Set the batch size, and convert any number of epochs to steps."""
    if config.epochs and config.steps:
        raise OptionError("--epochs and --steps both set the length of training. Choose one.")
    default = 1 << (row_count // DEFAULT_BATCH_COUNT).bit_length()
    batch_size = config.batch_size or min(max(default, MIN_BATCH_SIZE), MAX_BATCH_SIZE)
    config |= ModelConfig(batch_size=batch_size)
    if config.epochs:
        config |= ModelConfig(steps=config.epochs * -(-row_count // batch_size))
    return config.drop("epochs")


class MiniBatchSchedule:
    """Shuffled passes over `rows`, in short rounds that the trainer treats as epochs.

    Validation and checkpoints follow each round. A batch depends only on its step number.
    """

    def __init__(self, config: ModelConfig, rows: np.ndarray, seed: int) -> None:
        self._rows, self.seed, self._max_steps = rows, seed, config.steps
        self._steps_per_pass = -(-len(rows) // config.batch_size)
        self.steps_per_round = min(max(self._steps_per_pass, MIN_ROUND_STEPS), MAX_ROUND_STEPS)
        self._shuffle = lru_cache(2)(lambda i: np.random.default_rng([seed, i]).permutation(rows))

    @property
    def trainer_options(self) -> dict[str, Any]:
        return {
            "epochs": self._max_steps and -(-self._max_steps // self.steps_per_round),
            "early_stopping_epochs": EARLY_STOPPING_STEPS // self.steps_per_round,
            "validation_interval": 1,
        }

    def count_steps(self, rounds: int) -> int:
        steps = rounds * self.steps_per_round
        return min(steps, self._max_steps or steps)

    def iterate_round(
        self, round_index: int, sample: Callable[[np.ndarray, int], Sampled]
    ) -> Iterator[tuple[np.ndarray, Sampled]]:
        """Yield `(rows, sample(rows, seed))` for each step of round `round_index`."""

        def load_batch(step: int) -> tuple[np.ndarray, Sampled]:
            pass_index, index = divmod(step, self._steps_per_pass)
            start, stop = (len(self._rows) * k // self._steps_per_pass for k in (index, index + 1))
            rows = self._shuffle(pass_index)[start:stop]
            return rows, sample(rows, (self.seed << 30) + 2 * step)

        steps = range(self.count_steps(round_index), self.count_steps(round_index + 1))
        return prefetch_map(load_batch, steps, get_prefetch_thread_count())
