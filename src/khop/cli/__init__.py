"""The `khop` command, which translates arguments into estimator calls."""

import gc
import os
import re
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from io import TextIOWrapper
from itertools import pairwise
from typing import NoReturn

from cyclopts import CycloptsError

from khop.cli import demo, inference, training  # noqa: F401  (Registers their commands.)
from khop.cli.app import dispatch_command
from khop.errors import KhopError, RankFailureError, escape_control_characters
from khop.utils.resources import limit_malloc_arenas, limit_thread_pools

# A message may repeat a database URL that was given to the wrong option, even as a path.
PASSWORD_PATTERNS = r"(?i)(password=)\S+", r"(\w\w:/+[^\s:/]*:).*(?=@)"


def run(arguments: Sequence[str]) -> int:
    """Run one command and return its exit status."""
    # The parser would mistake a value such as -1,-1 for an option.
    arguments = [
        f" {token}" if previous == "--fanout" and token.startswith("-1,") else token
        for previous, token in pairwise(["", *arguments])
    ]
    try:
        limit_thread_pools(None)
        dispatch_command(arguments)
    except (KhopError, CycloptsError) as error:
        return _report_error(error, 2)
    except RankFailureError as error:
        return _report_error(error, 1)
    except BrokenPipeError:  # A reader such as `head` closed the pipe.
        return 128 + 13  # SIGPIPE, which `signal` does not define on Windows.
    except OSError as error:
        return _report_error(f"{error.filename or 'I/O error'}: {error.strerror or error}.", 2)
    except MemoryError:
        return _report_error("Out of memory. For large graphs, see `khop prepare --help`.", 2)
    except KeyboardInterrupt as interrupt:
        return 128 + getattr(interrupt, "number", signal.SIGINT)
    return 0


def _report_error(message: object, exit_status: int) -> int:
    for pattern in PASSWORD_PATTERNS:
        message = re.sub(pattern, r"\1***", str(message))
    with suppress(OSError):  # stderr may be redirected to a full disk.
        print(f"khop: {escape_control_characters(message)}", file=sys.stderr, flush=True)
    return exit_status


def main() -> NoReturn:
    # Importing PyTorch creates a million objects. Scanning them in garbage collection and freeing
    # them at exit would take 20% of a small run's time. This threshold and `os._exit` avoid both.
    gc.set_threshold(1_000_000)
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # Huge pages reduce page faults.
    limit_malloc_arenas()
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    os._exit(run(sys.argv[1:]))
