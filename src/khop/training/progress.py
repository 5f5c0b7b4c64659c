"""A run's logger and progress bar."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from khop.errors import escape_control_characters

LOG_INTERVAL_SECONDS = 10


class _PrintableFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return escape_control_characters(super().format(record))


def create_logger(quiet: bool = True) -> logging.Logger:
    """Return a logger that writes to stderr or, if `quiet`, propagates to the logger "khop".

    Each call creates a new logger, so that estimators in different threads can differ in `quiet`.
    """
    logger = logging.Logger("khop", logging.NOTSET if quiet else logging.INFO)
    if quiet:
        logger.parent = logging.getLogger("khop")
    else:
        logger.addHandler(handler := logging.StreamHandler())
        handler.setFormatter(_PrintableFormatter())
    return logger


@contextmanager
def track_progress(
    logger: logging.Logger, total: float, allow_bar: bool
) -> Iterator[Callable[[float], None]]:
    """Yield a progress callback, which draws a bar on a terminal and otherwise logs lines."""
    if allow_bar and logger.handlers and sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True, refresh_per_second=4) as bar:
            task = bar.add_task("Training", total=total)
            yield lambda amount: bar.advance(task, amount)
        return

    start = last_logged = time.monotonic()
    completed = 0.0

    def advance(amount: float) -> None:
        nonlocal completed, last_logged
        completed, now = min(total, completed + amount), time.monotonic()
        if now - last_logged >= LOG_INTERVAL_SECONDS:
            remaining = (now - start) * (total - completed) / completed
            logger.info("Training: %.0f%%, up to %.0f s left", 100 * completed / total, remaining)
            last_logged = now

    yield advance
