"""Records the exception that ends the script: its type, message and lines, and no variables."""

import sys
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import Any

import torch
from torch.distributed import distributed_c10d as c10d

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
        # Python sets this first; a script that calls the hook itself, to log an error, does not.
        _record(error, uncaught=getattr(sys, "last_value", None) is error)
        original(kind, error, trace)

    # Where scripts end up in `except` and `finally` blocks; torch.multiprocessing.spawn exits too.
    wrap(sys, "exit")(_noting_exception)
    torch.distributed.barrier = wrap(c10d, "barrier")(_noting_exception)


def _noting_exception(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    record_in_flight()
    return original(*args, **kwargs)


def record_last() -> None:
    """For scripts that replace sys.excepthook and do not call the one before."""
    _record(getattr(sys, "last_value", None), uncaught=True)


def record_in_flight() -> None:
    """For clean-up code, which hangs or fails the peers before the error surfaces."""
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
