"""The device that networks run on. Tables, splits, baselines and metrics stay on the host."""

import logging
import math
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from khop.errors import OptionError
from khop.graph.devices import CPU
from khop.utils.resources import get_memory_limit

MIN_ROWS_FOR_GPU = 10_000  # With fewer rows, CUDA initialization takes longer than it saves.
_logger = logging.getLogger("khop")
_rng_lock = threading.RLock()

if hasattr(os, "register_at_fork"):  # A child must not inherit a lock that is held.
    os.register_at_fork(
        before=_rng_lock.acquire,
        after_in_parent=_rng_lock.release,
        after_in_child=_rng_lock.release,
    )


def select_device(name: str | None, row_count: float = math.inf) -> torch.device:
    """Return the device `name`, or by default a working CUDA device unless `row_count` is small."""
    if name:
        return _probe_device(str(name).lower())
    is_distributed = "LOCAL_RANK" in os.environ
    if (row_count < MIN_ROWS_FOR_GPU and not is_distributed) or not torch.cuda.is_available():
        return CPU
    try:
        return _probe_device("cuda")
    except OptionError as error:
        if is_distributed:  # All ranks must use the same type of device.
            raise
        _logger.warning("khop: using the CPU, because the GPU failed: %s", error.__cause__)
        return CPU


def _probe_device(name: str) -> torch.device:
    """Return the device `name` after testing it. Under `torchrun`, "cuda" is this rank's GPU."""
    if name == "cuda" and "LOCAL_RANK" in os.environ:
        name += f":{os.environ['LOCAL_RANK']}"
    try:
        # A copy alone succeeds on a GPU for which this build of PyTorch has no kernels.
        probe = torch.ones(2, 2).to(name)
        (probe @ probe).sum().item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")[:200]
        raise OptionError(f"--device {name} cannot be used: {cause}. Try --device cpu.") from error
    return probe.device


def get_training_memory(device: torch.device) -> int:
    """Return the smaller of the host's and `device`'s memory limit, in bytes."""
    if device.type != "cuda":
        return get_memory_limit()
    return min(get_memory_limit(), torch.cuda.get_device_properties(device).total_memory)


@contextmanager
def fork_cpu_rng() -> Iterator[None]:
    """Lock PyTorch's CPU generator, which all threads share, and restore its state on exit."""
    with _rng_lock, torch.random.fork_rng(devices=[]):
        yield


@contextmanager
def fork_device_rng(device: torch.device) -> Iterator[None]:
    """Seed the generator of `device` from the CPU generator, and restore its state on exit."""
    if device.type not in ("cuda", "mps", "xpu"):
        yield
        return
    module = torch.get_device_module(device)
    previous_state = module.get_rng_state(device)
    module.manual_seed(int(torch.randint(2**62, ())))
    try:
        yield
    finally:
        module.set_rng_state(previous_state, device)
