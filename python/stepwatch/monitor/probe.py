"""Looks at ranks from outside. Any of it can block, so it runs in threads, against a deadline."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from stepwatch import _core
from stepwatch.monitor import stacks

_STATES_SECONDS = 0.5
_STACKS_SECONDS = 3.0
_LAST_LOOK_SECONDS = 1.0
MOST_STACKS = 8
_MOST_WORKERS = 16
_MOST_THREADS = 32
_MOST_NATIVE_FRAMES = 8
_LARGEST_DUMP_BYTES = 1 << 20


@dataclass
class _DumpFile:
    """Where a rank's faulthandler writes when it gets `signal`, or crashes."""

    fd: int
    signal: int
    offset: int = 0

    def read_new(self) -> list[stacks.Thread]:
        dump = os.pread(self.fd, _LARGEST_DUMP_BYTES, self.offset)
        self.offset += len(dump)
        return stacks.parse_faulthandler(dump)


@dataclass
class _Look:
    pid: int
    time_ns: int = field(default_factory=_core.monotonic_ns)
    process: _core.ProcessState | None = None
    workers: list[_core.ProcessState] = field(default_factory=list)
    unseen: list[str] = field(default_factory=list)
    has_stacks: bool = False


class Prober:
    def __init__(self, node: _core.Node) -> None:
        self._node = node
        self._dump_files: dict[int, _DumpFile] = {}
        self._looks: dict[int, _Look] = {}

    def add_dump_file(self, rank: int, fd: int, signal: int) -> None:
        if replaced := self._dump_files.get(rank):
            os.close(replaced.fd)
        self._dump_files[rank] = _DumpFile(fd, signal)

    def collect_crashes(self) -> None:
        for rank in self._dump_files.keys() - self._node.running().keys():
            dump_file = self._dump_files.pop(rank)
            if threads := dump_file.read_new():
                crashed = next((t for t in threads if t.name == "current"), threads[-1])
                self._node.add_crash(rank, crashed.frames)
            os.close(dump_file.fd)

    def sample_states(self) -> None:
        self._looks = {rank: _Look(pid) for rank, pid in self._node.running().items()}

        def inspect(rank: int) -> None:
            look = self._looks[rank]
            look.process = _core.inspect_process(look.pid)

        self._run(inspect, self._looks, _STATES_SECONDS)

    def frozen_pids(self) -> list[int]:
        looks = (look for rank, look in self._looks.items() if rank in self._node.running())
        return [look.pid for look in looks if look.process and look.process.is_stopped]

    def sample_stacks(self, ranks: list[int], may_disturb: bool) -> None:
        """Only a job that is being ended may be paused or signalled."""
        chosen = [rank for rank in ranks if rank in self._looks]
        self._run(self._read_stacks, chosen, _STACKS_SECONDS)
        if may_disturb:
            self._run(self._disturb, chosen, _LAST_LOOK_SECONDS)

    def _run(self, look_at: Callable[[int], None], ranks: Iterable[int], seconds: float) -> None:
        threads = {r: threading.Thread(target=look_at, args=[r], daemon=True) for r in ranks}
        deadline = time.monotonic() + seconds
        for thread in threads.values():
            thread.start()
        for rank, thread in threads.items():
            thread.join(max(0, deadline - time.monotonic()))
            look = self._looks[rank]
            if look.process is not None:
                self._node.add_sample(rank, look.time_ns, look.process, look.workers, look.unseen)

    def _read_stacks(self, rank: int) -> None:
        look = self._looks[rank]
        if look.process is None:
            return
        look.unseen = ["its stack: py-spy did not answer in time"]
        try:
            _add_threads(look.process, stacks.spy(look.pid, _STACKS_SECONDS))
            look.has_stacks, look.unseen = True, []
        except stacks.StacksUnavailable as error:
            look.unseen = [f"its live stack, and the file that it may be blocked on: {error}"]
        for pid in _core.descendants(look.pid)[:_MOST_WORKERS]:
            worker = _core.inspect_process(pid)
            with contextlib.suppress(stacks.StacksUnavailable):  # it may not even be Python
                if look.has_stacks:
                    _add_threads(worker, [t for t in stacks.spy(pid, _STACKS_SECONDS) if t.is_main])
            look.workers = [*look.workers, worker]

    def _disturb(self, rank: int) -> None:
        look = self._looks[rank]
        if look.process is None or look.process.is_stopped:
            return
        dump_file = self._dump_files.get(rank)
        if look.has_stacks:
            with contextlib.suppress(stacks.StacksUnavailable):
                for thread in stacks.spy(look.pid, _LAST_LOOK_SECONDS, native=True):
                    if thread.is_main:
                        look.process.set_native_stack(_above_python(thread.frames))
        elif dump_file is not None and dump_file.signal:
            with contextlib.suppress(OSError):
                os.kill(look.pid, dump_file.signal)
                time.sleep(_LAST_LOOK_SECONDS / 4)
                _add_threads(look.process, dump_file.read_new())


def _add_threads(process: _core.ProcessState, threads: list[stacks.Thread]) -> None:
    telling_first = sorted(threads, key=lambda thread: not (thread.is_main or thread.holds_gil))
    for thread in telling_first[:_MOST_THREADS]:
        process.add_thread(thread.name, thread.is_main, thread.holds_gil, thread.frames)


def _above_python(frames: stacks.Frames) -> stacks.Frames:
    count = next((i for i, (file, _, _) in enumerate(frames) if file.endswith(".py")), 0)
    return frames[: min(count, _MOST_NATIVE_FRAMES)]
