"""The processes that `torchrun` has started, which train one model together."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from secrets import token_hex
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed, nn

from khop.errors import RankFailureError

RENDEZVOUS_TIMEOUT = timedelta(hours=2)  # One rank may still be encoding its store.
COLLECTIVE_TIMEOUT = timedelta(seconds=120)
POLL_SECONDS = 0.05


@dataclass(frozen=True)
class ProcessGroup:
    """Every rank draws the same batches, computes one shard of each, and gets the same model."""

    rank: int = 0
    size: int = 1
    group: Any = None

    @property
    def shard(self) -> slice:
        return slice(self.rank, None, self.size)

    def pad_shard(self, values: Tensor, row_count: int) -> Tensor:
        """Scatter this rank's rows into zeros. The gradients of a loss over all `row_count` rows
        then sum, across ranks, to those of a single process."""
        if self.size == 1:
            return values
        padded = values.new_zeros(row_count, *values.shape[1:])
        padded[self.shard] = values
        return padded

    def barrier(self) -> None:
        """Wait on the host for all ranks, up to RENDEZVOUS_TIMEOUT."""
        if self.size > 1:
            with self.translate_errors():
                distributed.all_reduce(torch.zeros(1))

    def broadcast(self, content: bytes) -> bytes:
        """Broadcast rank 0's `content`, as bytes because unpickling network data is unsafe."""
        if self.size == 1:
            return content
        with self.translate_errors():
            distributed.broadcast(size := torch.tensor(len(content)), 0, self.group)
            buffer = torch.empty(int(size), dtype=torch.uint8)
            if self.rank == 0:
                buffer = torch.tensor(np.frombuffer(content, np.uint8))
            distributed.broadcast(buffer, 0, self.group)
        return buffer.numpy().tobytes()

    def reduce_any(self, *flags: bool) -> list[bool]:
        """Return the logical OR of each of `flags` over all ranks."""
        if self.size == 1:
            return list(flags)
        with self.translate_errors():
            totals = torch.tensor(flags, dtype=torch.int32)
            distributed.all_reduce(totals, group=self.group)
        return totals.bool().tolist()

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if not isinstance(error, distributed.DistError) and "gloo" not in str(error).lower():
                raise
            message = f"Rank {self.rank} lost its connection to another rank."
            raise RankFailureError(message) from error


class GradientReducer:
    """Called with this rank's shard of a loss, returns the gradients summed over all ranks."""

    def __init__(self, network: nn.Module, process_group: ProcessGroup) -> None:
        self._process_group, self._parameters = process_group, list(network.parameters())
        self._ddp = None
        if process_group.size > 1:
            # DDP warns about a gradient of shape [n, 1] with the strides of a transposed matrix.
            for parameter in self._parameters:
                parameter.register_hook(lambda gradient: gradient.flatten().view(gradient.shape))
            process_group.barrier()
            with process_group.translate_errors():
                module, group = _LossWrapper(self._parameters), process_group.group
                self._ddp = nn.parallel.DistributedDataParallel(module, process_group=group)

    def __call__(self, loss: Tensor) -> list[Tensor]:
        if self._ddp is None:
            return list(torch.autograd.grad(loss, self._parameters, materialize_grads=True))
        self._ddp.zero_grad()
        with self._process_group.translate_errors():
            self._ddp(loss * self._process_group.size).backward()  # DDP averages.
        return [weight.grad for weight in self._parameters if weight.grad is not None]


class _LossWrapper(nn.Module):
    """DDP wraps only the loss, because each objective calls its network differently."""

    def __init__(self, weights: list[nn.Parameter]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(weights)

    def forward(self, loss: Tensor) -> Tensor:
        """Make `loss` depend on every weight, since DDP waits for all their gradients."""
        return loss + 0 * sum(weight.sum() for weight in self.weights)


@cache
def init_process_group() -> ProcessGroup:
    """Join the ranks that `torchrun` started. Without `torchrun`, the group has one process."""
    size = int(os.environ.get("WORLD_SIZE", 1)) if "TORCHELASTIC_RUN_ID" in os.environ else 1
    if size == 1:
        return ProcessGroup()
    if not distributed.is_initialized():
        store, rank, _ = next(distributed.rendezvous("env://", timeout=RENDEZVOUS_TIMEOUT))
        with ProcessGroup(rank, size).translate_errors():
            prefix = _agree_on_prefix(distributed.PrefixStore("khop", store), rank, size)
        store = distributed.PrefixStore(f"khop-{prefix}", store)
        has_gpus = torch.cuda.is_available() and distributed.is_nccl_available()
        backend = "cpu:gloo,cuda:nccl" if has_gpus else "gloo"
        distributed.init_process_group(backend, None, RENDEZVOUS_TIMEOUT, size, rank, store)
    group = distributed.new_group(timeout=COLLECTIVE_TIMEOUT)
    return ProcessGroup(distributed.get_rank(), size, group)


def _agree_on_prefix(store: Any, rank: int, size: int) -> str:
    """Return a new key prefix, since the store keeps stale rank addresses after a restart.

    `TORCHELASTIC_RESTART_COUNT` does not work, because each machine counts its own restarts. So
    each rank posts a random request, which no earlier rank 0 can have answered.
    """
    token = token_hex(8)
    if rank != 0:
        store.set(f"request/{rank}", token)
        prefix = store.get(f"reply/{token}").decode()
        store.set(f"received/{prefix}/{rank}", "1")
        return prefix
    pending, deadline = list(range(1, size)), time.monotonic() + RENDEZVOUS_TIMEOUT.total_seconds()
    while pending := [other for other in pending if not store.check([f"received/{token}/{other}"])]:
        if time.monotonic() > deadline:
            raise RankFailureError(
                f"Rank {pending[0]} did not join within {RENDEZVOUS_TIMEOUT} (h:mm:ss)."
            )
        for other in pending:
            if store.check([f"request/{other}"]):
                store.set(f"reply/{store.get(f'request/{other}').decode()}", token)
        time.sleep(POLL_SECONDS)
    return token
