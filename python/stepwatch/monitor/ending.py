"""Ends the ranks of a job, and what they started."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterable

from stepwatch import _core

_GRACE_SECONDS = 2.0

has_begun = threading.Event()


def end_processes(node: _core.Node) -> None:
    """Give SIGTERM handlers a moment; a rank that is frozen or stuck in C never runs its own."""
    has_begun.set()
    node.poll()
    ranks = node.running().values()
    # Listed first, since they lose their parent when it ends.
    helpers = [
        helper for pid in ranks for helper in _core.descendants(pid) if helper != os.getpid()
    ]
    send(ranks, signal.SIGTERM)
    deadline = time.monotonic() + _GRACE_SECONDS
    while node.running() and time.monotonic() < deadline:
        time.sleep(0.02)
        node.poll()
    send([*node.running().values(), *helpers], signal.SIGKILL)


def send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, number)
