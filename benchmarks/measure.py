"""Data paths, process measurement, argument parsing and table output for all benchmarks."""

import argparse
import os
import re
import resource
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CACHE = ROOT / "benchmarks" / ".cache"
DATA = Path(os.environ.get("KHOP_DATA", ROOT.parent / "shared" / "data")).resolve()
KHOP_COMMAND = (sys.executable, "-m", "khop")
COMPILE_MESSAGE = "Compiling"  # Printed by a process when Numba compiles a kernel.
MEMORY_LIMIT = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * 3 // 4

# Environment variables that would change a library's default configuration.
CLEARED_VARIABLES = {
    "OPENBLAS_CORETYPE",
    "OPENBLAS_L2_SIZE",
    "PYTHONDONTWRITEBYTECODE",
    "THP_MEM_ALLOC_ENABLE",
}
ALLOCATION_FAILURES = ("can't allocate memory", "MemoryError", "bad_alloc")


@dataclass(frozen=True)
class Usage:
    seconds: float
    peak_bytes: int
    output: str = ""  # Standard output and standard error.
    private_bytes: int = 0  # Peak anonymous memory (RssAnon), sampled every 50 ms.

    def parse_last_number(self) -> float:
        return float(self.output.split()[-1])


def run_command(*command: object, **variables: str) -> Usage:
    """Measure a command in a fresh Linux process, with extra environment variables.

    Raises MemoryError if it exceeds MEMORY_LIMIT, and RuntimeError if it fails otherwise.
    """
    arguments = [str(argument) for argument in command]
    inherited_variables = {
        name: value for name, value in os.environ.items() if name not in CLEARED_VARIABLES
    }
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = subprocess.Popen(
            arguments,
            cwd=ROOT,
            env=inherited_variables | variables,
            stdout=log,
            stderr=log,
            preexec_fn=lambda: resource.setrlimit(
                resource.RLIMIT_DATA, (MEMORY_LIMIT, MEMORY_LIMIT)
            ),
        )
        private_samples = [0]
        threading.Thread(
            target=_sample_private_memory, args=(process.pid, private_samples), daemon=True
        ).start()
        _, status, resources = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        log.seek(0)
        output = log.read()
    if process.returncode:
        error_class = (
            MemoryError if any(marker in output for marker in ALLOCATION_FAILURES) else RuntimeError
        )
        raise error_class(
            f"{' '.join(arguments)} ended with status {process.returncode}:\n{output}"
        )
    return Usage(seconds, resources.ru_maxrss * 1024, output, max(private_samples))


def _sample_private_memory(pid: int, sizes: list[int]) -> None:
    with suppress(OSError, IndexError):  # The process has exited.
        while True:
            status = Path(f"/proc/{pid}/status").read_text()
            sizes.append(1024 * int(re.findall(r"RssAnon:\s*(\d+)", status)[0]))
            time.sleep(0.05)


def parse_names(description: str | None, choices: Sequence[str]) -> list[str]:
    """Parse a command line that consists of zero or more of `choices`."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(choices)}")
    names = parser.parse_args().names
    if unknown := set(names) - set(choices):
        parser.error(f"unknown name {min(unknown)!r}: choose from {', '.join(choices)}")
    return names


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, flushing each row as `rows` yields it."""
    print(f"\n## {title}\n")
    for header_row in header, ["---"] * len(header):
        print("|", " | ".join(header_row), "|")
    for row in rows:
        print("|", " | ".join(map(str, row)), "|", flush=True)


def format_time(seconds: float) -> str:
    return f"{seconds:.2f} s" if abs(seconds) >= 0.9995 else f"{seconds * 1e3:.3g} ms"


def format_usage(usage: Usage) -> str:
    return f"{format_time(usage.seconds)}, {usage.peak_bytes / 1e6:,.0f} MB"
