"""Reads the members of tar and zip archives and of compressed files, by content and not by name."""

import contextlib
import importlib
import shutil
import subprocess
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

from stepwatch.report.names import RECORD_MAGIC

_ZIP_MAGIC = b"PK"
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
# Imported on use, since a Python may be built without some.
_MODULES = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ": "lzma"}


class Member(NamedTuple):
    name: str | None  # None for a record file that was compressed on its own
    size: int  # as the archive declares it; 0 if it does not
    open: Callable[[], IO[bytes] | None] | None  # None for a folder, a link or a device
    is_free_to_skip: bool


def members(archive: Path) -> Iterator[Member]:
    """Each can be opened until the next is taken. Damage raises whatever its library raises."""
    with archive.open("rb") as file:
        magic = file.read(len(RECORD_MAGIC))
    if magic.startswith(_ZIP_MAGIC) and zipfile.is_zipfile(archive):
        with zipfile.ZipFile(archive) as zipped:
            for entry in zipped.infolist():
                if not entry.is_dir():
                    name = entry.filename.replace("\\", "/")  # as some Windows tools write it
                    yield Member(name, entry.file_size, partial(zipped.open, entry), True)
        return
    with _decompressed(archive, magic) as stream:
        is_record = stream.read(len(RECORD_MAGIC)) == RECORD_MAGIC
    with _decompressed(archive, magic) as stream:
        if is_record:
            yield Member(None, 0, lambda: stream, True)
            return
        is_plain = not magic.startswith((_ZSTD_MAGIC, *_MODULES))
        with tarfile.open(fileobj=stream, mode="r:" if is_plain else "r|") as tar:
            for item in tar:
                opener = partial(tar.extractfile, item) if item.isreg() else None
                yield Member(item.name, item.size, opener, is_plain)


@contextlib.contextmanager
def _decompressed(archive: Path, magic: bytes) -> Iterator[IO[bytes]]:
    module = next((name for start, name in _MODULES.items() if magic.startswith(start)), "io")
    if magic.startswith(_ZSTD_MAGIC):
        module = "compression.zstd"
        if program := shutil.which("zstd"):
            with (
                archive.open("rb") as file,
                subprocess.Popen(
                    [program, "-dc"], stdin=file, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
                ) as process,
            ):
                assert process.stdout is not None
                yield process.stdout
            return
    try:
        opener = importlib.import_module(module).open
    except ImportError:
        remedy = "install zstd" if magic.startswith(_ZSTD_MAGIC) else "unpack it first"
        raise OSError(f"this Python has no module {module}; {remedy}") from None
    with opener(archive, "rb") as stream:
        yield stream
