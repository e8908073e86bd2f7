"""Runs the scripts under tests/scripts as real jobs, on loopback."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
import uuid
from functools import cached_property
from pathlib import Path

import stepwatch

TESTS = Path(__file__).parent
PATIENCE_SECONDS = 240
STEPWATCH = (sys.executable, "-m", "stepwatch")
ON_LOOPBACK = ("--standalone", "--local-addr=127.0.0.1")


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def gist(report):
    return [(finding.kind, finding.cause, finding.ranks) for finding in report.findings]


def line_of(script, marker):
    lines = (TESTS / "scripts" / script).read_text().splitlines()
    (number,) = [number for number, line in enumerate(lines, 1) if marker in line]
    return number


class Job:
    """One or more processes that share a folder, a log and a record."""

    def __init__(self, folder):
        self.folder = folder
        self.record = folder / "record"
        self.processes = []
        self._mark = f"TEST_JOB={uuid.uuid4().hex}"

    def start(self, *command, **variables):
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")])),
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            "TEST_JOB": self._mark.partition("=")[2],
            **{name: str(value) for name, value in variables.items()},
        }
        with (self.folder / "output.log").open("a") as log:
            process = subprocess.Popen(
                command, env=environment, cwd=self.folder, stdout=log, stderr=log
            )
        self.processes.append(process)
        return self

    def run(self, script, *arguments, ranks=2, options=(), prefix=(), **variables):
        """Through `stepwatch run`."""
        launch = (
            "run",
            f"--dir={self.record}",
            *ON_LOOPBACK,
            f"--nproc-per-node={ranks}",
            *options,
        )
        return self.start(
            *prefix, *STEPWATCH, *launch, TESTS / "scripts" / script, *arguments, **variables
        )

    def run_by_hand(self, script, *arguments, ranks=2, **variables):
        """As srun does: no launcher of ours, and none that ends the other ranks."""
        port = free_port()
        for rank in range(ranks):
            place = {
                "RANK": rank,
                "WORLD_SIZE": ranks,
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": port,
            }
            self.start(sys.executable, TESTS / "scripts" / script, *arguments, **place, **variables)
        return self

    def wait(self):
        """Returns the exit statuses, once nothing that the job started is left."""
        statuses = [process.wait(PATIENCE_SECONDS) for process in self.processes]
        wait_until(lambda: not self.live_pids(), "the job's last process to end")
        return statuses

    def wait_for_output(self, text):
        def has_appeared():
            running = bool(self.live_pids())
            assert running or text in self.output, self.output
            return text in self.output

        wait_until(has_appeared, repr(text))

    def live_pids(self, containing=""):
        """The processes that this job started, however far down."""
        pids = []
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                ours = self._mark.encode() in (entry / "environ").read_bytes()
                if ours and containing.encode() in (entry / "cmdline").read_bytes():
                    pids.append(int(entry.name))
        return pids

    def kill(self):
        for pid in self.live_pids():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for process in self.processes:
            process.kill()
            process.wait()

    @property
    def output(self):
        return (self.folder / "output.log").read_text(errors="replace")

    @cached_property
    def report(self):
        return stepwatch.read(self.record)
