"""Runs one drill through `stepwatch run`, and scores the verdict."""

import json
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from stepwatch.drills.drill import Drill
from stepwatch.report.model import Finding, UnreadableRecord, read

_GIVE_UP_SECONDS = 180


@dataclass(frozen=True)
class Pace:
    """In seconds. The start-up timeout must outlast importing torch on a busy machine."""

    warn_after: float | None
    hang_timeout: float
    startup_timeout: float
    pause: float


QUICK = Pace(warn_after=1.5, hang_timeout=3, startup_timeout=15, pause=4)
DEFAULT_LIMITS = Pace(warn_after=None, hang_timeout=20, startup_timeout=30, pause=30)


@dataclass(frozen=True)
class Score:
    drill: Drill
    backend: str
    folder: Path
    findings: list[Finding]
    exit_status: int | None  # None if the job had to be given up on
    planted_at: float | None
    planted_step: int | None
    planted_line: int | None

    @property
    def output(self) -> str:
        return (self.folder / "output.log").read_text(errors="replace")

    @property
    def named_ranks(self) -> list[int]:
        return sorted({rank for finding in self.findings for rank in finding.ranks})

    @property
    def right_rank(self) -> bool:
        busiest = sorted({rank for finding in self.findings for rank in finding.busiest})
        return (self.named_ranks, busiest) == (list(self.drill.culprits), list(self.drill.busiest))

    @property
    def right_kind(self) -> bool:
        return {finding.kind for finding in self.findings} == {self.drill.kind} - {None}

    @property
    def right_cause(self) -> bool:
        causes = [finding.cause for finding in self.findings]
        return self.drill.cause is None or causes == [self.drill.cause]

    @property
    def right_line(self) -> bool:
        location = self.findings[0].location if self.findings else None
        return not self.drill.names_line or (bool(location and location.line == self.planted_line))

    @property
    def right_ending(self) -> bool:
        if self.backend in self.drill.may_finish_on:
            return self.exit_status is not None
        return (
            self.exit_status is not None and (self.exit_status == 0) == self.drill.runs_to_its_end
        )

    @property
    def passed(self) -> bool:
        verdict = (self.right_rank, self.right_kind, self.right_cause, self.right_line)
        return all(verdict) and self.right_ending

    @property
    def seconds_to_detect(self) -> float | None:
        detected_at = self.findings[0].detected_at if self.findings else None
        return detected_at - self.planted_at if detected_at and self.planted_at else None


def _start(arguments: list[str], log: Path) -> "subprocess.Popen[bytes]":
    command = [sys.executable, "-m", "stepwatch", *arguments]
    with log.open("w") as file:
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file)


def run_drill(
    drill: Drill,
    folder: Path,
    backend: str,
    pace: Pace = QUICK,
    has_fault: bool = True,
    start: Callable[[list[str], Path], "subprocess.Popen[bytes]"] = _start,
) -> Score:
    """`folder` must be empty. It gets the record, under `record`, and the job's output."""
    timeouts = {"--hang-timeout": pace.hang_timeout, "--startup-timeout": pace.startup_timeout}
    arguments = [
        *("run", f"--dir={folder / 'record'}"),
        *([f"--warn-after={pace.warn_after}"] if pace.warn_after else []),
        *([f"{drill.ended_by}={timeouts[drill.ended_by]}"] if drill.ended_by else []),
        *("--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={drill.world_size}"),
        *("-m", "stepwatch.drills", drill.address, str(folder), backend, str(pace.pause)),
        "planted" if has_fault else "removed",
    ]
    job = start(arguments, folder / "output.log")
    try:
        exit_status = job.wait(_GIVE_UP_SECONDS)
    except subprocess.TimeoutExpired:
        exit_status = None
    finally:
        job.terminate()  # torchrun takes its workers down with it
        job.wait()

    try:
        findings = read(folder / "record").findings
    except UnreadableRecord:
        findings, exit_status = [], None
    planted = [json.loads(path.read_text()) for path in sorted(folder.glob("planted-*.json"))]
    first = planted[0] if planted else {}
    if not has_fault:
        drill = Drill(drill.body, world_size=drill.world_size)  # now a healthy trap
    return Score(
        drill,
        backend,
        folder,
        findings,
        exit_status,
        first.get("time"),
        first.get("step"),
        first.get("line"),
    )
