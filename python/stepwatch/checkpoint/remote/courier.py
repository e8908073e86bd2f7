"""The process that uploads one rank's checkpoints. Started by `link`, never by hand."""

import contextlib
import functools
import os
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection
from pathlib import Path

from stepwatch.checkpoint.remote import leftovers
from stepwatch.checkpoint.remote.lane import Lane
from stepwatch.messages import say
from stepwatch.storage.flow import SentBytes
from stepwatch.storage.url import Url

_TICK_SECONDS = 0.5
_LAST_WORDS_SECONDS = 5.0


class Courier:
    def __init__(self, rank: Connection) -> None:
        self._rank = rank
        self._telling = threading.Lock()
        self._lanes: dict[Path, Lane] = {}
        self._speaks_for: set[Lane] = set()
        self._troubles: dict[Lane, str] = {}
        self._sent = SentBytes()

    def serve(self) -> None:
        """Until the rank is gone. Going on could commit and prune behind its successor's back."""
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                if self._rank.poll(_TICK_SECONDS):
                    spool, method, arguments = self._rank.recv()
                    if method == "close":
                        break
                    if method == "open":
                        self._open(spool, *arguments)
                    else:
                        getattr(self._lanes[spool], method)(*arguments)
                self._watch()
        deadline = time.monotonic() + _LAST_WORDS_SECONDS
        for lane in self._lanes.values():
            while lane.owes_word() and time.monotonic() < deadline:
                time.sleep(0.02)
            leftovers.leave(lane.spool)

    def _open(self, spool: Path, root: Url, speaks: bool) -> None:
        lane = self._lanes[spool] = Lane(spool, root, functools.partial(self._tell, spool))
        if speaks:
            self._speaks_for.add(lane)

    def _tell(self, spool: Path, method: str, *arguments: object) -> None:
        with self._telling, contextlib.suppress(OSError):
            self._rank.send((spool, method, arguments))

    def _watch(self) -> None:
        lanes = self._lanes.values()
        sent = self._sent.since_last() if any(lane.is_sending() for lane in lanes) else 0
        for lane in lanes:
            lane.count_sent(sent)
            before, trouble = self._troubles.get(lane, ""), lane.trouble()
            if trouble == before:
                continue
            self._troubles[lane] = trouble
            self._tell(lane.spool, "on_trouble", trouble)
            if lane in self._speaks_for and not before:
                say(
                    f"CANNOT UPLOAD CHECKPOINTS to {lane.root}: {trouble}. Training goes on, the "
                    f"latest saves wait in {lane.spool.parent}, and uploading is retried"
                )
            elif lane in self._speaks_for and not trouble:
                say(f"checkpoints are being uploaded to {lane.root} again")


def main() -> None:
    # Schedulers signal every process of a job, and the rank may have one more save to make.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    # As the rank's child, it would be ended with it, before it could say what is left.
    if os.fork() == 0:
        Courier(Connection(int(sys.argv[1]))).serve()
    os._exit(0)  # threads may be stuck on a dead store


if __name__ == "__main__":
    main()
