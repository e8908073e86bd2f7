"""A rank's saves that wait for their commit at a URL."""

import collections
import contextlib
import dataclasses
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stepwatch._core import CheckpointError
from stepwatch.checkpoint.remote.backlog import choose_superseded
from stepwatch.checkpoint.remote.link import Link
from stepwatch.checkpoint.remote.parcel import Parcel, holds_once, pins_in
from stepwatch.messages import say
from stepwatch.storage.flow import count_as_written
from stepwatch.storage.spool import lock, make_spool
from stepwatch.storage.url import Url

if TYPE_CHECKING:
    from stepwatch.checkpoint.peers import Peers

SUPERSEDED = "a later save took its place while it waited for its upload"
LISTING_SECONDS = 10.0
_LOCAL_RANK_VARIABLES = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")
_DROPS_REPEATED = 32  # for a rank that has missed some, since its own save raised

_link: Link | None = None
_outboxes: dict[Path, "Outbox"] = {}


class Outbox:
    def __init__(self, root: Url, peers: "Peers", link: Link) -> None:
        self.root = root
        self.peers = peers
        self.link = link
        try:
            self.spool = make_spool("checkpoints", root)
        except OSError as error:
            raise CheckpointError(str(error)) from None
        with contextlib.suppress(OSError):  # where it cannot be locked, nothing can sweep it either
            lock(self.spool)
        self.moved_at = time.monotonic()
        self.trouble = ""
        self._pending: dict[int, tuple[Parcel, Callable[[str | None], None]]] = {}
        self._dropped: collections.deque[int] = collections.deque(maxlen=_DROPS_REPEATED)
        self._part_bytes = 0
        self._is_outrun = False
        self._stuck = -1  # the token of a save that has waited long for other ranks
        self._listed = threading.Event()
        self._last_serial: int | OSError = 0

    def introduce(self) -> None:
        """Tells a new courier all that it needs."""
        local_rank = next(filter(None, map(os.environ.get, _LOCAL_RANK_VARIABLES)), "0")
        # One courier on each node reports outages.
        self.link.tell(self.spool, "open", self.root, self.peers.rank == 0 or local_rank == "0")
        for parcel, _ in list(self._pending.values()):
            self.link.tell(self.spool, "add", parcel)

    def last_serial(self) -> int:
        """If the store does not say in time, the clock gives one that is above any count."""
        self._listed.clear()
        self.link.tell(self.spool, "ask_last_serial")
        if self.link.wait(self._listed, LISTING_SECONDS):
            if isinstance(self._last_serial, PermissionError):
                raise self._last_serial
            if isinstance(self._last_serial, int):
                return self._last_serial
        return time.time_ns() // 10**6

    def check_room(self, parcel: Parcel, backlog: int) -> None:
        """Saves that cannot give way must still not fill the disk."""
        named = [each for each, _ in list(self._pending.values()) if not each.serial]
        if parcel.rank == 0 and not parcel.serial and len(named) > backlog:
            raise CheckpointError(
                f"{parcel.url} was not saved: {len(named)} earlier saves wait for their uploads "
                f"({self.trouble or 'the store is slow'}). Wait for their futures, or use a "
                "Checkpointer, whose later saves take the place of earlier ones."
            )

    def make_room(self, parcel: Parcel, backlog: int, ranks_on_host: int) -> None:
        """Once that save has begun. Rank 0 chooses for all, or each might upload other saves."""
        if parcel.rank != 0:
            return
        if self._stuck in self._pending:
            self._dropped.append(self._stuck)
            self._drop(self._dropped)
        waiting = [each for each, _ in list(self._pending.values())][1:]
        if waiting and self._part_bytes:
            # Half of the free disk, as with memory.
            spare = shutil.disk_usage(self.spool).free // ranks_on_host // self._part_bytes
            backlog = max(1, min(backlog, (spare + len(waiting)) // 2))
        superseded = choose_superseded(waiting, parcel, backlog, pins_in(self.spool).values())
        if superseded and not self._is_outrun:
            self._is_outrun = True
            say(
                f"saves to {self.root} outrun their uploads, so some that wait give way to later "
                f"ones, beginning with {superseded[0].url.name}"
            )
        self._dropped += [each.token for each in superseded]
        self._drop(self._dropped)
        self._publish_drops(parcel)

    def forgo(self, parcel: Parcel, reason: str) -> None:
        """In place of `make_room`, for a save that could not begin."""
        if parcel.rank == 0:
            self._publish_drops(parcel)
        self.abandon(parcel, reason)

    def send(self, parcel: Parcel, on_end: Callable[[str | None], None]) -> None:
        """Once the engine has written it. `on_end` gets None for a commit, and else the reason."""
        self.moved_at = time.monotonic()
        for pin in filter(holds_once, pins_in(self.spool)):
            pin.rename(parcel.folder / pin.name)
        parcel.write_label()
        self._part_bytes = (parcel.folder / parcel.file_name("distcp")).stat().st_size
        if parcel.rank != 0:
            with contextlib.suppress(RuntimeError):  # the courier will say that rank 0 is gone
                dropped, pending = self.peers.receive(f"superseded/{parcel.token}", parcel.patience)
                self._drop(dropped if self._stuck in pending else [*dropped, self._stuck])
        with self.link.lock:
            self._pending[parcel.token] = parcel, on_end
            self.link.tell(self.spool, "add", parcel)

    def abandon(self, parcel: Parcel, reason: str) -> None:
        """In place of `send`."""
        shutil.rmtree(parcel.folder, ignore_errors=True)
        if parcel.world_size > 1:
            failure = f"on rank {parcel.rank}, {reason}"
            self.link.tell(self.spool, "add", dataclasses.replace(parcel, failure=failure))

    def _publish_drops(self, parcel: Parcel) -> None:
        self.peers.publish(f"superseded/{parcel.token}", [list(self._dropped), list(self._pending)])

    def _drop(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            if entry := self._pending.pop(token, None):
                self.link.tell(self.spool, "drop", token)
                entry[1](SUPERSEDED)

    # The courier calls these.

    def on_progress(self, count: int) -> None:
        self.moved_at = time.monotonic()
        count_as_written(count)

    def on_trouble(self, trouble: str) -> None:
        self.trouble = trouble

    def on_stuck(self, token: int) -> None:
        self._stuck = token

    def on_last_serial(self, answer: int | OSError) -> None:
        self._last_serial = answer
        self._listed.set()

    def on_end(self, token: int, error: str | None) -> None:
        self.moved_at = time.monotonic()
        entry = self._pending.pop(token, None)
        if self._is_outrun and not self._pending:
            self._is_outrun = False
            say(f"uploads to {self.root} have caught up with the saves")
        if entry:
            entry[1](error)


def outbox_for(root: Url, peers: "Peers") -> Outbox:
    global _link
    for outbox in _outboxes.values():
        if outbox.root == root and outbox.peers is peers:
            return outbox
    _link = _link or Link(_hear, _introduce_all)
    with _link.lock:
        outbox = Outbox(root, peers, _link)
        _outboxes[outbox.spool] = outbox
        outbox.introduce()
    return outbox


def close_outboxes() -> None:
    """At exit. The courier removes the spools, or says what stays in them."""
    global _link
    if _link is not None:
        _link.close()
        _link = None
        _outboxes.clear()


def _hear(spool: Path, method: str, arguments: Any) -> None:
    if outbox := _outboxes.get(spool):
        getattr(outbox, method)(*arguments)


def _introduce_all() -> None:
    for outbox in _outboxes.values():
        outbox.introduce()


def _forget_in_child() -> None:
    global _link
    if _link is not None:
        _link.forget()
        _link = None
        _outboxes.clear()


os.register_at_fork(after_in_child=_forget_in_child)
