"""The line between `stepwatch run` and those of its ranks that stop in order.

It does not pass through the monitor, so that a job that has lost its monitor still saves.
"""

import contextlib
import os
import secrets
import select
import signal
import socket
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from stepwatch._core import StopCause
from stepwatch.monitor import channel
from stepwatch.stops.request import HELD_SIGNALS, Request

_ADDRESS_VARIABLE = "STEPWATCH_LAUNCHER"
_CONNECT_SECONDS = 5.0


class RankEnd:
    """Does nothing under any other launcher."""

    def __init__(self) -> None:
        self.launcher_pid = 0
        self._socket: socket.socket | None = None
        if name := os.environ.get(_ADDRESS_VARIABLE):
            with contextlib.suppress(OSError):
                self._socket = channel.connect(name, _CONNECT_SECONDS)
                self._socket.setblocking(False)
                self.launcher_pid = channel.peer_pid(self._socket)

    @property
    def is_connected(self) -> bool:
        return self._socket is not None

    def report(self, request: Request | None, is_told: bool) -> None:
        if self._socket is not None:
            with contextlib.suppress(OSError):
                channel.send(self._socket, {"stop": request, "is_told": is_told})

    def passed_on_signal(self) -> int:
        """The signal that the launcher got, once; otherwise 0."""
        if self._socket is not None:
            with contextlib.suppress(OSError):
                return int(channel.receive(self._socket)[0]["signal"])
        return 0


class LauncherEnd:
    """For one start of a node's workers."""

    def __init__(self, grace: float) -> None:
        name = os.environ[_ADDRESS_VARIABLE] = secrets.token_hex(8)
        self.signal = 0  # the one that is being held back
        self.told: Request | None = None
        self._grace = grace
        self._deadline: float | None = None
        self._listener = channel.listen(name)
        self._listener.setblocking(False)
        self._has_listeners = False
        self._ranks: list[socket.socket] = []
        self._signalled: set[socket.socket] = set()
        self._heard: dict[socket.socket, Request | None] = {}
        self._displaced: dict[int, Any] = {}

    @property
    def request(self) -> Request | None:
        """Why the job is stopping, if it is."""
        own = Request(StopCause.SIGNAL, self.signal) if self.signal else None
        return self.told or own or next(filter(None, self._heard.values()), None)

    def hold_signals(self, give_way: Callable[[int, FrameType | None], None]) -> None:
        """`give_way` gets those that come while no rank listens."""

        def hold(number: int, frame: FrameType | None) -> None:
            if not self._has_listeners and not self._is_called():
                give_way(number, frame)
            elif not self.signal:
                self.signal = number
                self.start_grace()

        for number in HELD_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:
                self._displaced[number] = signal.signal(number, hold)

    def start_grace(self) -> None:
        self._deadline = self._deadline or time.monotonic() + self._grace

    def is_overdue(self) -> bool:
        return self._deadline is not None and time.monotonic() > self._deadline

    def poll(self) -> None:
        while self._is_called():
            self._has_listeners = True
            connection, _ = self._listener.accept()
            with contextlib.suppress(PermissionError):
                channel.peer_pid(connection)
                connection.setblocking(False)
                self._ranks.append(connection)
        for rank in self._ranks:
            with contextlib.suppress(OSError):  # it has no more to say, or is gone
                if self.signal and rank not in self._signalled:
                    self._signalled.add(rank)
                    channel.send(rank, {"signal": self.signal})
                while True:
                    self._note(rank, channel.receive(rank)[0])

    def close(self) -> None:
        """Signals act at once again. What is known of the stop stays."""
        while self._displaced:
            number, handler = self._displaced.popitem()
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, handler)
        for connection in (self._listener, *self._ranks):
            connection.close()

    def _is_called(self) -> bool:
        poller = select.poll()
        poller.register(self._listener, select.POLLIN)
        return bool(poller.poll(0))

    def _note(self, rank: socket.socket, message: channel.Message) -> None:
        self._heard[rank] = message["stop"] and Request.of(message["stop"])
        if message["is_told"]:
            self.told = self._heard[rank]
