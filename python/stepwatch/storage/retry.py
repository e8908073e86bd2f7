"""Tries again when storage fails."""

import random
import time
from collections.abc import Callable
from typing import TypeVar

# A store that is silent for this long is said to be, since a driver may take minutes to give up.
SILENT_AFTER_SECONDS = 10.0
_FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 8.0
_jitter = random.Random()  # not the script's own generator
_T = TypeVar("_T")


def persist(action: Callable[[], _T], on_error: Callable[[OSError], None]) -> _T:
    """Repeats `action` until it succeeds, or `on_error` raises."""
    pause = _FIRST_PAUSE_SECONDS
    while True:
        try:
            return action()
        except OSError as error:
            on_error(error)
        time.sleep(pause * _jitter.uniform(0.5, 1))
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
