"""The local folders in which files wait for their upload."""

import fcntl
import os
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path

from stepwatch.launch import digest_of
from stepwatch.storage.mounts import is_in_memory
from stepwatch.storage.url import Url

SPOOL_VARIABLE = "STEPWATCH_SPOOL"


def _base() -> Path:
    if chosen := os.environ.get(SPOOL_VARIABLE):
        return Path(chosen).expanduser().absolute()
    usual, other = Path(tempfile.gettempdir()), Path("/var/tmp")
    # Checkpoints that wait in memory could get the job killed.
    must_move = "TMPDIR" not in os.environ and is_in_memory(usual) and not is_in_memory(other)
    return other if must_move and os.access(other, os.W_OK) else usual


def _prefix(contents: str, url: Url) -> str:
    # With the host, since a lock on a network file system may not reach the others.
    return f"stepwatch-{contents}-{digest_of([str(url), socket.gethostname()])[:8]}-"


def make_spool(contents: str, url: Url) -> Path:
    """A new folder that only this user may enter."""
    base = _base()
    try:
        base.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=_prefix(contents, url), dir=base))
    except OSError as error:
        raise OSError(
            f"files for {url} cannot wait in {base}: {error.strerror}. Set {SPOOL_VARIABLE} to a "
            "folder on a local disk"
        ) from None


def other_spools(spool: Path) -> Iterator[Path]:
    """Those that this user has made on this host, for the same contents and URL."""
    for other in spool.parent.glob(f"{spool.name.rpartition('-')[0]}-*"):
        if other != spool and not other.is_symlink() and other.stat().st_uid == os.geteuid():
            yield other


def lock(spool: Path) -> int:
    """Marks it as in use until the descriptor is closed. BlockingIOError if it is already."""
    descriptor = os.open(spool, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor
