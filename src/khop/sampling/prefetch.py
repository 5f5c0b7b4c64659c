"""Prefetching on background threads."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch

from khop.kernels.cpu.compiler.launch import disable_kernel_parallelism

T = TypeVar("T")
R = TypeVar("R")


def get_prefetch_thread_count() -> int:
    """Return the number of threads that sample batches during training."""
    return min((torch.get_num_threads() + 2) // 4, 4)


def prefetch_map(function: Callable[[T], R], items: Iterable[T], num_workers: int) -> Iterator[R]:
    """Yield `map(function, items)`, computing up to `num_workers` results in advance."""
    if not num_workers:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(num_workers, "khop", disable_kernel_parallelism) as pool:
        pending: deque[Future[R]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > num_workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
