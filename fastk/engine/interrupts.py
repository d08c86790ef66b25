"""Defers SIGINT and SIGTERM to the end of a training step, where the state can be saved."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from fastk.engine.distributed import ranks
from fastk.runtime.common.signals import Interrupted, handle_signals


class InterruptHandler:
    """Raises `Interrupted` for a signal, at once or at the end of a `defer_signals` block."""

    def __init__(self) -> None:
        self._is_deferring = False
        self._is_stopping = False
        self._pending_signal = 0  # none

    def _raise_interrupt(self, signal_number: int) -> NoReturn:
        self._is_stopping = True
        raise Interrupted(signal_number)

    def _handle_signal(self, signal_number: int, frame: object) -> None:
        if signal_number == signal.SIGTERM and (self._pending_signal or self._is_stopping):
            return  # both the system and a launcher may send SIGTERM
        if not self._is_deferring or self._pending_signal:  # a second SIGINT is not deferred
            self._raise_interrupt(signal_number)
        if signal_number == signal.SIGINT and ranks.get_rank() == 0:
            os.write(2, b"\nStopping once the run is saved. Press Ctrl-C again to stop now.\n")
        self._pending_signal = signal_number

    @contextmanager
    def save_on_interrupt(self, save: Callable[[], None]) -> Iterator[None]:
        """Calls `save` if the block is interrupted outside `defer_signals`."""
        with handle_signals(self._handle_signal, signal.SIGINT, signal.SIGTERM):
            try:
                yield
            except KeyboardInterrupt:
                if not self._is_deferring:
                    # A launcher may repeat the signal during the save.
                    self._is_deferring = True
                    self._pending_signal = 0
                    save()
                raise

    @contextmanager
    def defer_signals(self) -> Iterator[None]:
        """Defers a signal to any rank until the block ends, and then interrupts every rank."""
        self._is_deferring = True
        yield
        shared_signal = ranks.all_reduce_max(self._pending_signal)
        if ranks.get_world_size() > 1 and not shared_signal:
            return  # keep deferring: a rank that exits alone would block the next collective
        self._is_deferring = False
        if signal_number := shared_signal or self._pending_signal:
            self._raise_interrupt(signal_number)
