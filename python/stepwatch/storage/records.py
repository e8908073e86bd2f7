"""Brings a record to where the reader can open it."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from stepwatch._core import UnreadableRecord
from stepwatch.storage.location import Location, Url, parse_location
from stepwatch.storage.mirror import TAIL, joined

_DOWNLOADS_AT_ONCE = 8


@contextlib.contextmanager
def on_disk(place: str | os.PathLike[str] | Url) -> Iterator[Path]:
    """Raises UnreadableRecord, or ValueError for a URL that is not taken."""
    location = parse_location(place)
    if isinstance(location, Path) and not _has_tails(location):
        yield location
        return
    with tempfile.TemporaryDirectory(prefix="stepwatch-read-") as folder:
        try:
            copy = _fetch(location, Path(folder))
        except OSError as error:
            raise UnreadableRecord(f"cannot read the record: {error}") from None
        try:
            yield copy
        except UnreadableRecord as error:
            raise UnreadableRecord(str(error).replace(str(copy), str(location))) from None


def _has_tails(folder: Path) -> bool:
    """As a copy of a store's folder does, if a node was killed."""
    with contextlib.suppress(OSError):  # the reader says what is wrong
        return any(any(folder.glob(f"{'*/' * depth}*.swr{TAIL}")) for depth in range(3))
    return False


def _fetch(source: Location, folder: Path) -> Path:
    if isinstance(source, Url):
        files = set(source.walk())
    else:
        files = {str(file.relative_to(source)) for file in source.rglob("*")}
    # A key may be any text, and must not lead out of the folder.
    names = [name for name in files if name.lower().endswith(".swr") and _stays_inside(name)]
    if not names:
        if files or not isinstance(source, Url) or not source.size():
            raise UnreadableRecord(
                f"there is no record at {source}. Pass what was given as --dir or STEPWATCH_DIR."
            )
        archive = folder / source.name
        archive.write_bytes(source.read_bytes())
        return archive

    def fetch_segment(name: str) -> None:
        # The tail comes first: a running job may meanwhile make the segment longer, never shorter.
        tail = _read_if_there(source / (name + TAIL)) if name + TAIL in files else b""
        if segment := _read_if_there(source / name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(joined(segment, tail))

    with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
        list(pool.map(fetch_segment, names))
    return Path(os.path.commonpath([(folder / name).parent for name in names]))


def _stays_inside(name: str) -> bool:
    return not name.startswith("/") and ".." not in name.split("/")


def _read_if_there(file: Location) -> bytes:
    try:
        return file.read_bytes()
    except FileNotFoundError:  # a running job has just replaced it
        return b""
