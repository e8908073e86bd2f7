"""Carries out what the analysis decides: look closer, flush, speak, and end the job."""

import signal
import time
from datetime import timedelta

from stepwatch import _core
from stepwatch.launch import Launch
from stepwatch.monitor.announcer import Announcer
from stepwatch.monitor.ending import end_processes, send
from stepwatch.monitor.probe import Prober
from stepwatch.options import Options
from stepwatch.report.model import Finding

_FLUSH_EVERY_SECONDS = 2.0
_JUDGE_EVERY_SECONDS = 0.25
_LOOK_AGAIN_SECONDS = 30.0
_DURABLE_WITHIN = timedelta(seconds=10)
_AT_ONCE = timedelta(0)
_STANDSTILLS = {"rank_stalled", "rendezvous_hang", "collective_stuck", "collective_mismatch"}


class Watch:
    def __init__(self, options: Options, launch: Launch) -> None:
        assert options.dir is not None
        limits = _core.Limits(
            options.warn_after,
            options.hang_timeout or 0,
            options.startup_timeout or 0,
            options.straggler_threshold,
        )
        self.node = _core.Node(options.dir, launch.key, launch.node, limits, launch.is_only_node)
        self.prober = Prober(self.node)
        self.ended_job = False
        self._announcer = Announcer(options)
        self._announcer.greet(launch)
        self.board = self._announcer.board
        self._stopping = False
        self._investigated: set[str] = set()
        self._investigated_at = self._flushed_at = self._judged_at = -_LOOK_AGAIN_SECONDS

    def tick(self) -> None:
        self._poll()
        now = time.monotonic()
        if now - self._judged_at >= _JUDGE_EVERY_SECONDS and not self._stopping:
            self._judged_at = now
            self._judge()
        if now - self._flushed_at >= _FLUSH_EVERY_SECONDS and self.node.running():
            self.flush()
        self._announcer.report_storage(self.node.storage_error())

    def flush(self) -> None:
        self._flushed_at = time.monotonic()
        self._poll()
        self.node.flush(_AT_ONCE)

    def secure_evidence(self, reason: _core.Reason, signal_number: int = 0) -> None:
        """The ranks are about to be signalled: take a last look, and make the record durable."""
        if self._stopping:
            return
        self._stopping = True
        self._poll()
        self.node.tear_down(reason, signal_number)
        # A job that is told to stop may still save, so only a failed one is disturbed.
        self._investigate(may_disturb=reason != _core.Reason.LAUNCHER_SIGNALLED)
        self._stamp(self._findings())
        self._announcer.report_durability(self.node.flush(_DURABLE_WITHIN))
        if reason == _core.Reason.LAUNCHER_SAW_FAILURE:
            # They cannot take the launcher's SIGTERM, and it would wait 30 s for them.
            send(self.prober.frozen_pids(), signal.SIGKILL)

    def finish(self) -> None:
        self._poll()
        self._stamp(self._findings())
        durable = self.node.close(_DURABLE_WITHIN)
        self._announcer.report_storage(self.node.storage_error())
        self._announcer.report_durability(durable)
        self._announcer.conclude(self._findings(whole_run=True))

    def _poll(self) -> None:
        self.node.poll()
        self.prober.collect_crashes()

    def _findings(self, whole_run: bool = False) -> list[Finding]:
        return [Finding.of(finding) for finding in self.node.judge(whole_run).findings]

    def _stamp(self, findings: list[Finding]) -> None:
        for finding in findings:
            self.node.announce(finding.id, time.time())

    def _judge(self) -> None:
        verdict = self.node.judge(False)
        standstills = {
            finding.id
            for finding in map(Finding.of, verdict.findings)
            if finding.kind in _STANDSTILLS and not finding.job_goes_on
        }
        is_stale = time.monotonic() - self._investigated_at > _LOOK_AGAIN_SECONDS
        if standstills - self._investigated or (standstills and is_stale):
            self._investigate(may_disturb=False)
            self._poll()  # the job may have moved on meanwhile
            verdict = self.node.judge(False)
            self._investigated = standstills | {found["id"] for found in verdict.findings}
            self._investigated_at = time.monotonic()
        elif not standstills:
            self._investigated.clear()

        if verdict.end is not None:
            self.ended_job = True
            self.secure_evidence(verdict.end)
            self._announcer.announce_ending(self._findings(), verdict.end)
            end_processes(self.node)
            return
        findings = [Finding.of(finding) for finding in verdict.findings]
        self._stamp(findings)
        if self._announcer.update(findings, time.monotonic(), self.node.steps()):
            self.flush()

    def _investigate(self, may_disturb: bool) -> None:
        # A frozen rank can pass for one that waits, so all are looked at before any is chosen.
        self.prober.sample_states()
        stalls = [f for f in self._findings() if f.kind in ("rank_stalled", "rendezvous_hang")]
        # The first of each finding comes first, since its stack is the one shown.
        named = [
            finding.ranks + finding.suspects or list(self.node.running()) for finding in stalls
        ]
        ranks = [ranks[0] for ranks in named if ranks] + [r for ranks in named for r in ranks[1:]]
        self.prober.sample_stacks(ranks, may_disturb)
