"""The checkpoints under one URL. A store cannot rename, so `.metadata` alone marks a commit."""

from collections.abc import Callable, Container, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from stepwatch import _core
from stepwatch.checkpoint.remote.parcel import METADATA, Retention
from stepwatch.storage.url import Url

_REQUESTS_AT_ONCE = 8
_T = TypeVar("_T")
_R = TypeVar("_R")


def in_parallel(request: Callable[[_T], _R], items: Iterable[_T]) -> list[_R]:
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return list(pool.map(request, items))


def delete_files(folder: Url, names: Iterable[str]) -> None:
    in_parallel(lambda name: (folder / name).unlink(missing_ok=True), names)


def delete_saves(folder: Url, spared: Container[int] = ()) -> None:
    """Only files that the engine has named, and none with a token in `spared`."""
    tokens = {name: _core.checkpoint_file_token(name) for name in folder.entries()}
    delete_files(folder, [n for n, t in tokens.items() if t is not None and t not in spared])


class Shelf:
    """Its methods raise OSError."""

    def __init__(self, root: Url) -> None:
        self._root = root
        # What need not be asked again at each commit.
        self._ours: set[str] = set()
        self._done_with: set[str] = set()

    def last_serial(self) -> int:
        names = self._root.entries()
        serials = [serial for serial, _ in _numbered(names).values()]
        return max([0, *serials, *filter(None, map(_core.pinned_serial, names))])

    def checkpoints(self) -> list[tuple[int, str]]:
        """The step and name of each that is committed, the latest save first."""
        numbers = _numbered(self._root.entries())
        latest_first = sorted(numbers, key=numbers.__getitem__, reverse=True)
        return [(numbers[name][1], name) for name in self._with_metadata(latest_first)]

    def under_other_names(self) -> list[Url]:
        names = self._root.entries()
        if METADATA in names:
            return [self._root]
        visible = [name for name in names if not name.startswith(".")]
        return [self._root / name for name in self._with_metadata(visible)]

    def prune(self, serial: int, retention: Retention) -> None:
        """After the commit of that save."""
        names = self._root.entries().keys() - self._done_with
        unknown = list(_numbered(names).keys() - self._ours)
        for name in self._with_metadata(unknown):
            (self._ours if self._is_ours(name) else self._done_with).add(name)
        obsolete = _core.obsolete_checkpoints(
            list(names & self._ours),
            list(names - self._ours - self._done_with),
            serial,
            retention.keep,
            retention.keep_every,
            retention.damaged,
        )
        for name in obsolete:
            if _core.pinned_serial(name) is not None:
                (self._root / name).unlink(missing_ok=True)
                continue
            # First, so that a kill never leaves half a checkpoint that looks committed.
            if name in self._ours:
                (self._root / name / METADATA).unlink(missing_ok=True)
                self._ours.remove(name)
            delete_saves(self._root / name)
            self._done_with.add(name)

    def _with_metadata(self, names: list[str]) -> list[str]:
        found = in_parallel(lambda name: (self._root / name / METADATA).exists(), names)
        return [name for name, is_there in zip(names, found, strict=True) if is_there]

    def _is_ours(self, name: str) -> bool:
        metadata = self._root / name / METADATA
        start = (metadata.size() or 0) - _core.METADATA_FOOTER_BYTES
        return start >= 0 and _core.ends_in_our_footer(metadata.read_bytes(start))


def _numbered(names: Iterable[str]) -> dict[str, tuple[int, int]]:
    return {name: pair for name in names if (pair := _core.checkpoint_serial_and_step(name))}
