"""Periodic checkpoints of a run's trainers, and the handling of stop signals."""

import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from khop.utils.state import State

MIN_SAVE_INTERVAL_SECONDS = 5.0
MAX_SAVE_TIME_FRACTION = 0.02


class StopSignal(KeyboardInterrupt):
    """Raised for SIGINT or SIGTERM."""

    def __init__(self, number: int) -> None:
        self.number = number


class CheckpointManager:
    """Training is deterministic, so a resumed run creates the same trainers in the same order.

    Each trainer loads its saved state, replays the scores of its recorded epochs, and continues.
    """

    def __init__(
        self, saved: Sequence[State] = (), write: Callable[[list[State]], None] | None = None
    ) -> None:
        self._saved, self._write = saved, write
        self._state_getters: list[Callable[[], State]] = []
        self._is_training, self._is_dirty = False, False
        self._next_save = time.monotonic() + MIN_SAVE_INTERVAL_SECONDS
        self.received_signal = 0

    def register(self, get_state: Callable[[], State]) -> State | None:
        """Add a trainer, and return its saved state if there is one."""
        if self._write:
            self._state_getters.append(get_state)
        return next(iter(self._saved[len(self._state_getters) - 1 :]), None)

    def on_epoch_end(self, should_stop: bool) -> None:
        self._is_dirty = True
        if should_stop or time.monotonic() >= self._next_save:
            self.save()
        if should_stop:
            raise StopSignal(self.received_signal or signal.SIGTERM)

    def save(self) -> None:
        if self._write and self._is_dirty:
            start, states = time.monotonic(), [get_state() for get_state in self._state_getters]
            self._write([*states, *self._saved[len(states) :]])
            now, self._is_dirty = time.monotonic(), False
            interval = max(MIN_SAVE_INTERVAL_SECONDS, (now - start) / MAX_SAVE_TIME_FRACTION)
            self._next_save = now + interval

    @contextmanager
    def defer_signal(self) -> Iterator[None]:
        """Defer the first stop signal within this context to the end of the epoch."""
        self._is_training = True
        try:
            yield
        except BaseException:
            self._is_dirty = False  # A partial epoch cannot be resumed.
            raise
        finally:
            self._is_training = False

    @contextmanager
    def handle_signals(self) -> Iterator[None]:
        """Save a checkpoint before a stop signal within this context ends the run."""

        def handle_signal(signal_number: int, _: Any) -> None:
            is_first, self.received_signal = not self.received_signal, signal_number
            if not (self._is_training and is_first):
                raise StopSignal(signal_number)

        is_main_thread = threading.current_thread() is threading.main_thread()
        signal_numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
        previous_handlers = {n: signal.signal(n, handle_signal) for n in signal_numbers}
        try:
            yield
            if self.received_signal:
                raise StopSignal(self.received_signal)
        except StopSignal:
            self.save()
            raise
        finally:
            for signal_number, handler in previous_handlers.items():
                signal.signal(signal_number, handler)
