"""Where the record's files are written, and what makes them outlive the node."""

import contextlib
import secrets
import shlex
import shutil
import threading
import time
from collections.abc import Callable
from pathlib import Path

from stepwatch.launch import Launch
from stepwatch.messages import say
from stepwatch.options import Options
from stepwatch.storage.mirror import Mirror
from stepwatch.storage.mounts import warn_if_it_vanishes
from stepwatch.storage.retry import SILENT_AFTER_SECONDS, persist
from stepwatch.storage.spool import make_spool
from stepwatch.storage.url import Url

_LOOK_EVERY_SECONDS = 0.25


class Keeper:
    """No method waits for longer than it is given."""

    def __init__(self, options: Options, launch: Launch) -> None:
        assert options.dir is not None
        self._mirror: Mirror | None = None
        self._error = ""
        self._busy_since: float | None = None
        self._wake = threading.Event()
        self._is_closing = False
        if not isinstance(options.dir, Url):
            self.folder = options.dir
            # Looking at the folder can block, on a network file system that is down.
            self._start(warn_if_it_vanishes, self.folder, "the record")
            return
        try:
            self.folder = make_spool("record", options.dir)
        except OSError as error:
            self.folder = Path("/dev/null")  # detection goes on, and the journal says that it fails
            self._error = str(error)
            return
        # Nodes agree on no name, and a launch's key may come again.
        began = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        own = options.dir / f"{began}-{launch.node}-{secrets.token_hex(4)}"
        self._mirror = Mirror(self.folder, own)
        self._uploader = self._start(self._upload, self._mirror)

    def is_behind(self) -> bool:
        """Whether some of what is in `folder` is still on its way to --dir."""
        if self._mirror is None or not self._mirror.is_behind():
            return False
        self._wake.set()
        return True

    def catch_up(self, seconds: float) -> bool:
        """Returns whether all that is in `folder` has reached --dir."""
        deadline = time.monotonic() + seconds
        while self.is_behind() and time.monotonic() < deadline:
            time.sleep(0.01)
        return not self.is_behind()

    def close(self, seconds: float) -> bool:
        """As `catch_up`, for the last time."""
        if self._mirror is None:
            return True
        self._is_closing = True
        self._wake.set()
        self._uploader.join(seconds)
        if self.is_behind():
            say(
                "this node's record is NOT ALL UPLOADED. Copy it off the node, or read it there: "
                f"stepwatch report {shlex.quote(str(self.folder))}"
            )
            return False
        shutil.rmtree(self.folder, ignore_errors=True)
        return True

    def error(self) -> str:
        """Why --dir cannot be reached just now; empty if it can."""
        if self._mirror is None:
            return self._error
        since = self._busy_since
        is_silent = since is not None and time.monotonic() - since > SILENT_AFTER_SECONDS
        why = self._error or ("the store is slow or does not answer" if is_silent else "")
        return why and f"{why} (the record waits in {self.folder})"

    def _start(self, work: Callable[..., None], *arguments: object) -> threading.Thread:
        thread = threading.Thread(target=work, args=arguments, name="keeper", daemon=True)
        thread.start()
        return thread

    def _upload(self, mirror: Mirror) -> None:
        is_last = False
        while not is_last:
            self._wake.wait(_LOOK_EVERY_SECONDS)
            self._wake.clear()
            is_last = self._is_closing
            self._busy_since = time.monotonic()
            persist(mirror.update, self._note)
            self._error, self._busy_since = "", None
        with contextlib.suppress(OSError):  # the reader joins them too
            mirror.fold_tails()

    def _note(self, error: OSError) -> None:
        self._error = str(error)
