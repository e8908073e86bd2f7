"""Reads checkpoints at a URL for a load, which has to wait for the store."""

import functools
import time
from collections.abc import Callable
from typing import TypeVar

from stepwatch import _core
from stepwatch.checkpoint.peers import Peers
from stepwatch.checkpoint.remote.parcel import METADATA
from stepwatch.messages import say
from stepwatch.storage.flow import count_as_read
from stepwatch.storage.retry import persist
from stepwatch.storage.url import Url

_T = TypeVar("_T")


class Fetcher:
    """An outage is never taken for an empty folder or for damage, which would lose progress."""

    def __init__(self, peers: Peers, patience: float) -> None:
        self._peers = peers
        self._patience = patience
        self._is_waiting = False

    def patiently(self, request: Callable[[], _T]) -> _T:
        began = time.monotonic()

        def on_error(error: OSError) -> None:
            if isinstance(error, FileNotFoundError):
                raise _core.DamagedCheckpoint(str(error))
            if isinstance(error, PermissionError):
                raise _core.CheckpointError(str(error))
            if time.monotonic() - began > self._patience:
                raise _core.CheckpointError(f"the store has failed for too long: {error}")
            self._peers.pulse()
            self._note_waiting(True, f"the load waits for the store, and tries again: {error}")

        answer = persist(request, on_error)
        self._note_waiting(False, "the store answers again, and the load goes on")
        return answer

    def reader(self, folder: Url, accept_stock: bool) -> _core.Reader | None:
        """None for stock DCP's. The reader fetches only the ranges that this rank needs."""
        metadata = self.patiently((folder / METADATA).read_bytes)
        if accept_stock and _core.is_stock_metadata(metadata):
            return None

        def read(name: str, offset: int, count: int) -> bytes:
            request = functools.partial((folder / name).read_bytes, offset, offset + count)
            data = self.patiently(request)
            count_as_read(len(data))
            return data

        return _core.Reader(metadata, lambda name: self.patiently((folder / name).size), read)

    def _note_waiting(self, is_waiting: bool, message: str) -> None:
        was_waiting, self._is_waiting = self._is_waiting, is_waiting
        if is_waiting != was_waiting and self._peers.rank == 0:
            say(message)
