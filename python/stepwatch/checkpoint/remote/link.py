"""A rank's line to its courier, which it starts again if that dies."""

import contextlib
import multiprocessing
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stepwatch.children import child_environment
from stepwatch.messages import say

_CLOSE_SECONDS = 10.0
_LONGEST_RESTART_PAUSE_SECONDS = 60.0


class Link:
    """A message is a spool, a method's name, and its arguments."""

    def __init__(self, hear: Callable[[Path, str, Any], None], repeat: Callable[[], None]) -> None:
        self.lock = (
            threading.RLock()
        )  # a restart comes wholly before or after what is done under it
        self._hear = hear
        self._repeat = repeat
        self._is_closing = False
        self._is_over = threading.Event()
        self._restart_pause = 0.25
        self._start()
        self._listener = threading.Thread(target=self._listen, name="stepwatch-upload", daemon=True)
        with contextlib.suppress(RuntimeError):  # the interpreter is exiting, so `wait` listens
            self._listener.start()

    def tell(self, spool: Path | None, method: str, *arguments: object) -> None:
        with self.lock, contextlib.suppress(OSError):  # a new courier is told it all again
            self._courier.send((spool, method, arguments))

    def wait(self, event: threading.Event, seconds: float) -> bool:
        if self._listener.is_alive():
            return event.wait(seconds)
        deadline = time.monotonic() + seconds
        while not event.is_set() and time.monotonic() < deadline:
            if self._is_over.is_set():
                return event.wait(seconds)
            if self._courier.poll(0.05):
                self._receive()
        return event.is_set()

    def close(self) -> None:
        """Returns once the courier has had its last word."""
        self._is_closing = True
        self.tell(None, "close")
        self.wait(self._is_over, _CLOSE_SECONDS)

    def forget(self) -> None:
        """In a forked child, which must not keep the courier from seeing the rank die."""
        self._courier.close()

    def _start(self) -> None:
        self._courier, theirs = multiprocessing.Pipe()
        with theirs:
            self._starter = subprocess.Popen(
                [sys.executable, "-m", "stepwatch.checkpoint.remote.courier", str(theirs.fileno())],
                env=child_environment(),
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def _listen(self) -> None:
        while not self._is_over.is_set():
            self._receive()

    def _receive(self) -> None:
        self._starter.wait()  # it forks, and its first process exits
        try:
            message = self._courier.recv()
        except (EOFError, OSError):
            self._restart()
        else:
            self._hear(*message)

    def _restart(self) -> None:
        if self._is_closing:
            self._is_over.set()
            return
        say("the process that uploads this rank's checkpoints has died, and is started again")
        time.sleep(self._restart_pause)
        self._restart_pause = min(2 * self._restart_pause, _LONGEST_RESTART_PAUSE_SECONDS)
        with self.lock, contextlib.suppress(OSError):  # the next round tries again
            self._courier.close()
            self._start()
            self._repeat()
            if self._is_closing:
                self.tell(None, "close")
