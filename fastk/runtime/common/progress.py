"""Shows progress bars on stderr, and silences noisy libraries."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm


def create_progress_bar(task: str, total: int, unit: str, delay: float = 1) -> tqdm:
    """Returns a bar of `total` units, which appears only after `delay` seconds."""
    interval = 0.2 if sys.stderr.isatty() else 5  # a log file keeps every update
    return tqdm(
        desc=task, total=total, unit=unit, delay=delay, mininterval=interval, smoothing=0.05
    )


@contextmanager
def suppress_warnings() -> Iterator[None]:
    """Suppresses warnings, and log messages below errors, inside the block."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)
