"""Records the exception that ends the script: its type, message and lines, and no variables."""

import sys
import traceback
from collections.abc import Callable
from types import TracebackType

from stepwatch import _core, marks
from stepwatch.hooks import wrap

_LONGEST_MESSAGE = 2000
_MOST_FRAMES = 64


def install() -> None:
    @wrap(sys, "excepthook")
    def record_first(
        original: Callable[..., None],
        kind: type[BaseException],
        error: BaseException,
        trace: TracebackType | None,
    ) -> None:
        _record(error, uncaught=True)
        original(kind, error, trace)


def record_last() -> None:
    """For scripts that replace sys.excepthook and do not call the one before."""
    _record(getattr(sys, "last_value", None), uncaught=True)


def record_in_flight() -> None:
    """For `finally: destroy_process_group()`, which fails the peers before the error surfaces."""
    _record(sys.exc_info()[1], uncaught=False)


def _record(error: BaseException | None, uncaught: bool) -> None:
    if error is None or not marks.state.recording:
        return
    if isinstance(error, SystemExit) and not error.code:
        return
    try:
        message = str(error).strip()[:_LONGEST_MESSAGE]
    except Exception:
        message = "<its message cannot be printed>"
    stack = [
        (frame.f_code.co_filename, frame.f_code.co_name, line or 0)
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    _core.raised(type(error).__name__, message, stack[::-1][:_MOST_FRAMES], uncaught)
