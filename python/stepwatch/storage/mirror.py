"""Copies a record's growing segments to a store that cannot append.

Sending a whole segment every two seconds would cost megabytes a second. So what has been added
since goes to `SEGMENT.tail`: the offset at which it belongs, and the bytes.
"""

import contextlib
import struct
from dataclasses import dataclass
from pathlib import Path

from stepwatch.storage.url import Url

TAIL = ".tail"
_OFFSET = struct.Struct("<Q")
_ALWAYS_WHOLE_BYTES = 128 << 10


def joined(segment: bytes, tail: bytes) -> bytes:
    """A tail that is older than the segment adds nothing."""
    if len(tail) < _OFFSET.size or (offset := _OFFSET.unpack_from(tail)[0]) > len(segment):
        return segment
    return segment + tail[_OFFSET.size + len(segment) - offset :]


@dataclass
class _Copy:
    whole: int = 0  # the size of the segment at the URL
    covered: int = 0  # with its tail
    spent_on_tails: int = 0  # since it was last sent whole
    has_tail: bool = False


class Mirror:
    def __init__(self, folder: Path, url: Url) -> None:
        self._folder = folder
        self._url = url
        self._copies: dict[str, _Copy] = {}

    def is_behind(self) -> bool:
        return any(
            size > self._copies.get(file.name, _Copy()).covered
            for file, size in self._segments().items()
        )

    def update(self) -> None:
        """Raises OSError, and may then be called again."""
        segments = self._segments()
        for file, size in segments.items():
            copy = self._copies.setdefault(file.name, _Copy())
            if size > copy.covered:
                self._send(file, copy, copy.spent_on_tails + size - copy.whole >= copy.whole)
        # Only behind a newer one: a spool that was wiped must not take the record with it.
        if segments:
            for name in self._copies.keys() - {file.name for file in segments}:
                del self._copies[name]
                self._discard(name + TAIL)
                self._discard(name)

    def fold_tails(self) -> None:
        """Leaves plain segments at the URL."""
        for file in self._segments():
            if (copy := self._copies.get(file.name)) and copy.has_tail:
                self._send(file, copy, whole=True)
                self._discard(file.name + TAIL)
                copy.has_tail = False

    def _segments(self) -> dict[Path, int]:
        sizes = {}
        for file in sorted(self._folder.glob("*/*.swr"), reverse=True):
            with contextlib.suppress(FileNotFoundError):
                sizes[file] = file.stat().st_size
        return sizes

    def _send(self, file: Path, copy: _Copy, whole: bool) -> None:
        start = 0 if whole or copy.whole < _ALWAYS_WHOLE_BYTES else copy.whole
        try:
            with file.open("rb") as segment:
                segment.seek(start)
                data = segment.read()
        except FileNotFoundError:  # a newer one has replaced it
            return
        if start == 0:
            (self._url / file.name).write_bytes(data)
            copy.whole, copy.spent_on_tails = len(data), 0
        else:
            copy.has_tail = True
            (self._url / (file.name + TAIL)).write_bytes(_OFFSET.pack(start) + data)
            copy.spent_on_tails += len(data)
        copy.covered = start + len(data)

    def _discard(self, name: str) -> None:
        with contextlib.suppress(OSError):  # a store may forbid it, and the record is whole anyway
            (self._url / name).unlink(missing_ok=True)
