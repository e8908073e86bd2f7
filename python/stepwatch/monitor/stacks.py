"""Two ways to get a process's Python stacks: py-spy from outside, faulthandler from within."""

import functools
import importlib.metadata
import json
import re
import shutil
import subprocess
from dataclasses import dataclass, field

Frames = list[tuple[str, str, int]]  # file, function, line; innermost first

_MOST_FRAMES = 100
_FAULTHANDLER_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')


@dataclass
class Thread:
    name: str
    is_main: bool = False
    holds_gil: bool = False
    frames: Frames = field(default_factory=list)


class StacksUnavailable(Exception):
    """The message says why, and what to do."""


def spy(pid: int, timeout_seconds: float, native: bool = False) -> list[Thread]:
    """Native frames need the process paused; Python frames do not."""
    command = [_py_spy(), "dump", "--json", "--pid", str(pid)]
    command.append("--native" if native else "--nonblocking")
    try:
        result = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=timeout_seconds
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise StacksUnavailable(f"py-spy did not answer ({type(error).__name__})") from None
    if result.returncode != 0:
        if "permi" in result.stderr.lower():
            raise StacksUnavailable(
                "reading another process was denied; grant the SYS_PTRACE capability to allow it"
            )
        raise StacksUnavailable(f"py-spy failed: {result.stderr.strip().partition(chr(10))[0]}")
    return [
        Thread(
            name=thread["thread_name"] or "unnamed",
            is_main=thread["thread_name"] == "MainThread" or thread["os_thread_id"] == pid,
            holds_gil=thread["owns_gil"],
            frames=[(f["filename"], f["name"], f["line"]) for f in thread["frames"][:_MOST_FRAMES]],
        )
        for thread in json.loads(result.stdout)
    ]


def parse_faulthandler(dump: bytes) -> list[Thread]:
    """The thread that took the signal is named "current"; the main thread is listed last."""
    threads: list[Thread] = []
    # faulthandler writes ASCII, with Python's escapes for the rest.
    for line in dump.decode("unicode_escape", "replace").split("\n"):
        if line.endswith("(most recent call first):"):
            threads.append(Thread("current" if line.startswith("Current") else "unnamed"))
        elif threads and (frame := _FAULTHANDLER_FRAME.fullmatch(line)):
            threads[-1].frames.append((frame[1], frame[3], int(frame[2])))
    if threads:
        threads[-1].is_main = True
    return threads


@functools.cache
def _py_spy() -> str:
    """Its folder is not on PATH where a virtual environment is used without being activated."""
    try:
        files = importlib.metadata.files("py-spy") or []
    except importlib.metadata.PackageNotFoundError:
        files = []
    installed = (str(file.locate()) for file in files if file.name == "py-spy")
    if found := next(filter(shutil.which, [*installed, "py-spy"]), None):
        return found
    raise StacksUnavailable("py-spy is not installed; `pip install py-spy`")
