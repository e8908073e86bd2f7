"""A file or folder in an object store. Only this talks to fsspec's drivers."""

import contextlib
import functools
import os
import posixpath
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from stepwatch.storage.credentials import scrub

_T = TypeVar("_T")
_LONGEST_ERROR = 400


@dataclass(frozen=True)
class Url:
    """Made by `parse_location`. Its methods block, and raise OSError with no credential in it.

    PermissionError means that waiting will not help: the store refuses, or has no such bucket.
    """

    text: str

    def __str__(self) -> str:
        return self.text

    def __truediv__(self, name: str) -> "Url":
        return Url(f"{self.text}/{name}")

    @property
    def name(self) -> str:
        return self.text.rpartition("/")[2]

    @property
    def parent(self) -> "Url":
        above = self.text.rpartition("/")[0]
        return self if above.endswith(":/") else Url(above)

    @property
    def top(self) -> "Url":
        """The bucket, or what stands for one."""
        return self if self.parent == self else self.parent.top

    def exists(self) -> bool:
        return self.size() is not None

    def size(self) -> int | None:
        """None if there is no such file."""
        try:
            return int(self._call(lambda fs, path: fs.info(path))["size"] or 0)
        except FileNotFoundError:
            return None

    def read_bytes(self, start: int | None = None, end: int | None = None) -> bytes:
        return bytes(self._call(lambda fs, path: fs.cat_file(path, start=start, end=end)))

    def write_bytes(self, data: bytes) -> None:
        self._create(lambda fs, path: fs.pipe_file(path, data))

    def upload(self, file: Path, on_bytes: Callable[[int], None]) -> None:
        from fsspec.callbacks import Callback

        callback = Callback()
        callback.relative_update = on_bytes
        self._create(lambda fs, path: fs.put_file(str(file), path, callback=callback))

    def unlink(self, missing_ok: bool = False) -> None:
        # Object stores do not say whether there was anything to delete.
        if not missing_ok and not self.exists():
            raise FileNotFoundError(f"{self}: no such file")
        with contextlib.suppress(FileNotFoundError):
            self._call(lambda fs, path: fs.rm_file(path))

    def entries(self) -> dict[str, int]:
        """The names and sizes of what is in this folder; nothing, if there is no such folder."""
        try:
            found = self._call(lambda fs, path: _below(path, fs.ls(path, detail=True)))
        except FileNotFoundError:
            return {}
        return {name: entry["size"] or 0 for name, entry in found.items()}

    def walk(self) -> list[str]:
        """The relative paths of the files in this folder, however far down."""
        return list(self._call(lambda fs, path: _below(path, fs.find(path, detail=True).values())))

    def _create(self, write: Callable[[Any, str], object]) -> None:
        def with_folders(fs: Any, path: str) -> None:
            try:
                write(fs, path)
            except FileNotFoundError as error:
                if _lacks_bucket(error):  # makedirs would create one
                    raise
                fs.makedirs(posixpath.dirname(path), exist_ok=True)
                write(fs, path)

        self._call(with_folders)

    def _call(self, operation: Callable[[Any, str], _T]) -> _T:
        protocol, _, rest = self.text.partition("://")
        try:
            fs = _file_system(f"{protocol}://{rest.partition('/')[0]}", os.getpid())
            return operation(fs, fs._strip_protocol(self.text))
        except Exception as error:  # each driver has its own
            failure = _plain_error(self, error)
        raise failure  # out here, so that it has no link to the driver's error


@functools.cache
def _file_system(host: str, pid: int) -> Any:
    """One of our own, since others write there too, and no listing may be remembered."""
    import fsspec

    fs = fsspec.url_to_fs(host, skip_instance_cache=True)[0]
    fs.dircache.use_listings_cache = False
    return fs


def _below(folder: str, entries: Any) -> dict[str, Any]:
    prefix = f"{folder.strip('/')}/"
    named = ((entry["name"].strip("/"), entry) for entry in entries)
    return {name.removeprefix(prefix): entry for name, entry in named if name.startswith(prefix)}


def _lacks_bucket(error: BaseException) -> bool:
    return "bucket does not exist" in str(error) or "NoSuchBucket" in str(error.__cause__)


def _plain_error(url: Url, error: Exception) -> OSError:
    if _lacks_bucket(error):
        return PermissionError(f"{url}: there is no such bucket; create it, or check the name")
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return FileNotFoundError(f"{url}: no such file")
    text = " ".join(scrub(str(error) or type(error).__name__).split())[:_LONGEST_ERROR]
    if isinstance(error, PermissionError) or "Credentials" in type(error).__name__:
        return PermissionError(f"{url}: {text.rstrip('.')}; check the credentials and their rights")
    is_lasting = isinstance(error, ImportError) or "Validation" in type(error).__name__
    return (PermissionError if is_lasting else OSError)(f"{url}: {text}")
