"""Tells all ranks to stop at one step. docs/stopping.md describes what a script sees."""

import os
from typing import TYPE_CHECKING

from stepwatch.stops import loader_workers
from stepwatch.stops.request import Request

if TYPE_CHECKING:
    from stepwatch.stops.member import Member

# Beyond this many calls of should_stop in a row, the script is not calling `due` at each step.
_MOST_CALLS_IN_A_STEP = 3


class Loop:
    """Finds the steps in a script's calls, so that a stop begins where the script would save."""

    def __init__(self, member: "Member") -> None:
        self._member = member
        self._told: Request | None = None
        self._due_step: int | None = None
        self._calls_since_due = _MOST_CALLS_IN_A_STEP
        self._steps_since_told = 0
        self._has_heard = False

    @property
    def is_told(self) -> bool:
        return self._told is not None

    def should_stop(self) -> bool:
        self._calls_since_due += 1
        if self._told is None and self._calls_since_due > _MOST_CALLS_IN_A_STEP:
            self._told = self._member.arrive(None)
        self._has_heard = self._told is not None
        return self._has_heard

    def is_agreed(self, step: int) -> bool:
        if step != self._due_step:
            self._due_step, self._calls_since_due = step, 0
            if self._told is None:
                self._told = self._member.arrive(step)
            else:
                self._steps_since_told += 1
                # A script that asks should_stop first has yet to save, and then leaves by itself.
                if self._steps_since_told > int(self._has_heard):
                    self._member.leave(self._told)
        return self._told is not None


_loop: Loop | None = None
_is_forked_from_a_rank = False


def should_stop() -> bool:
    """Whether to save and leave the loop: for a signal, `stepwatch stop` or an eviction.

    Call it in every step, on all ranks alike. It turns true at the same call on all of them, and
    stays so. From the first call on, SIGTERM, SIGUSR1 and SIGUSR2 are held back for `--grace`.
    """
    return not _is_forked_from_a_rank and (_loop or _begin()).should_stop()


def is_agreed(step: int) -> bool:
    """Whether the job is to save and stop after this step. `Checkpointer.due` asks at each.

    If the script goes on regardless, this waits for its saves and raises SystemExit.
    """
    return not _is_forked_from_a_rank and (_loop or _begin()).is_agreed(step)


def is_stopping() -> bool:
    """Whether the agreed step has come. It counts as no call."""
    return _loop is not None and _loop.is_told


def _begin() -> Loop:
    global _loop
    from stepwatch.stops.member import Member  # imports torch, which the reader does without

    _loop = Loop(Member())
    return _loop


def _after_fork() -> None:
    global _is_forked_from_a_rank
    _is_forked_from_a_rank = _loop is not None


os.register_at_fork(after_in_child=_after_fork)
loader_workers.install()
