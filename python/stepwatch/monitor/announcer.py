"""All that the monitor says on the job's terminal, and to its ranks."""

import contextlib
import shlex
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from stepwatch import _core
from stepwatch.messages import say
from stepwatch.monitor.board import Board
from stepwatch.monitor.standing import Standing
from stepwatch.options import Options
from stepwatch.report.model import Finding

_SMALL_SHM_BYTES = 64 << 20
_REASONS = {
    _core.Reason.LAUNCHER_SAW_FAILURE: "the workers of another node are being restarted",
    _core.Reason.DEADLOCK: "it can never go on",
    _core.Reason.HANG_TIMEOUT: "--hang-timeout has passed",
    _core.Reason.STARTUP_TIMEOUT: "--startup-timeout has passed",
}


class Announcer:
    def __init__(self, options: Options) -> None:
        self._options = options
        self.board = Board()
        self.listener: Callable[[list[Finding]], None] = lambda findings: None
        self._standing = Standing()
        self._said_no_exchange = False
        self._storage_error = ""
        self._said_not_durable = False

    @property
    def standing(self) -> list[Finding]:
        return self._standing.findings

    def greet(self) -> None:
        policy = "the job is ended only if it is provably deadlocked"
        if self._options.hang_timeout:
            policy += f", or after {self._options.hang_timeout:g} s without progress past step 0"
        if self._options.startup_timeout:
            policy += f", or after {self._options.startup_timeout:g} s without progress at start-up"
        say(f"recording to {self._options.dir}; {policy}")
        with contextlib.suppress(OSError):
            if (free := shutil.disk_usage("/dev/shm").free) <= _SMALL_SHM_BYTES:
                say(
                    f"/dev/shm has only {free >> 20} MiB free. stepwatch does not need it, but "
                    "DataLoader workers and NCCL do; enlarge it (docker run --shm-size)"
                )

    def update(self, findings: list[Finding], now: float, steps: int) -> bool:
        """Announce new findings and clear past ones. Returns whether there was any news."""
        new, past = self._standing.update(findings, now, steps)
        self.board.post(self._standing.findings)
        for finding in past:
            _take_back(finding, self._standing.findings)
        self._show(new)
        return bool(new or past)

    def announce_standstill(self, findings: list[Finding]) -> None:
        self._show([finding for finding in findings if not finding.job_goes_on])

    def announce_ending(self, reason: _core.Reason) -> None:
        say(f"ending the job: {_REASONS[reason]}")

    def conclude(self, findings: list[Finding]) -> None:
        """Said last, below the tracebacks of the victims."""
        if findings:
            say(f"the verdict, also in `stepwatch report {shlex.quote(str(self._options.dir))}`:")
            self._show(findings)

    def report_exchange(self, error: str) -> None:
        if error and not self._said_no_exchange:
            self._said_no_exchange = True
            say(f"this node cannot talk to the others, so it warns and ends nothing: {error}")

    def report_storage(self, error: str) -> None:
        if error and not self._storage_error:
            is_folder = isinstance(self._options.dir, Path)
            remedy = "; free space there, or choose another --dir" if is_folder else ""
            say(
                f"CANNOT WRITE THE RECORD to {self._options.dir}: {error}. Training and live "
                f"verdicts go on, and writing is retried{remedy}"
            )
        elif self._storage_error and not error:
            say(f"the record is being written to {self._options.dir} again")
        self._storage_error = error

    def report_durability(self, durable: bool) -> None:
        if not durable and not self._said_not_durable:
            self._said_not_durable = True
            say(f"the end of the record did not reach {self._options.dir}")

    def _show(self, findings: list[Finding]) -> None:
        if findings:
            from stepwatch.report import terminal  # most jobs never need it

            # rich turns a broken pipe into SystemExit.
            with contextlib.suppress(OSError, SystemExit):
                terminal.print_findings(findings, sys.stderr)
            self.listener(findings)


def _take_back(finding: Finding, standing: list[Finding]) -> None:
    if not finding.job_goes_on:
        say(f"withdrawn, the job is making progress again: {finding.summary}")
    elif finding.kind != "straggler":
        say(f"cleared, this no longer holds: {finding.summary}")
    else:
        # A slow rank may have become part of a slow node, or the other way round.
        still_slow = {
            rank for other in standing if other.kind == "straggler" for rank in other.ranks
        }
        recovered = [str(rank) for rank in finding.ranks if rank not in still_slow]
        if len(recovered) == 1:
            say(f"cleared: rank {recovered[0]} is as fast as its peers again")
        elif recovered:
            say(f"cleared: ranks {', '.join(recovered)} are as fast as their peers again")
