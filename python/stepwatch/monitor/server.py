"""Serves the monitor's clients, and ticks until the attempt is over."""

import contextlib
import os
import select
import socket
import time
from collections.abc import Callable

from stepwatch import _core
from stepwatch.launch import Launch, Meeting, host_name
from stepwatch.monitor import channel
from stepwatch.monitor.channel import Message
from stepwatch.monitor.watch import Watch
from stepwatch.options import Options

_TICK_SECONDS = 0.1
_FIRST_CLIENT_SECONDS = 20.0
_FINISH_SECONDS = 2.0


class Server:
    def __init__(self, listener: socket.socket, options: Options, launch: Launch) -> None:
        self._listener = listener
        self._watch = Watch(options, launch)
        self._launcher: socket.socket | None = None
        self._clients: dict[int, socket.socket] = {}
        self._awaiting_flush: list[tuple[socket.socket, Message]] = []
        self._had_client = False
        self._leave_at = time.monotonic() + _FIRST_CLIENT_SECONDS
        self._told_to_finish = False

    def serve(self) -> None:
        try:
            self._tick_until_over()
        finally:
            self._listener.close()
            self._watch.finish()

    def _tick_until_over(self) -> None:
        while not self._is_over():
            poller = select.poll()
            for fd in (
                self._listener.fileno(),
                *self._clients,
                *self._watch.node.wake_descriptors(),
            ):
                poller.register(fd, select.POLLIN)
            wait_seconds = 0.005 if self._awaiting_flush else _TICK_SECONDS
            for fd, _ in poller.poll(1000 * wait_seconds):
                if fd == self._listener.fileno():
                    self._accept()
                elif fd in self._clients:
                    self._handle(self._clients[fd])
            self._watch.tick()
            if self._awaiting_flush and not self._watch.is_flushing():
                while self._awaiting_flush:
                    self._reply(*self._awaiting_flush.pop(), {})

    def _is_over(self) -> bool:
        if self._told_to_finish or not self._had_client:
            idle = self._told_to_finish and not self._watch.node.running()
            return idle or time.monotonic() > self._leave_at
        is_needed = self._watch.node.running() or self._watch.judges_for_others()
        return self._launcher is None and not is_needed

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            connection, _ = self._listener.accept()
            channel.peer_pid(connection)
            connection.settimeout(1)
            self._clients[connection.fileno()] = connection

    def _handle(self, connection: socket.socket) -> None:
        try:
            message, descriptors = channel.receive(connection)
        except (OSError, ValueError):
            del self._clients[connection.fileno()]
            connection.close()
            if connection is self._launcher:
                self._launcher = None
            return
        self._had_client = True
        if message["request"] == "flush":
            # `stepwatch run` itself waits for the last flush.
            if self._launcher is None:
                self._watch.local.flush()
            self._awaiting_flush.append((connection, message))
            return
        handlers: dict[str, Callable[[], Message]] = {
            "attach": lambda: self._attach(connection, message, *descriptors),
            "act": lambda: self._watch.actions.handle(message),
            "meet": lambda: self._meet(message),
            "decline": lambda: self._decline(message),
            "expect": lambda: self._expect(connection, message),
            "stop": lambda: self._stop(message),
            "finish": lambda: self._finish(message),
        }
        try:
            reply = handlers[message["request"]]()
        except (ValueError, RuntimeError) as error:
            reply = {"error": str(error)}
        board = [self._watch.board.descriptor] if reply.get("accepted") else []
        self._reply(connection, message, reply, *board)

    def _reply(
        self, connection: socket.socket, request: Message, reply: Message, *descriptors: int
    ) -> None:
        with contextlib.suppress(OSError):
            channel.send(connection, {"number": request["number"], **reply}, descriptors)

    def _attach(
        self, connection: socket.socket, message: Message, ring: int, dumps: int
    ) -> Message:
        identity = _identity(message, message["rank"], channel.peer_pid(connection))
        try:
            accepted = self._watch.node.attach(identity, ring)
        finally:
            os.close(ring)
        if accepted:
            self._watch.local.prober.add_dump_file(message["rank"], dumps, message["dump_signal"])
        else:
            os.close(dumps)
        return {"accepted": accepted, "pid": os.getpid()}

    def _meet(self, message: Message) -> Message:
        # A launcher's word stands, since its store outlives the ranks.
        if self._launcher is None:
            self._watch.meet_at(Meeting(*message["meeting"]))
        return {}

    def _decline(self, message: Message) -> Message:
        self._watch.node.give_up_on(message["rank"])
        return {}

    def _expect(self, connection: socket.socket, message: Message) -> Message:
        self._launcher = connection
        for rank, pid in message["pids"]:
            self._watch.node.expect(_identity(message, rank, pid))
        self._watch.meet_at(Meeting(*message["meeting"]))
        return {}

    def _report_exits(self, message: Message) -> None:
        for rank, wait_status in message["exits"]:
            self._watch.node.report_exit(rank, wait_status)

    def _stop(self, message: Message) -> Message:
        self._report_exits(message)
        if not message["signal"] and any(wait_status for _, wait_status in message["exits"]):
            self._watch.note_failure(message["will_restart"])
        self._watch.secure_evidence(message["signal"])
        return {}

    def _finish(self, message: Message) -> Message:
        self._report_exits(message)
        self._told_to_finish = True
        self._leave_at = time.monotonic() + _FINISH_SECONDS
        ended_for = self._watch.local.ended_for
        return {"ended_for": ended_for and ended_for.name, **self._watch.actions.outcome()}


def _identity(message: Message, rank: int, pid: int) -> _core.Identity:
    return _core.Identity(rank, message["world_size"], pid, host_name(), message["framework_paths"])
