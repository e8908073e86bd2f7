"""A rank whose script asks whether to stop. A thread listens for requests, and votes."""

import atexit
import contextlib
import os
import signal
import sys
import threading
import time
import weakref
from typing import Any, NoReturn

import torch.distributed as dist

from stepwatch import _core, live, marks, rank
from stepwatch._core import StopCause
from stepwatch.checkpoint.peers import Peers, peers_of
from stepwatch.messages import say
from stepwatch.stops import loader_workers, saves
from stepwatch.stops.ballot import Ballot
from stepwatch.stops.relay import RankEnd
from stepwatch.stops.request import HELD_SIGNALS, Request

_TICK_SECONDS = 0.1
_VOTING_TICK_SECONDS = 0.02
_LOOKS_PER_SECOND = 5000  # at the store, by all ranks together
_LEAST_LOOK_SECONDS = 0.2
_MOST_LOOK_SECONDS = 4.0
_PATIENCE_SECONDS = 10.0
_EXIT_SECONDS = 5.0


class _Electorate:
    """The ranks of one default group, or this one alone. It keeps no group or store alive: a later
    group on the same port would meet that store's old keys.
    """

    def __init__(self, group: Any) -> None:
        peers = peers_of(group, no_dist=group is None)
        self.is_first = peers.rank == 0
        self.is_alone = peers.size == 1
        self.group = (lambda: None) if group is None else weakref.ref(group)
        self._peers: weakref.ref[Peers] | None = None if self.is_alone else weakref.ref(peers)
        self._voting_seconds = min(peers.size / _LOOKS_PER_SECOND, _MOST_LOOK_SECONDS)
        self.look_seconds = max(self._voting_seconds, _LEAST_LOOK_SECONDS)
        self.ballot = Ballot(peers.rank, peers.size, _PATIENCE_SECONDS + 3 * self.look_seconds)
        self.pause = marks.phase("agreeing on a stop", 3 * self.ballot.patience)
        self._looked_at = 0.0

    def advance(self) -> None:
        is_voting = self.ballot.wish or self.ballot.request
        rest = self._voting_seconds if is_voting else self.look_seconds
        if self._peers is None or time.monotonic() - self._looked_at < rest:
            return
        self._looked_at = time.monotonic()
        peers = self._peers()
        with contextlib.suppress(RuntimeError, OSError):  # the store is gone
            if peers is not None and dist.is_initialized() and self.group() is dist.group.WORLD:
                if (store := peers.fresh_store("stop")) is not None:
                    self.ballot.advance(store)
                return
        self._peers = None
        self.ballot.give_up()


class Member:
    def __init__(self) -> None:
        self._grace = rank.options().grace
        self._electorate = _Electorate(dist.group.WORLD)
        self._lock = threading.RLock()
        self._wish: Request | None = None
        self._wished_at = self._heard_at = 0.0
        self._signal = self._monitor_pid = self._requests_seen = 0
        self._heard: Request | None = None
        self._is_told = False
        self._steps, self._began = 0, time.monotonic()
        self._fit = saves.Fit(self._grace)

        _forget_torchruns_handlers()
        self._launcher = RankEnd()
        self._hold_signals()
        self._is_exiting = threading.Event()
        self._thread = threading.Thread(target=self._listen, name="stepwatch-stop", daemon=True)
        self._thread.start()
        atexit.register(self._finish, os.getpid())

    def arrive(self, step: int | None) -> Request | None:
        """Counts a step. Returns the request if the job is to stop after it."""
        self._steps += 1
        group = dist.group.WORLD
        if group is not self._electorate.group() and group is not None:
            self._electorate = _Electorate(group)
            self._electorate.ballot.wish = self._wish
        if _core.held_signal() != self._signal:
            self._notice_signal()
        request = self._electorate.ballot.arrive(self._electorate.pause)
        if request is not None:
            self._tell(request, step)
        return request

    def leave(self, request: Request) -> NoReturn:
        saves.wait_for_all()
        # Plain torchrun takes any other status for a failure. That is right where a signal may have
        # been meant for one node of several, since the others can go on.
        is_one_node = os.environ.get("GROUP_WORLD_SIZE") == "1"
        may_restart = os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
        would_restart = may_restart and not self._launcher.is_connected
        sys.exit(0 if would_restart and (is_one_node or not request.signal) else request.exit_code)

    def _tell(self, request: Request, step: int | None) -> None:
        with self._lock:
            self._is_told = True
            self._launcher.report(request, is_told=True)
            if marks.state.recording:
                step = max(_core.last_step(), 0) if step is None else step
                _core.note_stop(request.cause, request.signal, step)
        if self._electorate.is_first:
            when = "" if step is None else f" after step {step}"
            say(f"stopping{when}, for {request}")

    def _listen(self) -> None:
        # Signals are for the script's threads, whose system calls they must interrupt.
        signal.pthread_sigmask(signal.SIG_BLOCK, HELD_SIGNALS)
        tick = 0.0
        while not self._is_exiting.wait(tick):
            if rank.monitor_pid() != self._monitor_pid:
                self._hold_signals()
            self._collect_wishes()
            electorate = self._electorate
            electorate.advance()
            self._spread_news()
            if electorate.is_first and not self._is_told:
                step_seconds = (time.monotonic() - self._began) / max(self._steps, 1)
                self._fit.check(step_seconds + 3 * electorate.look_seconds)
            is_voting = self._heard is not None and not electorate.ballot.is_agreed
            tick = _VOTING_TICK_SECONDS if is_voting else _TICK_SECONDS

    def _hold_signals(self) -> None:
        self._monitor_pid = rank.monitor_pid()
        try:
            _core.hold_signals(self._grace, self._launcher.launcher_pid, self._monitor_pid)
            loader_workers.light_beacon()
        except (OSError, RuntimeError) as error:
            say(f"signals are NOT HELD BACK for a last save, and training goes on: {error}")
        rank.tell_monitor(listens=True)

    def _collect_wishes(self) -> None:
        if (number := self._launcher.passed_on_signal()) and not _core.held_signal():
            self._wish_for(Request(StopCause.SIGNAL, number))
            os.kill(os.getpid(), number)  # for the script's own handler, as torchrun would
        self._notice_signal()
        if live.board is not None:
            count, cause = live.board.stop_requests()
            if count != self._requests_seen:
                self._requests_seen = count
                self._wish_for(Request(cause))

    def _notice_signal(self) -> None:
        with self._lock:
            if (number := _core.held_signal()) != self._signal:
                self._signal = number
                self._wish_for(Request(StopCause.SIGNAL, number))

    def _wish_for(self, request: Request) -> None:
        with self._lock:
            if self._is_told or (self._wish is not None and self._wish.signal):
                return
            self._wish = self._electorate.ballot.wish = request
            self._wished_at = time.monotonic()
            if request.signal and marks.state.recording:
                _core.note_stop(request.cause, request.signal, None)
            self._spread_news()

    def _spread_news(self) -> None:
        """Keeps the launcher from restarting a job that is meant to stop."""
        with self._lock:
            if self._is_told:
                return
            now, ballot = time.monotonic(), self._electorate.ballot
            is_stuck = not (ballot.is_agreed or self._electorate.is_alone)
            if self._wish and is_stuck and now - self._wished_at > self._grace + ballot.patience:
                self._withdraw(self._wish)
            heard = ballot.request or self._wish
            if heard is not None:
                self._heard_at = now
            # One ballot follows another after a moment.
            if heard != self._heard and (heard or now - self._heard_at > ballot.patience):
                self._heard = heard
                self._launcher.report(heard, is_told=False)

    def _withdraw(self, wish: Request) -> None:
        say(
            f"the job does not stop for {wish}, since its ranks could not agree on a step. Every "
            "rank must call checkpoints.due() or stepwatch.should_stop(), and be able to run."
        )
        _core.forget_held_signal()
        self._signal = 0
        self._wish = self._electorate.ballot.wish = None
        if marks.state.recording:
            _core.note_stop(StopCause.NONE, 0, None)

    def _finish(self, pid: int) -> None:
        if os.getpid() == pid:
            self._notice_signal()  # the script's handler may be what ends it
            # A thread that returns from torch while Python shuts down aborts the process.
            self._is_exiting.set()
            self._thread.join(_EXIT_SECONDS)


def _forget_torchruns_handlers() -> None:
    """Workers that torchrun forks inherit them, and they raise."""
    for number in HELD_SIGNALS:
        module = getattr(signal.getsignal(number), "__module__", None) or ""
        if module.startswith("torch.distributed.elastic"):
            with contextlib.suppress(ValueError):  # not the main thread
                signal.signal(number, signal.SIG_DFL)
