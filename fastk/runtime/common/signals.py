"""Turns signals into exceptions, so that running code can save and clean up."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Interrupted(KeyboardInterrupt):
    """Raised for a signal. `number` is the signal's number."""

    def __init__(self, number: int) -> None:
        self.number = number


def raise_interrupted(number: int, frame: object) -> None:
    """A signal handler that raises Interrupted."""
    raise Interrupted(number)


@contextmanager
def handle_signals(handler: Callable[[int, object], None], *numbers: int) -> Iterator[None]:
    """Installs `handler` for these signals inside the block.

    It does nothing outside the main thread, and a signal that is ignored stays ignored.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    previous_handlers = {
        number: signal.signal(number, handler)
        for number in numbers
        if is_main_thread and signal.getsignal(number) not in (signal.SIG_IGN, None)
    }
    try:
        yield
    finally:
        for number, previous_handler in previous_handlers.items():
            signal.signal(number, previous_handler)
