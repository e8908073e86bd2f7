"""Starts saves, one at a time, and sees each to its end, at exit too."""

import contextlib
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from stepwatch import _core, marks
from stepwatch._core import CheckpointError
from stepwatch.checkpoint import host
from stepwatch.checkpoint.capture import Capture, stream_handles
from stepwatch.checkpoint.fence import Fence
from stepwatch.checkpoint.peers import SAY_AFTER_SECONDS, Peers
from stepwatch.checkpoint.sharing import find_ddp_modules
from stepwatch.checkpoint.tree import Tree, without_collections
from stepwatch.messages import say

# After an exception the other ranks may never reach their save, and the launcher is waiting.
_PATIENCE_AFTER_A_CRASH_SECONDS = 30
_SKIPPED = "save() raised the error of an earlier save"

# The saves that nothing has waited for yet.
_unsettled: list["Saved"] = []
os.register_at_fork(after_in_child=_unsettled.clear)


class Saved:
    """A save that has begun. `path` is the checkpoint's folder, which appears with the commit."""

    def __init__(self, save: _core.Save, to: _core.Destination, fence: Fence | None) -> None:
        self.path: Path = to.folder
        self.step = to.step
        self.lost_seconds = 0.0  # of training, as far as this rank can tell
        self.durable_seconds = 0.0
        self._captured_ns = to.captured_ns
        self._began = time.monotonic()
        self._save: _core.Save | None = save
        self._fence = fence
        self.error: str | None = None
        self._awaits_others = False
        self._ended = threading.Event()

    def done(self) -> bool:
        """Whether `wait()` would return, or raise, at once."""
        return self._ended.is_set()

    def wait(self) -> None:
        """Returns once all ranks have committed the checkpoint, or raises CheckpointError."""
        if not self.done():
            with marks.SAVING:
                self._wait_aloud()
        self.settle()
        if self.error is not None:
            raise CheckpointError(self.error)

    def _wait_aloud(self) -> None:
        while not self._ended.wait(SAY_AFTER_SECONDS):
            if self._awaits_others:
                say(
                    f"this rank's part of {self.path} is written, and it waits for the others. "
                    "Every rank must call save(); for one rank alone, pass no_dist=True."
                )
                self._ended.wait()

    def settle(self) -> None:
        """No later call, nor exit, needs to wait for this save or raise its error."""
        with contextlib.suppress(ValueError):
            _unsettled.remove(self)

    def _supervise(self, then: Callable[["Saved"], None] | None) -> None:
        """The engine writes and commits without this thread, unless there is a fence."""
        save = self._save
        assert save is not None
        try:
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
            if marks.state.recording:
                _core.checkpoint_committed(self.step, str(self.path), self._captured_ns)
            if problem := save.statistics().tidying_problem:
                say(f"an old checkpoint could not be deleted: {problem}")
        except Exception as error:
            self.error = f"{self.path} was not saved: {error}. Earlier checkpoints are untouched."
            say(self.error)
        self.durable_seconds = time.monotonic() - self._began
        self._save = self._fence = None  # they hold the arena
        self._ended.set()
        if then is not None:
            then(self)


def finish_saves(folder: Path) -> None:
    """Waits for the saves into `folder`, whichever object began them."""
    for saved in list(_unsettled):
        if folder in (saved.path, saved.path.parent):
            saved.wait()


def _finish_at_exit() -> None:
    for saved in list(_unsettled):
        if hasattr(sys, "last_value") and (save := saved._save) is not None:
            save.limit_patience(_PATIENCE_AFTER_A_CRASH_SECONDS)
        try:
            saved.wait()
        except CheckpointError as error:
            say(f"exiting with an error: {error}")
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
        self._patience = patience
        self._overlap = overlap
        self._portable = portable
        self._arena: _core.Arena | None = None  # that `latest` uses
        self._hidden_ddp_modules: Any = None

    def finish(self) -> None:
        """Waits for the latest save, and raises its error unless that has been raised before."""
        if self.latest is not None and self.latest in _unsettled:
            self.latest.wait()

    def release(self) -> None:
        self._arena = None

    @without_collections()
    def save(
        self,
        state: Mapping[Any, Any],
        to: _core.Destination,
        peers: Peers,
        then: Callable[[Saved], None] | None = None,
    ) -> Saved:
        reason = _SKIPPED
        try:
            self._finish_unless_skipped()
            reason, began = "", time.monotonic()
            capture = self._capture(state, peers)
            layout = _core.Layout(capture.leaves, peers.rank)
            arena = host.arena_for(layout.bytes, self._take_idle_arena())
            streams = stream_handles(capture.gpus)
            save = _core.Save(layout, arena, streams, to, host.threads(), self._patience)
        except Exception as error:
            if peers.size > 1:
                to.abandon(reason or str(error))
            raise
        saved = Saved(save, to, Fence(save, capture) if save.defers else None)
        saved.lost_seconds = time.monotonic() - began
        is_exiting = not threading.main_thread().is_alive()
        if is_exiting:  # nothing would wait for a thread
            saved._supervise(then)
        else:
            threading.Thread(target=saved._supervise, args=[then], name="stepwatch-save").start()
        _unsettled.append(saved)
        self.latest, self._arena = saved, arena
        if is_exiting:
            _finish_at_exit()
        return saved

    def _finish_unless_skipped(self) -> None:
        """Raising here skips a save, which fails it on the other ranks. If they raised that in
        turn, a loop that catches errors would never save again.
        """
        try:
            self.finish()
        except CheckpointError as error:
            if _SKIPPED not in str(error):
                raise

    def _take_idle_arena(self) -> _core.Arena | None:
        """Taken, so that a save that a signal handler cuts off from us keeps its own."""
        arena, self._arena = self._arena, None
        # After a failure, a writer that is stuck in the kernel may still be using it.
        is_idle = self.latest is not None and self.latest.done() and self.latest.error is None
        return arena if is_idle and arena is not None and arena.is_mapped else None

    def _capture(self, state: Mapping[Any, Any], peers: Peers) -> Capture:
        tree = Tree(state, self._portable)
        ddp_modules = tree.ddp_modules if peers.size > 1 else []
        if peers.size > 1 and not ddp_modules:
            if self._hidden_ddp_modules is None:
                self._hidden_ddp_modules = find_ddp_modules()
            ddp_modules = list(self._hidden_ddp_modules)
        return Capture(tree, peers.global_ranks, ddp_modules, self._overlap)
