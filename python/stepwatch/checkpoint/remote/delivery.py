"""How ranks make one checkpoint of their parcels, through the store alone.

Each uploads its data and then its manifest. Rank 0 merges the manifests, uploads `.metadata`,
which is the commit, and deletes them. Every step here raises OSError, and may be repeated.
"""

import contextlib
from collections.abc import Callable, Container, Iterable
from pathlib import Path

from stepwatch import _core
from stepwatch.checkpoint.remote.parcel import METADATA, Parcel, pins_in
from stepwatch.checkpoint.remote.shelf import delete_files, delete_saves, in_parallel


class Delivery:
    def __init__(self, parcel: Parcel) -> None:
        self._parcel = parcel
        self._url = parcel.url
        self._notice = parcel.url / parcel.file_name("failed", rank=0)
        self._manifests = [parcel.file_name("manifest", rank) for rank in range(parcel.world_size)]
        self._pulses = 0

    def send_data(self, on_bytes: Callable[[int], None]) -> None:
        file = self._own("distcp")
        (self._url / file.name).upload(file, on_bytes)

    def send_manifest(self) -> None:
        for pin in pins_in(self._parcel.folder):
            (self._url.parent / pin.name).write_bytes(b"")
        file = self._own("manifest")
        (self._url / file.name).write_bytes(file.read_bytes())

    def send_failure(self, reason: str) -> None:
        if not self._notice.exists():
            self._notice.write_bytes(reason.encode(errors="replace"))

    def pulse(self) -> None:
        """An upload shows only once it is whole, so this file grows meanwhile."""
        self._pulses += 1
        (self._url / self._parcel.file_name("draft")).write_bytes(bytes(self._pulses))

    def leaders_pulse(self) -> int | None:
        return (self._url / self._parcel.file_name("draft", rank=0)).size()

    def raise_failure(self) -> None:
        """Of any rank."""
        with contextlib.suppress(FileNotFoundError):
            raise _core.CheckpointError(self._notice.read_bytes().decode(errors="replace"))

    def missing_ranks(self, files: Container[str]) -> list[int]:
        return [rank for rank, name in enumerate(self._manifests) if name not in files]

    def commit(self, files: Container[str]) -> None:
        """Once no rank is missing from `files`."""
        for rank in range(self._parcel.world_size):
            if (name := self._parcel.file_name("distcp", rank)) not in files:
                raise _core.CheckpointError(f"{name} was deleted while it was being saved")
        try:
            sealed = in_parallel(lambda name: (self._url / name).read_bytes(), self._manifests)
        except FileNotFoundError as error:
            raise _core.CheckpointError(f"it was deleted while being saved ({error})") from None
        (self._url / METADATA).write_bytes(_core.merge_manifests(sealed))

    def tidy(self, later_tokens: Iterable[int] = ()) -> None:
        """After the commit."""
        parcel = self._parcel
        if not parcel.serial:  # before the others may begin their next save into this folder
            delete_saves(self._url, {parcel.token, *later_tokens})
        drafts = {parcel.file_name("draft", rank) for rank in range(parcel.world_size)}
        delete_files(self._url, [*(drafts & self._url.entries().keys()), *self._manifests])

    def is_committed(self) -> bool:
        """Once this rank's manifest has been sent."""
        parcel = self._parcel
        if parcel.serial:
            return (self._url / METADATA).exists()
        is_taken = not (self._url / parcel.file_name("manifest")).exists()
        return is_taken and (self._url / parcel.file_name("distcp")).exists()

    def _own(self, extension: str) -> Path:
        file = self._parcel.folder / self._parcel.file_name(extension)
        if not file.exists():
            raise _core.CheckpointError(f"{file} was deleted before it was uploaded")
        return file
