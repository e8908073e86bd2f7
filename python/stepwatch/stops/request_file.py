"""`stepwatch stop` reaches a job through a file in its folder, which may be slow or out of reach.

A monitor heeds only a change of that file, so one that was left behind stops no later launch, and
no clocks are compared. It answers by overwriting it.
"""

import contextlib
import enum
import secrets
import time
from collections.abc import Callable

from stepwatch.storage.location import Location

_NAME = "stop-request"
_LOOK_SECONDS = 0.2
# A monitor that was just starting has taken the request for an old one.
_REPEAT_SECONDS = 3.0


class Answer(enum.Enum):
    TAKEN = b"taken\n"
    PENDING = b"pending\n"  # the script has not asked whether to stop, so far


_ANSWERS = {answer.value: answer for answer in Answer}


def read_if_there(file: Location) -> bytes | None:
    with contextlib.suppress(FileNotFoundError):
        if file.exists():
            return file.read_bytes()
    return None


def send(folder: Location, patience: float) -> Answer | None:
    """Raises OSError if the file cannot be written or read."""
    file, began = folder / _NAME, time.monotonic()
    written_at = began - _REPEAT_SECONDS
    while True:
        if time.monotonic() - written_at >= _REPEAT_SECONDS:
            file.write_bytes(f"stop {secrets.token_hex(8)}\n".encode())
            written_at = time.monotonic()
        time.sleep(_LOOK_SECONDS)
        answer = _ANSWERS.get(read_if_there(file) or b"")
        if answer is not None or time.monotonic() - began > patience:
            return answer


class Inbox:
    """A monitor's end."""

    def __init__(self, folder: Location, take: Callable[[], Answer]) -> None:
        self._file = folder / _NAME
        self._take = take
        self._has_looked = False
        self._known: bytes | None = None

    def look(self) -> None:
        """May block, and never raises."""
        with contextlib.suppress(OSError):
            text = read_if_there(self._file)
            is_new = self._has_looked and text != self._known
            self._has_looked, self._known = True, text
            if is_new and text and text not in _ANSWERS:
                self._file.write_bytes(self._take().value)
