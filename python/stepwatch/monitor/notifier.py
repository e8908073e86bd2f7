"""Runs the user's command for each finding, where detection never waits for it."""

import concurrent.futures
import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import sys
import time

from stepwatch import _core
from stepwatch.messages import say
from stepwatch.report.model import Finding

_AT_ONCE = 4
_MOST_WAITING = 256
_LOOK_SECONDS = 0.1


class Notifier:
    def __init__(self, command: str, folder: str | None, patience: float = 30.0) -> None:
        self._command = command
        self._folder = folder
        self._patience = patience
        self._pool = concurrent.futures.ThreadPoolExecutor(_AT_ONCE)
        self._runs: list[concurrent.futures.Future[None]] = []
        self._seen: set[str] = set()
        self._closes_at = float("inf")

    def notify(self, findings: list[Finding]) -> None:
        self._runs = [run for run in self._runs if not run.done()]
        for finding in findings:
            if finding.id in self._seen:
                continue
            if len(self._runs) >= _MOST_WAITING:
                say("--on-finding is too slow to keep up, so it misses some findings")
                return
            self._seen.add(finding.id)
            self._runs.append(self._pool.submit(self._deliver, finding))

    def close(self, seconds: float) -> None:
        """Ends the commands that take longer."""
        self._closes_at = time.monotonic() + seconds
        concurrent.futures.wait(self._runs, seconds + 10 * _LOOK_SECONDS)

    def _deliver(self, finding: Finding) -> None:
        try:
            problem = self._run(f"{json.dumps(dataclasses.asdict(finding))}\n".encode())
        except OSError as error:
            problem = f"could not start: {error}"
        if problem:
            say(f"the command of --on-finding, for {finding.id}, {problem}")

    def _run(self, text: bytes) -> str:
        if time.monotonic() > self._closes_at:
            return "was not run, since the job is over"
        began = time.monotonic()
        # A file, since a command that reads none of a pipe would block its writer.
        with os.fdopen(_core.create_memory_file("stepwatch-finding"), "w+b") as source:
            source.write(text)
            source.seek(0)
            process = subprocess.Popen(
                self._command,
                shell=True,
                cwd=self._folder,
                stdin=source,
                stdout=sys.__stderr__,
                start_new_session=True,
            )
        while time.monotonic() < min(began + self._patience, self._closes_at):
            with contextlib.suppress(subprocess.TimeoutExpired):
                status = process.wait(_LOOK_SECONDS)
                return f"ended with status {status}" if status else ""
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        return f"was killed after {time.monotonic() - began:.0f} s"
