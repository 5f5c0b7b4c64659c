"""The choice of an operator's backend, by the device of its input.

- "numba": khop's kernels, on the CPU.
- "triton": khop's kernels, on a CUDA device where they pass the self-check, whose result is
  cached on disk.
- "torch": PyTorch's built-in operators, on any other device.
"""

import hashlib
import logging
import os
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

Backend = Literal["numba", "triton", "torch"]
# Overrides for tests and the self-check: for all tensors, and for CUDA tensors.
forced_backend: Backend | None = None
forced_cuda_backend: Backend | None = None
PASSED, FAILED = "passed", "failed: "
TIMEOUT_SECONDS = 300
CHECK_COMMAND = [sys.executable, "-m", "khop.training.kernel_check"]
_PACKAGE = Path(__file__).parents[2]
_logger = logging.getLogger("khop")
_check_results: dict[int, bool] = {}


def get_backend(x: Tensor) -> Backend:
    if forced_backend:
        return forced_backend
    if x.is_cuda:
        return forced_cuda_backend or ("triton" if is_triton_usable(x.device.index) else "torch")
    return "numba" if x.is_cpu else "torch"


def is_triton_usable(index: int) -> bool:
    if index not in _check_results:
        is_enabled = os.environ.get("KHOP_TRITON") != "0" and find_spec("triton") is not None
        _check_results[index] = is_enabled and check_device(torch.device("cuda", index))
    return _check_results[index]


def check_device(device: torch.device) -> bool:
    """Return whether `device` passes the self-check, cached on disk. Log a failure."""
    path, result = _get_cache_path(device), ""
    with suppress(OSError, ValueError):
        result = path.read_text("utf-8")
    if not result.startswith((PASSED, FAILED)):
        result = _run_check(device)
        if result.startswith((PASSED, FAILED)):
            with suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(result, "utf-8")
    if result != PASSED:
        retry = f" Delete {path} to check again." if path.exists() else ""
        _logger.warning(
            "khop: the self-check of the Triton kernels on %s %s. Using PyTorch's slower "
            "operators instead.%s", device, result.rstrip("."), retry,
        )  # fmt: skip
    return result == PASSED


def _run_check(device: torch.device) -> str:
    """Run the check in a subprocess, since a faulty kernel would corrupt the CUDA context."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(_PACKAGE.parent), *sys.path])}
    try:
        process = subprocess.run(
            [*CHECK_COMMAND, str(device)], capture_output=True, text=True, errors="replace",
            env=environment, stdin=subprocess.DEVNULL, timeout=TIMEOUT_SECONDS,
        )  # fmt: skip
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"did not finish: {error}"
    if process.returncode or not process.stdout.strip():  # For example, the GPU is out of memory.
        cause = process.stderr.strip().rpartition("\n")[2][:200]
        return f"did not finish (status {process.returncode}): {cause}"
    return process.stdout.strip().rpartition("\n")[2]


def _get_cache_path(device: torch.device) -> Path:
    """Return a path keyed by the GPU, driver, library versions and kernel sources."""
    driver = Path("/proc/driver/nvidia/version")
    key = (
        torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        driver.read_bytes() if driver.exists() else None,
        str(torch.__version__),
        sys.version,
        [package.version for package in distributions(name="triton")],  # Some builds rename it.
        [path.read_bytes() for path in sorted(_PACKAGE.glob("kernels/cuda/*.py"))],
    )
    directory = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    return directory / "khop" / f"triton-{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.txt"
