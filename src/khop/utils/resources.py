"""The memory and CPU limits of this process."""

import ctypes
import math
import os
import sys
from contextlib import suppress
from functools import cache
from itertools import chain
from pathlib import Path

import psutil

CGROUP_FILE, CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
M_ARENA_MAX = -8  # From glibc's malloc.h.
THREAD_COUNT_VARIABLES = {
    "numpy": "OPENBLAS_NUM_THREADS",
    "polars": "POLARS_MAX_THREADS",
    "torch": "OMP_NUM_THREADS",
}


def get_memory_limit() -> int:
    """Return the minimum of physical memory, the cgroup limits and the rlimits, in bytes.

    Free memory is not used, so that results do not depend on the machine's load.
    """
    limits = [psutil.virtual_memory().total]
    with suppress(AttributeError):  # These rlimits are platform-specific.
        rlimits = psutil.RLIMIT_DATA, psutil.RLIMIT_AS
        limits += [psutil.Process().rlimit(rlimit)[0] for rlimit in rlimits]
    v2_rows = _read_cgroup_files(CGROUP_FILE, CGROUP_ROOT, "memory.max")
    v1_rows = _read_cgroup_files(CGROUP_FILE, CGROUP_ROOT / "memory", "memory.limit_in_bytes")
    return min(limit for limit in chain(limits, *v2_rows, *v1_rows) if limit > 0)


def limit_malloc_arenas() -> None:
    """Under an address-space limit, stop glibc from reserving 64 MB for each new thread."""
    with suppress(AttributeError):  # These rlimits are platform-specific.
        if psutil.Process().rlimit(psutil.RLIMIT_AS)[0] != psutil.RLIM_INFINITY:
            ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)


def apply_cpu_quota(thread_count: int) -> int:
    """Return the minimum of `thread_count` and the container's CPU quota, rounded up."""
    v2_rows = _read_cgroup_files(CGROUP_FILE, CGROUP_ROOT, "cpu.max")
    v1_rows = _read_cgroup_files(
        CGROUP_FILE, CGROUP_ROOT / "cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"
    )
    rows = [row for row in v2_rows + v1_rows if len(row) == 2]
    return min([thread_count, *(math.ceil(quota / period) for quota, period in rows if quota > 0)])


def limit_thread_pools(threads: int | None) -> None:
    """Set the thread counts of libraries that are not imported yet. Each reads its variable once.

    `threads` overrides the environment, and the environment overrides the CPU quota.
    """
    cpu_count = os.cpu_count() or 1
    quota = apply_cpu_quota(cpu_count)
    for library, variable in THREAD_COUNT_VARIABLES.items():
        if library in sys.modules:
            continue
        if threads:
            os.environ[variable] = str(threads)
        elif quota < cpu_count:
            # PyTorch's default is the number of physical cores, which a quota must not raise.
            default = psutil.cpu_count(logical=library != "torch") or quota
            os.environ.setdefault(variable, str(min(quota, default)))


@cache
def _read_cgroup_files(cgroup_file: Path, root: Path, *names: str) -> list[list[int]]:
    """Return the integers in the files `names` of this process's cgroups and their ancestors."""
    rows = []
    for line in cgroup_file.read_text().splitlines() if cgroup_file.exists() else []:
        group = Path(line.split(":", 2)[2].lstrip("/"))
        for directory in group, *group.parents:
            with suppress(OSError, ValueError):  # A file is absent or contains "max".
                text = " ".join((root / directory / name).read_text() for name in names)
                rows.append(list(map(int, text.split())))
    return rows


def format_gigabytes(num_bytes: float) -> str:
    return f"{num_bytes / 1e9:,.1f} GB"
