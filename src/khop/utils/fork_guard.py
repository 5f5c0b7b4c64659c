"""Support for calling functions that use Polars in a forked process.

Polars' thread pool does not survive a fork and cannot be restarted, so a child that uses it
deadlocks. A child that was forked after the pool started runs each such call in a new interpreter.
`multiprocessing` cannot start that interpreter: it forbids children of daemonic pool workers, and
it would run an unguarded `__main__` module again.
"""

import os
import pickle
import re
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from pathlib import Path
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")
POLARS_THREAD_NAME = re.compile(rb"polars-\d|tokio|async-executor")

_has_polars_started = _is_polars_unusable = False


def fork_safe(function: Callable[P, R]) -> Callable[P, R]:
    """Decorate a public function that uses Polars. Its arguments and result must be picklable."""

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        if not _is_polars_unusable:
            return function(*args, **kwargs)
        output = subprocess.check_output(
            [sys.executable, "-c", f"import {__name__}; {__name__}._run_pickled_call()"],
            input=pickle.dumps(partial(wrapper, *args, **kwargs)),
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )
        result, error = pickle.loads(output)
        if error:
            raise error
        return result

    return wrapper


def _run_pickled_call() -> None:
    """Read a callable from stdin, and write its result or exception to stdout."""
    output, sys.stdout = sys.stdout.buffer, sys.stderr
    try:
        response = pickle.dumps((pickle.loads(sys.stdin.buffer.read())(), None))
    except Exception as error:
        response = pickle.dumps((None, error))
    with suppress(BrokenPipeError), output:  # The caller may have been terminated.
        output.write(response)


def _detect_polars_threads() -> None:
    global _has_polars_started
    if "polars" in sys.modules and not _has_polars_started:
        _has_polars_started = sys.platform != "linux"  # Only Linux exposes thread names.
        for name_file in Path("/proc/self/task").glob("*/comm"):
            with suppress(OSError):  # The thread has exited.
                _has_polars_started |= bool(POLARS_THREAD_NAME.match(name_file.read_bytes()))


def _update_after_fork() -> None:
    global _is_polars_unusable
    _is_polars_unusable = _has_polars_started


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_detect_polars_threads, after_in_child=_update_after_fork)
