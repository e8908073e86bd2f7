"""Finds or starts the monitor, and talks to it."""

import contextlib
import dataclasses
import errno
import itertools
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import Any

from stepwatch.children import child_environment
from stepwatch.launch import Launch, Meeting, Place, digest_of
from stepwatch.monitor import channel
from stepwatch.monitor.board import BoardReader
from stepwatch.options import Options

# Set by `stepwatch run`, which starts the monitor itself.
ADDRESS_VARIABLE = "STEPWATCH_MONITOR"
_REPLY_SECONDS = 20.0
_FLUSH_SECONDS = 5.0
# A monitor that imports torch, for its store, is no rank, and reports lost connections itself.
_QUIET_TORCH = {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0", "TORCH_CPP_LOG_LEVEL": "FATAL"}


class Connection:
    def __init__(self, name: str) -> None:
        self._socket = channel.connect(name, _REPLY_SECONDS)
        self._requests = itertools.count()
        self.pid = 0
        self.board: BoardReader | None = None

    def ask(self, request: str, descriptors: Sequence[int] = (), **fields: Any) -> channel.Message:
        number = next(self._requests)
        channel.send(self._socket, {"request": request, "number": number, **fields}, descriptors)
        # A signal may have cut an earlier request short, and left its reply unread.
        while (received := channel.receive(self._socket))[0]["number"] != number:
            pass
        reply, boards = received
        if boards:
            self.board = BoardReader(*boards)
        if "error" in reply:
            raise RuntimeError(reply["error"])
        return reply

    def meet_at(self, meeting: Meeting | None) -> None:
        """Says where the job's own store is, through which the monitors find each other."""
        if meeting is not None:
            with contextlib.suppress(OSError, RuntimeError):
                self.ask("meet", meeting=meeting)

    def wait_for_flush(self) -> None:
        """The launcher may take the monitor down with the last rank."""
        with contextlib.suppress(OSError):
            self._socket.settimeout(_FLUSH_SECONDS)
            self.ask("flush")

    def close(self) -> None:
        self._socket.close()


def start(
    listener: socket.socket, options: Options, launch: Launch, has_launcher: bool
) -> "subprocess.Popen[bytes]":
    """In a session of its own, so that signals to the ranks' process groups miss it."""
    settings = {"fd": listener.fileno(), "has_launcher": has_launcher, **dataclasses.asdict(launch)}
    with listener:
        return subprocess.Popen(
            [sys.executable, "-m", "stepwatch.monitor", json.dumps(settings)],
            env={**child_environment(), **options.as_environment(), **_QUIET_TORCH},
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )


def attach(
    options: Options, place: Place, framework_paths: list[str], dump_signal: int, *descriptors: int
) -> Connection:
    """Hand this rank's ring to its node's monitor, starting one if there is none."""
    launch = Launch.of(os.environ, place.world_size)
    name = os.environ.get(ADDRESS_VARIABLE) or digest_of((os.geteuid(), options.dir, launch))
    deadline = time.monotonic() + _REPLY_SECONDS
    while True:
        try:
            connection = _find_or_start(name, options, launch)
            reply = connection.ask(
                "attach",
                descriptors,
                framework_paths=framework_paths,
                dump_signal=dump_signal,
                **vars(place),
            )
        except ConnectionError:  # it was just starting, or just finishing an earlier attempt
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)
            continue
        if reply["accepted"]:
            connection.pid = reply["pid"]
            return connection
        # That monitor has seen this rank run already, so this is another attempt.
        connection.close()
        name = digest_of(name)


def decline(place: Place) -> None:
    """Keep the launcher's monitor from taking a rank that cannot record for one that is stuck."""
    if name := os.environ.get(ADDRESS_VARIABLE):
        with contextlib.suppress(OSError, RuntimeError), contextlib.closing(Connection(name)) as to:
            to.ask("decline", rank=place.rank)


def _find_or_start(name: str, options: Options, launch: Launch) -> Connection:
    try:
        listener = channel.listen(name)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return Connection(name)
    # It forks and its first process exits, so that the rank is left with no child to reap.
    if start(listener, options, launch, has_launcher=False).wait() != 0:
        raise RuntimeError("the monitor could not start; its own error is above")
    return Connection(name)
