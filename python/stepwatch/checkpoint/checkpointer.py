"""The Checkpointer that users call."""

import operator
import os
import secrets
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any

import torch.distributed as dist

from stepwatch import _core, marks, stopping
from stepwatch.checkpoint import interval
from stepwatch.checkpoint.loading import Load, check_is_checkpoint, find_candidates
from stepwatch.checkpoint.peers import Peers, check_joined, peers_of
from stepwatch.checkpoint.remote.fetching import Fetcher
from stepwatch.checkpoint.remote.outbox import LISTING_SECONDS, outbox_for
from stepwatch.checkpoint.remote.parcel import Parcel, Retention
from stepwatch.checkpoint.remote.shelf import Shelf
from stepwatch.checkpoint.saving import Saved, Saver, Shipment, finish_saves
from stepwatch.hooks import losses
from stepwatch.options import parse_duration
from stepwatch.storage.location import Location, Url, parse_location
from stepwatch.storage.mounts import warn_if_it_vanishes

DEFAULT_TIMEOUT_SECONDS = 600
DEFAULT_BACKLOG = 8
_LARGEST_STEP = 10**18 - 1

# The object whose count of a folder's saves is up to date.
_numbering: "weakref.WeakValueDictionary[tuple[Location, Peers], Checkpointer]" = (
    weakref.WeakValueDictionary()
)


def _whole_number(name: str, value: Any, least: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a whole number, not {value!r}") from None
    if isinstance(value, bool) or not least <= number <= _LARGEST_STEP:
        raise ValueError(f"{name} must be {least} or more, and below 10**18, not {value!r}")
    return number


class Checkpointer:
    """Saves and loads the checkpoints in one folder or URL. Every rank makes the same calls.

    keep: how many of the latest checkpoints stay; by default, all. So does the last before a NaN.
    keep_every: checkpoints whose step is a multiple of this stay as well.
    overlap: copy optimizers' state during the next forward and backward pass.
    every: when `due` is true: a number of steps, or a time such as "30m". By default the best
        interval for the measured cost of a save and `mtbf`, the job's mean time between failures.
    timeout: how long a save or load may stand still before it fails.
    backlog: how many saves to a URL may wait on the local disk, behind the one in transit.
    process_group, no_dist: the ranks that take part, as in DCP; by default, all.
    """

    def __init__(
        self,
        dir: str | os.PathLike[str] | Url,
        keep: int | None = None,
        *,
        keep_every: int | None = None,
        overlap: bool = False,
        every: int | str | None = None,
        mtbf: float | str | None = None,
        timeout: float | str = DEFAULT_TIMEOUT_SECONDS,
        backlog: int = DEFAULT_BACKLOG,
        process_group: Any = None,
        no_dist: bool = False,
    ) -> None:
        self.dir = parse_location(dir)
        if isinstance(self.dir, Path) and self.dir.exists() and not self.dir.is_dir():
            raise NotADirectoryError(f"{self.dir} is a file; checkpoints need a folder")
        if every is not None and mtbf is not None:
            raise ValueError("give every= or mtbf=, not both: mtbf only serves to choose every")
        self._keep = 0 if keep is None else _whole_number("keep", keep, 1)
        self._keep_every = 0 if keep_every is None else _whole_number("keep_every", keep_every, 1)
        self._every_steps = self._every_seconds = None
        if isinstance(every, str) and not every.strip().isdecimal():
            self._every_seconds = parse_duration(every)
        elif every is not None:
            steps = int(every) if isinstance(every, str) else every
            self._every_steps = _whole_number('every, unless it is a time such as "30m",', steps, 1)
        self._mtbf = None if mtbf is None else parse_duration(mtbf)
        self._patience = parse_duration(timeout)
        self._backlog = _whole_number("backlog", backlog, 1)
        self._group, self._no_dist = process_group, no_dist
        self._saver = Saver(self._patience, overlap)
        self._token = self._serial = 0
        self._damaged: list[str] = []
        if self._keep:
            losses.install()
        self._cost: tuple[float, float] | None = None
        self._timed: Saved | None = None  # not always the latest, which may never be done
        self._timetable: interval.Timetable | None = None
        # Meeting now spares the first save a wait. A script may also make this before its group.
        self._known_peers = peers_of(process_group, no_dist) if dist.is_initialized() else None

    def save(self, step: int, state: Mapping[str, Any]) -> Saved:
        """Captures `state` as it is now, and returns once training may go on.

        It first waits for the save before, though not for its upload, and raises an earlier save's
        error if nothing else has.
        """
        step = _whole_number("step", step, 0)
        with marks.SAVING:
            peers = self._peers()
            check_joined(peers, self._no_dist)
            if _numbering.get((self.dir, peers)) is not self:
                finish_saves(self.dir)
                self._take_over_numbering(None)
            self._serial += 1
            if self._timetable is not None:
                self._timetable.saved()
            token = self._token + self._serial
            to = _core.Destination(
                folder=self._local_root(),
                is_root=True,
                is_spool=isinstance(self.dir, Url),
                token=token,
                serial=self._serial,
                step=step,
                rank=peers.rank,
                world_size=peers.size,
                keep=self._keep,
                keep_every=self._keep_every,
                damaged=self._damaged,
            )
            if self._keep:
                to.guard_against_nan()
            shipment = None
            if isinstance(self.dir, Url):
                retention = Retention(self._keep, self._keep_every, list(self._damaged))
                url = self.dir / to.folder.name
                parcel = Parcel(
                    to.folder,
                    url,
                    token,
                    self._serial,
                    step,
                    peers.rank,
                    peers.size,
                    self._patience,
                    retention,
                )
                # Time is short at a stop, so the last save waits behind as few as it can.
                backlog = 1 if stopping.is_stopping() else self._backlog
                shipment = Shipment(outbox_for(self.dir, peers), parcel, backlog)
            saved = self._saver.save(state, to, peers, shipment=shipment)
            self._note_cost()
            self._timed = self._timed or saved
            return saved

    def load(
        self,
        state: Mapping[str, Any],
        *,
        step: int | None = None,
        path: str | os.PathLike[str] | Url | None = None,
        skip: str | Iterable[str] = (),
    ) -> int | None:
        """Loads the latest checkpoint that verifies into `state`, and returns its step.

        It returns None only if the folder has no checkpoint. `step` picks another, and `path` one
        anywhere, stock DCP's included. `skip` lists keys, or patterns, to leave as they are.
        """
        if step is not None and path is not None:
            raise ValueError("give step= or path=, not both")
        wanted = None if step is None else _whole_number("step", step, 0)
        with marks.LOADING:
            peers = self._peers()
            finish_saves(self.dir)
            fetcher = Fetcher(peers, self._patience)
            self._take_over_numbering(fetcher if path is None else None)
            if path is None:
                names = peers.broadcast(
                    lambda: find_candidates(self.dir, wanted, fetcher), self._patience
                )
                folders: list[Location] = [self.dir / name for name in names]
            else:
                folders = [parse_location(path)]
                finish_saves(folders[0])
                peers.broadcast(lambda: check_is_checkpoint(folders[0], fetcher), self._patience)
            if not folders:
                return None
            skipped = [skip] if isinstance(skip, str) else list(skip)
            load = Load(state, skipped, peers, self._patience)
            loaded = load.first_of(folders, accept_stock=path is not None)
            self._damaged += load.damaged
            if self._keep and load.folder.parent == self.dir:
                _core.guard_loaded_against_nan(self._local_root() / load.folder.name)
        if loaded >= 0:
            marks.set_step(loaded + 1)
        return max(loaded, 0)

    def due(self, step: int) -> bool:
        """Whether to save after this step. Call it at every step; all ranks get one answer."""
        step = _whole_number("step", step, 0)
        if stopping.is_agreed(step):
            return True
        if self._every_steps is not None:
            return step > 0 and step % self._every_steps == 0
        if self._timetable is None:
            self._timetable = interval.Timetable(self._peers(), self._patience, self._interval)
        return self._timetable.due(step)

    def wait(self) -> None:
        """Waits for the saves in flight, if there are any, and raises the first error."""
        self._saver.finish()

    def close(self) -> None:
        """As `wait`, and frees the staging memory."""
        try:
            self.wait()
        finally:
            self._saver.release()

    def __enter__(self) -> "Checkpointer":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        if kind is None:  # else exit waits, with less patience for ranks that may never come
            self.close()

    def _peers(self) -> Peers:
        # Once the group is destroyed, each rank would take itself for the whole job.
        if dist.is_initialized() or self._known_peers is None:
            peers = peers_of(self._group, self._no_dist)
            if peers is not self._known_peers:
                self._known_peers, self._timetable = peers, None
        return self._known_peers

    def _local_root(self) -> Path:
        """Where the engine writes."""
        return outbox_for(self.dir, self._peers()).spool if isinstance(self.dir, Url) else self.dir

    def _take_over_numbering(self, fetcher: Fetcher | None) -> None:
        """Only with a fetcher does it wait for a store that is down."""
        peers = self._peers()

        def last_serial() -> int:
            if not isinstance(self.dir, Url):
                warn_if_it_vanishes(self.dir, "the checkpoints")
                return _core.last_checkpoint_serial(self.dir)
            if fetcher is None:
                with marks.phase("listing checkpoints", timeout=2 * LISTING_SECONDS):
                    return outbox_for(self.dir, peers).last_serial()
            return fetcher.patiently(Shelf(self.dir).last_serial)

        self._serial, self._token = peers.broadcast(
            lambda: (last_serial(), secrets.randbits(62)), self._patience
        )
        _numbering[self.dir, peers] = self

    def _note_cost(self) -> None:
        if (timed := self._timed) is not None and timed.done():
            self._timed = None
            if not timed.superseded:
                self._cost = timed.lost_seconds, timed.durable_seconds

    def _interval(self) -> float:
        if self._every_seconds is not None:
            return self._every_seconds
        mtbf = self._mtbf or interval.default_mtbf(self._peers().size)
        self._note_cost()
        return interval.best_interval(mtbf, *(self._cost or (None,)))
