"""The training loss and validation score of a network on the rows of a database."""

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from khop.model_selection.sampling import MiniBatchSchedule
from khop.models.config import ModelConfig
from khop.models.rows.loader import RowBatch, RowLoader
from khop.models.rows.network import RowNetwork
from khop.training import Objective

if TYPE_CHECKING:
    from khop.tasks.rows.task import RowTask


class RowObjective(Objective):
    """An epoch is one round of a `MiniBatchSchedule`, and `state` is the next round."""

    network: RowNetwork
    state = 0

    def __init__(self, config: ModelConfig, task: "RowTask") -> None:
        self.task, self.loader = task, RowLoader(task.inputs, config)
        self.network = RowNetwork(config, self.loader.shape, task.heads.num_outputs)
        self._schedule = MiniBatchSchedule(config, task.train_rows, task.options.seed)
        self._val = task.val_sample

    def losses(self) -> Iterator[Tensor]:
        task, group = self.task, self.task.context.process_group
        batches = self._schedule.iterate_round(
            self.state, lambda rows, _: self.loader.load_batch(rows[group.shard])
        )
        self.state += 1
        for rows, batch in batches:
            scores = group.pad_shard(self.network(batch), len(rows))
            yield task.heads.compute_loss(
                scores, task.labels[torch.from_numpy(rows)].to(scores.device)
            )

    def validate(self) -> tuple[float, ...]:
        scores = torch.zeros_like(self.task.labels.values)
        for rows, batch in self._val_batches:
            scores[rows] = self.network(batch).cpu()
        return self._val.compute_validation_score(scores)

    @cached_property
    def _val_batches(self) -> list[tuple[np.ndarray, RowBatch]]:
        batches = self.loader.split_for_prediction(self._val.rows.numpy())
        return [(rows, self.loader.load_batch(rows)) for rows in batches]
