"""Copies the record files out of archives, within limits, into a temporary folder."""

import contextlib
import itertools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from stepwatch import _core
from stepwatch._core import UnreadableRecord
from stepwatch.report import names
from stepwatch.report.archives import Member, members

MOST_UNPACKED_BYTES = 64 << 30
DEEPEST_ARCHIVE = 4
# Records shrink far less than this, so a small archive that is not one is refused early.
_MOST_GROWTH = 200
_FREE_BYTES = 256 << 20
_HEADER_BYTES = 512
_BLOCK_BYTES = 1 << 16


class Unpacker:
    """The limits hold for all of its archives together."""

    def __init__(
        self,
        cleanup: contextlib.ExitStack,
        add_file: Callable[[Path, PurePosixPath], None],
        add_problem: Callable[[str], None],
        count_entries: Callable[[int], None],
    ) -> None:
        self._cleanup = cleanup
        self._add_file = add_file
        self._add_problem = add_problem
        self._count_entries = count_entries
        self._unpacked_bytes = 0
        self._allowed_bytes = _FREE_BYTES
        self._scratch: Iterator[Path] | None = None

    def unpack(self, archive: Path, shown: PurePosixPath, depth: int = 1) -> None:
        if depth > DEEPEST_ARCHIVE:
            raise UnreadableRecord(
                f"{shown} lies in {DEEPEST_ARCHIVE} other archives, and no more are opened. "
                "Unpack the outer ones first."
            )
        if depth == 1:
            self._allowed_bytes += _MOST_GROWTH * archive.stat().st_size
        try:
            for member in members(archive):
                self._take(member, shown, depth)
        except UnreadableRecord:
            raise
        except Exception as error:  # each compression library has errors of its own
            self._add_problem(
                f"{shown} is damaged, or is no tar or zip archive ({error}). "
                "Copy it again if there is another copy."
            )

    def _take(self, member: Member, archive: PurePosixPath, depth: int) -> None:
        self._count_entries(1)
        shown = archive.with_suffix("")
        if member.name is not None:
            shown = archive / member.name.lstrip("/")
        is_archive = member.name is not None and names.is_archive(shown.name)
        is_wanted = member.name is None or is_archive or names.may_be_a_record(shown.name)
        if member.open is None or not is_wanted or names.is_litter(shown.name):
            self._count_bytes(0 if member.is_free_to_skip else _HEADER_BYTES + member.size, archive)
            return
        self._count_bytes(member.size, archive)
        if not is_archive and member.size > _core.LARGEST_RECORD_FILE:
            self._add_problem(f"{shown} is too large to be a record file.")
            return
        source = member.open()
        assert source is not None
        with source, self._writing_to_scratch(archive) as copy:
            if not is_archive:
                self._add_file(Path(copy.name), shown)  # now, since a part of it is still of use
            self._copy(source, copy, archive, counted=member.size)
        if is_archive:
            self.unpack(Path(copy.name), shown, depth + 1)
            Path(copy.name).unlink()

    def _copy(self, source: IO[bytes], to: IO[bytes], archive: PurePosixPath, counted: int) -> None:
        while block := source.read(_BLOCK_BYTES):
            self._count_bytes(max(len(block) - counted, 0), archive)
            counted = max(counted - len(block), 0)
            with _as_lack_of_room(archive):
                while block:
                    block = block[to.write(block) :]

    def _writing_to_scratch(self, archive: PurePosixPath) -> IO[bytes]:
        """Under a number: no name from an archive ever reaches the file system."""
        with _as_lack_of_room(archive):
            if self._scratch is None:
                top = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="stepwatch-"))
                self._scratch = (Path(top, str(number)) for number in itertools.count())
            return next(self._scratch).open("xb", buffering=0)

    def _count_bytes(self, count: int, archive: PurePosixPath) -> None:
        self._unpacked_bytes += count
        if self._unpacked_bytes > min(self._allowed_bytes, MOST_UNPACKED_BYTES):
            raise UnreadableRecord(
                f"with {archive}, the archives unpack to over {MOST_UNPACKED_BYTES >> 30} GiB, or "
                f"to over {_MOST_GROWTH} times their size. If it holds a record, unpack it first; "
                "if not, pass only the folders that do."
            )


@contextlib.contextmanager
def _as_lack_of_room(archive: PurePosixPath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UnreadableRecord(
            f"cannot unpack {archive}: {error.strerror}. Set TMPDIR to a folder with room."
        ) from None
