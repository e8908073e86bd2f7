"""Finds the record files in folders and archives, however they are nested."""

import contextlib
import itertools
import os
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from stepwatch._core import UnreadableRecord
from stepwatch.report import names
from stepwatch.report.unpacking import Unpacker
from stepwatch.storage.records import on_disk

MOST_ENTRIES = 2_000_000
_SKIPPED_FOLDERS = (".git", ".snapshot", ".snapshots", ".zfs")
_WHAT_TO_PASS = "Pass the folder that was given as --dir or STEPWATCH_DIR."


@dataclass(frozen=True)
class Folder:
    """Where a file lay, as the user would name it: an archive counts as a folder."""

    path: PurePosixPath
    run: PurePosixPath  # the run directory, if the layout is the usual one
    number: int | None  # from the name attempt-N

    @classmethod
    def at(cls, path: PurePosixPath, place: PurePosixPath) -> "Folder":
        number = names.attempt_number(path.name)
        return cls(path, path if path == place and number is None else path.parent, number)


@dataclass(frozen=True)
class FoundFile:
    path: Path
    name: str
    folder: Folder


class Gathered:
    """Its paths are good for as long as `gather` is open."""

    def __init__(self, cleanup: contextlib.ExitStack) -> None:
        self.files: list[FoundFile] = []
        self.attempt_folders: list[Folder] = []  # the empty ones too
        self.problems: list[str] = []
        self._cleanup = cleanup
        self._seen: set[tuple[int, int]] = set()
        self._entries = 0
        self._place = PurePosixPath()
        self._unpacker = Unpacker(
            cleanup, self._add_file, self.problems.append, self._count_entries
        )

    def add(self, place: str | os.PathLike[str]) -> None:
        local = Path(os.path.realpath(self._cleanup.enter_context(on_disk(place))))
        shown = PurePosixPath(place)  # `local` may be a temporary copy
        if "://" not in os.fspath(place):
            shown = PurePosixPath(os.path.realpath(os.path.expanduser(place)))  # noqa: PTH111
        try:
            if local.is_dir():
                self._place = shown
                self._walk(local)
                return
            local.stat()
            self._place = shown.parent
            if names.is_surely_a_record(local.name) or _starts_as_a_record(local):
                self._add_file(local, shown)
            elif local.is_file():
                self._unpacker.unpack(local, shown)
        except OSError as error:
            raise UnreadableRecord(
                f"cannot read {os.fspath(place)}: {error.strerror}. {_WHAT_TO_PASS}"
            ) from None

    def why_nothing(self, places: str) -> str:
        if self.problems:
            return f"nothing in {places} is usable: {self.problems[0]}"
        return f"{places} holds no record (no .swr file with a rank in it). {_WHAT_TO_PASS}"

    def _walk(self, top: Path) -> None:
        waiting = deque([top])
        while waiting:
            folder = waiting.popleft()
            shown = self._place / folder.relative_to(top)
            try:
                entries = self._list(folder, shown)
            except OSError as error:
                if folder == top:
                    raise
                self.problems.append(f"{shown} cannot be read: {error.strerror}.")
                continue
            for entry in entries:
                if not _is_folder(entry):
                    self._consider(entry, shown)
                elif entry.name in _SKIPPED_FOLDERS:
                    continue
                elif not entry.is_symlink():
                    waiting.appendleft(Path(entry))
                # Links come last, so that folders go by their own names. One that leads up and
                # out would bring in every other run.
                elif not top.is_relative_to(os.path.realpath(entry)):
                    waiting.append(Path(entry))

    def _list(self, folder: Path, shown: PurePosixPath) -> list[os.DirEntry[str]]:
        status = folder.stat()
        if (status.st_dev, status.st_ino) in self._seen:
            return []
        self._seen.add((status.st_dev, status.st_ino))
        if names.attempt_number(shown.name) is not None:
            self.attempt_folders.append(Folder.at(shown, self._place))
        with os.scandir(folder) as listing:
            entries = list(itertools.islice(listing, MOST_ENTRIES + 1))
        self._count_entries(len(entries))
        return sorted(entries, key=lambda entry: entry.name)

    def _consider(self, entry: os.DirEntry[str], folder: PurePosixPath) -> None:
        if names.is_litter(entry.name):
            return
        if names.is_archive(entry.name):
            if os.path.isfile(entry):  # noqa: PTH113 (this one raises for no link)
                self._unpacker.unpack(Path(entry), folder / entry.name)
        elif names.may_be_a_record(entry.name):
            self._add_file(Path(entry), folder / entry.name)

    def _add_file(self, path: Path, shown: PurePosixPath) -> None:
        if names.is_an_uploads_tail(shown.name):
            self.problems.append(
                f"{shown} holds a node's last moments, and was not read. Pass the record's URL, or "
                "an unpacked copy of the folder at that URL."
            )
            return
        self.files.append(FoundFile(path, shown.name, Folder.at(shown.parent, self._place)))

    def _count_entries(self, count: int) -> None:
        self._entries += count
        if self._entries > MOST_ENTRIES:
            raise UnreadableRecord(
                f"there are over {MOST_ENTRIES:,} files and folders in {self._place}. "
                "Pass only those that hold the record."
            )


@contextlib.contextmanager
def gather(places: Sequence[str | os.PathLike[str]]) -> Iterator[Gathered]:
    with contextlib.ExitStack() as cleanup:
        gathered = Gathered(cleanup)
        for place in places:
            gathered.add(place)
        yield gathered


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False


def _starts_as_a_record(path: Path) -> bool:
    if not path.is_file():  # opening a pipe would block
        return False
    with path.open("rb") as file:
        return file.read(len(names.RECORD_MAGIC)) == names.RECORD_MAGIC
