"""Starts saves, one at a time, and sees each to its end, at exit too."""

import contextlib
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from stepwatch import _core, marks
from stepwatch._core import CheckpointError
from stepwatch.checkpoint import host
from stepwatch.checkpoint.capture import Capture, stream_handles
from stepwatch.checkpoint.fence import Fence
from stepwatch.checkpoint.peers import SAY_AFTER_SECONDS, Peers
from stepwatch.checkpoint.remote.outbox import SUPERSEDED, Outbox, close_outboxes
from stepwatch.checkpoint.remote.parcel import Parcel
from stepwatch.checkpoint.sharing import find_ddp_modules
from stepwatch.checkpoint.tree import Tree, without_collections
from stepwatch.messages import say
from stepwatch.storage.location import Location
from stepwatch.storage.spool import SPOOL_VARIABLE

# After an exception the other ranks may never reach their save, and the launcher is waiting.
_PATIENCE_AFTER_A_CRASH_SECONDS = 30
_SKIPPED = "save() raised the error of an earlier save"

# The saves that nothing has waited for yet.
_unsettled: list["Saved"] = []
os.register_at_fork(after_in_child=_unsettled.clear)


class Saved:
    """A save that has begun. `path` is the checkpoint's folder, which appears with the commit."""

    def __init__(
        self,
        save: _core.Save,
        to: _core.Destination,
        fence: Fence | None,
        then: "Callable[[Saved], None] | None",
    ) -> None:
        self.path: Location = to.folder
        self.step = to.step
        self.lost_seconds = 0.0  # of training, as far as this rank can tell
        self.durable_seconds = 0.0
        self.error: str | None = None
        self.superseded = False  # it gave way to a later save while it waited for its upload
        self.has_freed_arena = False
        self._captured_ns = to.captured_ns
        self._began = time.monotonic()
        self._save: _core.Save | None = save
        self._fence = fence
        self._then = then
        self._awaits_others = False
        self._ended = threading.Event()

    def done(self) -> bool:
        """Whether `wait()` would return, or raise, at once."""
        return self._ended.is_set()

    def wait(self) -> None:
        """Returns once all ranks have committed the checkpoint, or raises CheckpointError."""
        self.await_end()
        self.settle()
        if self.error is not None:
            raise CheckpointError(self.error)

    def await_end(self) -> None:
        if not self.done():
            with marks.SAVING:
                self._wait_aloud()

    def make_way(self) -> None:
        """Returns once the next save may begin."""
        self.await_end()

    def settle(self) -> None:
        """No later call, nor exit, needs to wait for this save or raise its error."""
        with contextlib.suppress(ValueError):
            _unsettled.remove(self)

    def _finish(self) -> None:
        """As `wait`, for callers that did not ask for this very save."""
        self.await_end()
        if self.superseded:
            self.settle()
        else:
            self.wait()

    def _wait_aloud(self) -> None:
        while not self._ended.wait(SAY_AFTER_SECONDS):
            if self._awaits_others:
                say(
                    f"this rank's part of {self.path} is written, and it waits for the others. "
                    "Every rank must call save(); for one rank alone, pass no_dist=True."
                )
                self._ended.wait()

    def _prepare_for_exit(self, has_crashed: bool) -> None:
        if has_crashed and (save := self._save) is not None:
            save.limit_patience(_PATIENCE_AFTER_A_CRASH_SECONDS)

    def _supervise(self) -> None:
        """The engine writes and commits without this thread, unless there is a fence."""
        failure = None
        try:
            self._await_engine()
        except Exception as error:
            failure = str(error)
        self._save = self._fence = None  # they hold the arena
        # After a failure, a writer that is stuck in the kernel may still be using it.
        self.has_freed_arena = failure is None
        self._take_from_engine(failure)

    def _await_engine(self) -> None:
        save = self._save
        assert save is not None
        try:
            save.await_written()
        finally:
            if self._fence is not None:
                self._fence.take_down()
                self.lost_seconds += self._fence.seconds
        done = save.statistics()
        self.lost_seconds += done.gpu_seconds
        if marks.state.recording:
            latencies = done.p99_seconds, done.slowest_seconds
            _core.checkpoint_written(self.step, done.bytes, done.write_seconds, *latencies)
        self._awaits_others = True
        save.await_committed()
        if problem := save.statistics().tidying_problem:
            say(f"an old checkpoint could not be deleted: {problem}")

    def _take_from_engine(self, failure: str | None) -> None:
        self._end(failure)

    def _end(self, failure: str | None) -> None:
        if failure is not None:
            self.superseded = failure == SUPERSEDED
            self.error = f"{self.path} was not saved: {failure}. Earlier checkpoints are untouched."
            if not self.superseded:
                say(self.error)
        elif marks.state.recording:
            _core.checkpoint_committed(self.step, str(self.path), self._captured_ns)
        self.durable_seconds = time.monotonic() - self._began
        self._ended.set()
        if self._then is not None:
            self._then(self)


class Shipment(NamedTuple):
    """Where a save goes from its spool."""

    outbox: Outbox
    parcel: Parcel
    backlog: int


class _Shipped(Saved):
    """A save to a URL. The next may begin once this one is in the spool."""

    def __init__(self, shipment: Shipment, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._outbox, self._parcel, _ = shipment
        self.path = self._parcel.url
        self._patience = self._parcel.patience
        self._exit_began: float | None = None
        self._spooled = threading.Event()

    def make_way(self) -> None:
        if not self.done():
            self._spooled.wait()

    def _wait_aloud(self) -> None:
        """Giving up ends only the wait: the upload goes on."""
        outbox, began = self._outbox, self._exit_began or time.monotonic()
        while not outbox.link.wait(self._ended, 0.25):
            if self._save is not None:  # the engine has its own patience
                began = time.monotonic()
            elif time.monotonic() - max(began, outbox.moved_at) > self._patience:
                raise CheckpointError(
                    f"{self.path} is not committed, and no byte has moved for {self._patience:g} "
                    f"s: {outbox.trouble or 'it waits for other ranks'}. This rank's part waits "
                    f"in {self._parcel.folder}."
                )

    def _prepare_for_exit(self, has_crashed: bool) -> None:
        super()._prepare_for_exit(has_crashed)
        self._exit_began = time.monotonic()  # one wait for all the saves, not one for each
        if has_crashed:
            self._patience = min(self._patience, _PATIENCE_AFTER_A_CRASH_SECONDS)

    def _take_from_engine(self, failure: str | None) -> None:
        try:
            if failure is None:
                self._outbox.send(self._parcel, self._end)
        except OSError as error:
            failure = str(error)
        if failure is not None:
            self._outbox.abandon(self._parcel, failure)
            self._end(f"{failure} (it goes through a local folder, which {SPOOL_VARIABLE} sets)")
        self._spooled.set()


def finish_saves(folder: Location | None = None) -> None:
    """Waits for the saves into `folder`, or into any, whichever object began them."""
    for saved in list(_unsettled):
        if folder in (None, saved.path, saved.path.parent):
            saved._finish()


def _finish_at_exit() -> None:
    has_failed = False
    for saved in list(_unsettled):
        saved._prepare_for_exit(has_crashed=hasattr(sys, "last_value"))
    for saved in list(_unsettled):
        try:
            saved._finish()
        except CheckpointError as error:
            say(f"exiting with an error: {error}")
            saved.settle()
            has_failed = True
    close_outboxes()
    if has_failed:
        _core.exit_with_failure()
        method = multiprocessing.get_start_method(allow_none=True)
        if multiprocessing.parent_process() is not None and method != "spawn":
            sys.stdout.flush()
            os._exit(1)  # such a child is about to leave without any exit handler


# Unlike atexit's handlers, these run in the children of multiprocessing too.
with contextlib.suppress(RuntimeError):  # the interpreter is exiting already
    threading._register_atexit(_finish_at_exit)  # type: ignore[attr-defined]


class Saver:
    """Keeps the staging memory from one save to the next."""

    def __init__(self, patience: float, overlap: bool = False, portable: bool = True) -> None:
        self.latest: Saved | None = None
        self._begun: list[Saved] = []  # several, where they wait for their uploads
        self._patience = patience
        self._overlap = overlap
        self._portable = portable
        self._arena: _core.Arena | None = None  # that `latest` uses
        self._hidden_ddp_modules: Any = None

    def finish(self) -> None:
        """Waits for the saves, and raises the first error that has not been raised before."""
        for saved in self._begun:
            if saved in _unsettled:
                saved._finish()

    def release(self) -> None:
        self._arena = None

    @without_collections()
    def save(
        self,
        state: Mapping[Any, Any],
        to: _core.Destination,
        peers: Peers,
        then: Callable[[Saved], None] | None = None,
        shipment: Shipment | None = None,
    ) -> Saved:
        reason = _SKIPPED
        try:
            if self.latest is not None and self.latest in _unsettled:
                self.latest.make_way()
            self._raise_earlier_error()
            reason, began = "", time.monotonic()
            if shipment is not None:
                shipment.outbox.check_room(shipment.parcel, shipment.backlog)
            capture = self._capture(state, peers)
            layout = _core.Layout(capture.leaves, peers.rank)
            arena = host.arena_for(layout.bytes, self._take_idle_arena())
            streams = stream_handles(capture.gpus)
            save = _core.Save(layout, arena, streams, to, host.threads(), self._patience)
        except Exception as error:
            if shipment is not None:
                shipment.outbox.forgo(shipment.parcel, reason or str(error))
            elif peers.size > 1:
                to.abandon(reason or str(error))
            raise
        if shipment is not None:
            shipment.outbox.make_room(shipment.parcel, shipment.backlog, host.ranks_on_host())
        parts = save, to, Fence(save, capture) if save.defers else None, then
        saved = Saved(*parts) if shipment is None else _Shipped(shipment, *parts)
        saved.lost_seconds = time.monotonic() - began
        is_exiting = not threading.main_thread().is_alive()
        if is_exiting:  # nothing would wait for a thread
            saved._supervise()
        else:
            # Exit bounds its own wait for an upload, and must not then wait for this.
            is_daemon = shipment is not None
            threading.Thread(
                target=saved._supervise, name="stepwatch-save", daemon=is_daemon
            ).start()
        _unsettled.append(saved)
        self._begun.append(saved)
        self.latest, self._arena = saved, arena
        if is_exiting:
            _finish_at_exit()
        return saved

    def _raise_earlier_error(self) -> None:
        """Raising here skips a save, which fails it on the other ranks. If they raised that in
        turn, a loop that catches errors would never save again.
        """
        unsettled = [saved for saved in self._begun if saved in _unsettled]
        ended = [saved for saved in unsettled if saved.done()]
        self._begun = [saved for saved in unsettled if saved not in ended]
        for saved in ended:
            saved.settle()
        for saved in ended:
            if saved.error is not None and not saved.superseded and _SKIPPED not in saved.error:
                raise CheckpointError(saved.error)

    def _take_idle_arena(self) -> _core.Arena | None:
        """Taken, so that a save that a signal handler cuts off from us keeps its own."""
        arena, self._arena = self._arena, None
        is_idle = self.latest is not None and self.latest.has_freed_arena
        return arena if is_idle and arena is not None and arena.is_mapped else None

    def _capture(self, state: Mapping[Any, Any], peers: Peers) -> Capture:
        tree = Tree(state, self._portable)
        ddp_modules = tree.ddp_modules if peers.size > 1 else []
        if peers.size > 1 and not ddp_modules:
            if self._hidden_ddp_modules is None:
                self._hidden_ddp_modules = find_ddp_modules()
            ddp_modules = list(self._hidden_ddp_modules)
        return Capture(tree, peers.global_ranks, ddp_modules, self._overlap)
