"""Why a job is to stop."""

import signal
from typing import NamedTuple

from stepwatch import exit_codes
from stepwatch._core import StopCause

HELD_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)

_EXIT_CODES = {
    StopCause.SIGNAL: exit_codes.PREEMPTED,
    StopCause.EVICTION: exit_codes.EVICTED,
    StopCause.REQUEST: exit_codes.STOPPED,
}


class Request(NamedTuple):
    cause: StopCause
    signal: int = 0

    @classmethod
    def of(cls, fields: list[int]) -> "Request":
        """From its JSON."""
        return cls(StopCause(fields[0]), fields[1])

    @property
    def exit_code(self) -> int:
        return _EXIT_CODES[self.cause]

    def __str__(self) -> str:
        if self.cause == StopCause.SIGNAL:
            return signal.Signals(self.signal).name
        return "`stepwatch stop`" if self.cause == StopCause.REQUEST else "an eviction"
