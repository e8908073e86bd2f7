"""Standing findings and requests to stop, in memory that the monitor writes and its ranks read.

Neither side takes a lock or waits for the other. A posting never overwrites the one before it, and
counts once the header points at it, so a monitor that stops half way leaves a whole one behind.
"""

import contextlib
import dataclasses
import json
import mmap
import os
import struct
import zlib

from stepwatch import _core
from stepwatch.report.model import Finding

_HEADER = struct.Struct("QQI")  # the posting's offset, size and checksum
_STOPS = struct.Struct("BB")  # behind the header: the latest request's cause, and a count of them
_POSTINGS = _HEADER.size + _STOPS.size


class Board:
    def __init__(self) -> None:
        self.descriptor = _core.create_memory_file("stepwatch-findings")
        os.pwrite(self.descriptor, bytes(_POSTINGS), 0)
        self.posted: list[Finding] = []
        self._begin = self._end = _POSTINGS
        self._stops = 0

    def ask_to_stop(self, cause: _core.StopCause) -> None:
        self._stops = self._stops % 255 + 1
        os.pwrite(self.descriptor, _STOPS.pack(cause, self._stops), _HEADER.size)

    def post(self, findings: list[Finding]) -> None:
        if findings == self.posted:
            return
        text = json.dumps([dataclasses.asdict(finding) for finding in findings]).encode()
        begin = _POSTINGS if _POSTINGS + len(text) <= self._begin else self._end
        with contextlib.suppress(OSError):  # short of memory; the next call tries again
            if os.pwrite(self.descriptor, text, begin) == len(text):
                os.pwrite(self.descriptor, _HEADER.pack(begin, len(text), zlib.crc32(text)), 0)
                self.posted, self._begin, self._end = findings, begin, begin + len(text)


class BoardReader:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        # Mapped, because a system call would hand the GIL to another thread in every step.
        self._header = mmap.mmap(descriptor, _POSTINGS, access=mmap.ACCESS_READ)
        # One attribute, so that threads never see a header with another's findings.
        self._known: tuple[bytes, list[Finding]] = (bytes(_HEADER.size), [])

    def stop_requests(self) -> tuple[int, _core.StopCause]:
        """A number that changes with each request, and the latest one's cause."""
        cause, count = _STOPS.unpack_from(self._header, _HEADER.size)
        return count if cause else 0, _core.StopCause(cause)

    def read(self) -> list[Finding]:
        known_header, findings = self._known
        if (header := self._header[: _HEADER.size]) != known_header:
            begin, size, checksum = _HEADER.unpack(header)
            with contextlib.suppress(OSError, ValueError):
                text = os.pread(self._descriptor, size, begin)
                if zlib.crc32(text) == checksum:  # else the monitor is posting just now
                    findings = [Finding.of(fields) for fields in json.loads(text)]
                    self._known = (header, findings)
        return list(findings)
