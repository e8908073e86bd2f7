"""Delivers one spool's parcels in order, in the courier. No failure of the store ends one."""

import contextlib
import dataclasses
import functools
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from stepwatch._core import CheckpointError
from stepwatch.checkpoint.remote import leftovers
from stepwatch.checkpoint.remote.delivery import Delivery
from stepwatch.checkpoint.remote.parcel import Parcel, holds_once, pins_in
from stepwatch.checkpoint.remote.shelf import Shelf
from stepwatch.messages import say
from stepwatch.storage.credentials import scrub
from stepwatch.storage.retry import SILENT_AFTER_SECONDS, persist
from stepwatch.storage.url import Url

_PINS_EVERY_SECONDS = 1.0
_LONGEST_POLL_SECONDS = 2.0
_LONGEST_PULSE_SECONDS = 5.0
_SHARE_OF_PATIENCE = 0.75  # so that the cause is known before a wait() gives up
# A store that takes the bytes and fails each time must come to look stopped.
_MOST_RESENDS = 8
# What a sign of life from another rank counts as, so that a monitor that is alone sees it too.
_OTHERS_BYTES = 64 << 10
_ADVICE = "Every rank must save the same steps, and be able to reach the store"
_T = TypeVar("_T")


class _Dropped(Exception):
    pass


class Lane:
    """`tell` takes the name of an Outbox method, and its arguments."""

    def __init__(self, spool: Path, root: Url, tell: Callable[..., None]) -> None:
        self.spool = spool
        self.root = root
        self._tell = tell
        self._shelf = Shelf(root)
        self._queue: dict[int, Parcel] = {}
        self._wake = threading.Event()
        self._sent_pins: set[Path] = set()
        self._error = self._stuck = ""
        self._asked_at: float | None = None  # or when that request last moved bytes
        self._sent = self._most_sent = 0  # of the data that is being sent, if any
        threading.Thread(target=self._run, daemon=True).start()

    def add(self, parcel: Parcel) -> None:
        self._queue[parcel.token] = parcel
        self._wake.set()

    def drop(self, token: int) -> None:
        if parcel := self._queue.pop(token, None):
            shutil.rmtree(parcel.folder, ignore_errors=True)

    def ask_last_serial(self) -> None:
        def ask() -> None:
            try:
                self._tell("on_last_serial", self._shelf.last_serial())
            except OSError as error:
                self._tell("on_last_serial", error)

        threading.Thread(target=ask, daemon=True).start()

    def is_sending(self) -> bool:
        return self._sent < self._most_sent

    def count_sent(self, count: int) -> None:
        if count and self.is_sending():
            self._sent += count
            self._asked_at = time.monotonic()
            self._tell("on_progress", count)

    def trouble(self) -> str:
        since = self._asked_at
        is_silent = since is not None and time.monotonic() - since > SILENT_AFTER_SECONDS
        return self._error or ("the store does not answer" if is_silent else self._stuck)

    def owes_word(self) -> bool:
        """Whether a pin or a failure has yet to reach the store."""
        self._wake.set()
        has_failures = any(parcel.failure for parcel in list(self._queue.values()))
        return has_failures or bool(self._unsent_pins())

    def _run(self) -> None:
        while True:
            self._wake.clear()
            self._persist(None, self._send_pins)
            if parcel := next(iter(self._queue.copy().values()), None):
                with contextlib.suppress(_Dropped):
                    self._see_through(parcel)
            else:
                self._wake.wait(_PINS_EVERY_SECONDS)

    def _see_through(self, parcel: Parcel) -> None:
        delivery = Delivery(parcel)
        if parcel.failure:
            self._persist(parcel, functools.partial(delivery.send_failure, parcel.failure))
            self.drop(parcel.token)
            return
        try:
            self._send(parcel, delivery)
            (self._follow if parcel.rank else self._lead)(parcel, delivery)
        except _Dropped:
            raise
        except Exception as error:  # a lane that died would leave its rank waiting
            reason = scrub(str(error) if isinstance(error, CheckpointError) else repr(error))
            shutil.rmtree(parcel.folder, ignore_errors=True)
            if parcel.world_size > 1:
                self._queue[parcel.token] = dataclasses.replace(parcel, failure=reason)
            else:
                self.drop(parcel.token)
            self._tell("on_end", parcel.token, reason)
            return
        if parcel.serial:
            leftovers.sweep(self.spool)
        parcel.remove_label()  # first, since the rank may exit as soon as it hears
        self._tell("on_end", parcel.token, None)
        self.drop(parcel.token)

    def _send(self, parcel: Parcel, delivery: Delivery) -> None:
        sent = parcel.folder / "sent"  # for the courier that follows, if this one is killed
        if sent.exists():
            return
        size = sum(file.stat().st_size for file in parcel.folder.iterdir())
        with self._sending(parcel, delivery, size):
            self._persist(parcel, functools.partial(delivery.send_data, self.count_sent))
        self._persist(parcel, self._send_pins)  # rank 0 may prune once it has the manifest
        self._persist(parcel, delivery.send_manifest)
        _mark(sent)
        self._tell("on_progress", 0)

    @contextlib.contextmanager
    def _sending(self, parcel: Parcel, delivery: Delivery, size: int) -> Iterator[None]:
        done = threading.Event()

        def pulse() -> None:
            sent = 0
            while parcel.world_size > 1 and not done.wait(_pulse_seconds(parcel)):
                if sent != (sent := self._sent):
                    with contextlib.suppress(OSError):
                        delivery.pulse()

        self._sent, self._most_sent = 0, _MOST_RESENDS * size
        pulser = threading.Thread(target=pulse, daemon=True)
        pulser.start()
        try:
            yield
        finally:
            self._most_sent = 0
            done.set()
            pulser.join()

    def _lead(self, parcel: Parcel, delivery: Delivery) -> None:
        committed = parcel.folder / "committed"
        if not committed.exists():
            files = self._await_parts(parcel, delivery)
            self._persist(parcel, functools.partial(delivery.commit, files))
            _mark(committed)
        if not parcel.serial and parcel.world_size > 1:  # that is how the others hear of it
            self._persist(parcel, lambda: delivery.tidy(self._queue.copy()))
            return
        try:
            delivery.tidy(self._queue.copy())
            if parcel.serial:
                self._shelf.prune(parcel.serial, parcel.retention)
        except OSError as error:  # the next commit tries again
            say(f"an old checkpoint could not be deleted: {error}")

    def _await_parts(self, parcel: Parcel, delivery: Delivery) -> dict[str, int]:
        files: dict[str, int] = {}
        pulsed_at = time.monotonic()

        def look() -> dict[str, int] | None:
            nonlocal files, pulsed_at
            before, files = files, parcel.url.entries()
            if parcel.file_name("failed") in files:
                delivery.raise_failure()
            if not delivery.missing_ranks(files):
                return None
            others = {name: size for name, size in files.items() if name != own_pulse}
            is_news = not others.items() <= before.items()
            if is_news and time.monotonic() - pulsed_at > _pulse_seconds(parcel):
                pulsed_at = time.monotonic()
                delivery.pulse()
            return others

        own_pulse = parcel.file_name("draft")
        self._poll(parcel, look, lambda: f"the part of rank {delivery.missing_ranks(files)[0]}")
        return files

    def _follow(self, parcel: Parcel, delivery: Delivery) -> None:
        def look() -> int | None:
            if delivery.is_committed():
                return None
            delivery.raise_failure()
            return delivery.leaders_pulse() or 0

        self._poll(parcel, look, lambda: "rank 0's commit")

    def _poll(self, parcel: Parcel, look: Callable[[], object], awaited: Callable[[], str]) -> None:
        """Until `look` gives None. It never gives up: another node may just be cut off."""
        waited = quiet = 0.0  # outages left out
        seen = None
        while (now := self._persist(parcel, look)) is not None:
            if now != seen:
                seen, quiet = now, 0
                self._tell("on_progress", _OTHERS_BYTES)
            if quiet > _SHARE_OF_PATIENCE * parcel.patience:
                quiet = 0
                self._stuck = f"{awaited()} does not come for {parcel.url.name}. {_ADVICE}"
                self._tell("on_stuck", parcel.token)
            pause = min(0.05 + waited / 8, _LONGEST_POLL_SECONDS)
            time.sleep(pause)
            waited, quiet = waited + pause, quiet + pause
            self._persist(parcel, self._send_pins)
        self._stuck = ""

    def _unsent_pins(self) -> set[Path]:
        return {pin for pin in pins_in(self.spool) if not holds_once(pin)} - self._sent_pins

    def _send_pins(self) -> None:
        for pin in self._unsent_pins():
            (self.root / pin.name).write_bytes(b"")
            self._sent_pins.add(pin)

    def _persist(self, parcel: Parcel | None, request: Callable[[], _T]) -> _T:
        def attempt() -> _T:
            if parcel is not None and parcel.token not in self._queue:
                raise _Dropped
            return request()

        def note(error: OSError) -> None:
            self._error = str(error)

        self._asked_at = time.monotonic()
        try:
            return persist(attempt, note)
        finally:
            self._error, self._asked_at = "", None


def _pulse_seconds(parcel: Parcel) -> float:
    return min(_LONGEST_PULSE_SECONDS, parcel.patience / 8)


def _mark(file: Path) -> None:
    with contextlib.suppress(OSError):  # the parcel was dropped, or the disk is full
        file.touch()
