"""Carries out what the analysis decides: look closer, flush, speak, and end the job."""

import time
from collections.abc import Callable

from stepwatch import _core
from stepwatch.launch import Launch, Meeting
from stepwatch.monitor.actions import Actions
from stepwatch.monitor.announcer import Announcer
from stepwatch.monitor.follower import Follower
from stepwatch.monitor.leader import Leader
from stepwatch.monitor.local import DURABLE_WITHIN_SECONDS, Local
from stepwatch.monitor.orders import Order
from stepwatch.monitor.probe import MOST_STACKS
from stepwatch.options import Options
from stepwatch.report.model import Finding

_JUDGE_EVERY_SECONDS = 0.25
_REST_PER_VERDICT = 4
_LOOK_AGAIN_SECONDS = 30.0
_OBEYED_WITHIN_SECONDS = {"look": 5.0, "look_further": 5.0, "flush": DURABLE_WITHIN_SECONDS}
_OTHER_ORDERS_SECONDS = 2.0
_WAIT_FOR_CONTACT_SECONDS = 12.0
# Ranks elsewhere may have a long step to finish before they block on this node.
_WAIT_FOR_OTHERS_SECONDS = 45.0
_WAIT_FOR_LOCAL_RANKS_SECONDS = 3.0
_STANDSTILLS = {"rank_stalled", "rendezvous_hang", "collective_stuck", "collective_mismatch"}


class Watch:
    def __init__(self, options: Options, launch: Launch) -> None:
        self._announcer = Announcer(options)
        self.local = Local(options, launch, self._announcer)
        self.node = self.local.node
        self.board = self._announcer.board
        self.actions = Actions(options, self.node, self.board)
        self._announcer.listener = self.actions.on_findings
        self._announcer.greet()
        self._is_only_node = launch.is_only_node
        self._meeting: Meeting | None = None
        self._meet_at = 0.0
        self._leader: Leader | None = None
        self._follower: Follower | None = None
        self._has_failed = self._has_ended_all = False
        self._investigated: set[str] = set()
        self._investigated_at = -_LOOK_AGAIN_SECONDS
        self._judge_at = 0.0

    def meet_at(self, meeting: Meeting) -> None:
        """Says where the job's own store is."""
        if self._meeting is None:
            # Ranks on one host need no store, unless each has a container and a monitor to itself.
            self._meet_at = time.monotonic() + self._is_only_node * _WAIT_FOR_LOCAL_RANKS_SECONDS
        self._meeting = meeting
        if side := self._leader or self._follower:
            side.link.meeting = meeting

    def tick(self) -> None:
        self.local.tick()
        self._exchange()
        self.actions.tick()
        now = time.monotonic()
        if now >= self._judge_at and self._is_judging():
            self._judge()

    def is_flushing(self) -> bool:
        return self.local.is_flushing() or bool(self._follower and self._follower.owes_news())

    def judges_for_others(self) -> bool:
        return self._leader is not None and not self.node.others_are_gone()

    def note_failure(self, will_restart: bool) -> None:
        """A worker has failed, so the launcher gives this attempt up."""
        if not self.local.is_stopping:  # else that was this monitor's own doing
            self._has_failed = True
            self.node.note_failure(will_restart)

    def secure_evidence(self, signal_number: int) -> None:
        """The launcher is about to end the ranks: of its own accord, unless it got that signal."""
        if self.local.is_stopping:
            return
        reasons = _core.Reason
        reason = reasons.LAUNCHER_SIGNALLED if signal_number else reasons.LAUNCHER_SAW_FAILURE
        self.local.tear_down(reason, signal_number)
        self._exchange()
        # A job that is told to stop may still save, so only a failed one is disturbed.
        self._secure(self.local.carry_out, may_disturb=not signal_number)
        if not signal_number:
            # They cannot take the launcher's SIGTERM, and it would wait 30 s for them.
            self.local.kill_frozen_ranks()

    def finish(self) -> None:
        self.local.flush()
        if self._leader is not None:
            self._see_others_out(self._leader)
        if self._follower is not None:
            self._take_leave(self._follower)
        self.local.poll()
        has_the_verdict = not (self._follower and self._follower.delivered_all())
        if has_the_verdict:
            self._stamp(self._findings())
        self.local.close()
        if has_the_verdict:
            self._announcer.conclude(self._findings(whole_run=True))
        self.actions.close()

    def _see_others_out(self, leader: Leader) -> None:
        if self._has_failed:  # so early, perhaps, that other nodes have not reported yet
            self._wait_until(
                lambda: not self.node.count_unseen_ranks(), _WAIT_FOR_CONTACT_SECONDS, self.tick
            )
        self._wait_until(self.node.others_are_gone, _WAIT_FOR_OTHERS_SECONDS, self.tick)
        leader.leave()
        self._wait_until(leader.is_obeyed, self._allowance(_OTHER_ORDERS_SECONDS), self._exchange)

    def _take_leave(self, follower: Follower) -> None:
        if self._has_failed:
            self._wait_until(self.node.count_others, _WAIT_FOR_CONTACT_SECONDS, self._exchange)
        follower.leave()
        self._wait_until(
            lambda: not follower.owes_news(), _WAIT_FOR_CONTACT_SECONDS, self._exchange
        )

    def _exchange(self) -> None:
        if self._leader is None and self._meeting and time.monotonic() >= self._meet_at:
            self._take_a_side(self._meeting)
        if side := self._leader or self._follower:
            side.tick()
            self._announcer.report_exchange(side.link.error)

    def _take_a_side(self, meeting: Meeting) -> None:
        ranks = self.node.ranks()
        if not ranks or not self.node.count_unseen_ranks():
            return
        if ranks[0] == 0:
            if self._follower is not None:  # rank 0 was not the first to start here
                self._follower.link.hang_up()
            self._leader, self._follower = Leader(self.node, meeting), None
        elif self._follower is None:
            carry_out, show = self.local.carry_out, self.board.post
            self._follower = Follower(self.node, meeting, ranks[0], carry_out, show)

    def _is_judging(self) -> bool:
        if self._has_ended_all or (self._follower and self._follower.is_led):
            return False
        return not self.local.is_stopping or self.judges_for_others()

    def _allowance(self, seconds: float) -> float:
        """An order and its answer each take up to a pulse."""
        return seconds + 2 * self.node.cadence()[0]

    def _wait_until(
        self, condition: Callable[[], object], seconds: float, meanwhile: Callable[[], None]
    ) -> None:
        deadline = time.monotonic() + seconds
        meanwhile()
        while not condition() and time.monotonic() < deadline:
            time.sleep(0.02)
            self.local.poll()
            meanwhile()

    def _everywhere(self, order: Order) -> None:
        leader = self._leader
        if leader is not None:
            leader.issue(order)
        began = time.monotonic()
        self.local.carry_out(order)
        if leader is not None:
            seconds = self._allowance(
                _OBEYED_WITHIN_SECONDS.get(order.action, _OTHER_ORDERS_SECONDS)
            )
            self._wait_until(leader.is_obeyed, seconds - (time.monotonic() - began), leader.tick)

    def _findings(self, whole_run: bool = False) -> list[Finding]:
        return [Finding.of(finding) for finding in self.node.judge(whole_run).findings]

    def _stamp(self, findings: list[Finding]) -> None:
        for finding in findings:
            self.node.announce(finding.id, time.time())

    def _verdict(self) -> _core.Verdict | None:
        """Nothing, if the job is in trouble and some node's digests are behind."""
        began = time.monotonic()
        verdict = self.node.judge(False)
        rest = max(_JUDGE_EVERY_SECONDS, _REST_PER_VERDICT * (time.monotonic() - began))
        self._judge_at = began + rest
        if self._leader is None:
            return verdict
        self._leader.want_all(verdict.is_troubled or verdict.is_nearly_silent)
        must_wait = verdict.is_troubled and not self.node.others_are_up_to_date()
        return None if must_wait and verdict.end != _core.Reason.LAUNCHER_SAW_FAILURE else verdict

    def _judge(self) -> None:
        if (verdict := self._verdict()) is None:
            return
        standstills = {
            finding.id
            for finding in map(Finding.of, verdict.findings)
            if finding.kind in _STANDSTILLS and not finding.job_goes_on
        }
        is_stale = time.monotonic() - self._investigated_at > _LOOK_AGAIN_SECONDS
        if standstills - self._investigated or (standstills and is_stale):
            self._investigate(self._everywhere, may_disturb=False)
            self._investigated_at = time.monotonic()
            if (verdict := self._verdict()) is None:  # the job may have moved on meanwhile
                return
            self._investigated = standstills | {found["id"] for found in verdict.findings}
        elif not standstills:
            self._investigated.clear()

        if verdict.end is not None:
            self._end(verdict.end)
        elif not self.local.is_stopping:
            findings = [Finding.of(finding) for finding in verdict.findings]
            self._stamp(findings)
            is_news = self._announcer.update(findings, time.monotonic(), self.node.steps())
            if is_news:
                self.local.flush()
            if self._leader is not None:
                self._leader.share(self._announcer.standing, is_news)

    def _end(self, reason: _core.Reason) -> None:
        """No rank is signalled until all nodes have flushed, or have had their time to."""
        self._has_ended_all = True
        self._everywhere(Order("tear_down", reason.name))
        self._secure(self._everywhere, may_disturb=True)
        self._announcer.announce_standstill(self._findings())
        self._everywhere(Order("end"))

    def _secure(self, carry_out: Callable[[Order], None], may_disturb: bool) -> None:
        self._investigate(carry_out, may_disturb)
        self._stamp(self._findings())
        carry_out(Order("flush"))

    def _investigate(self, carry_out: Callable[[Order], None], may_disturb: bool) -> None:
        # A frozen rank can pass for one that waits, so all are looked at before any is chosen.
        # Across nodes each order takes long, so the likely ones are read at once.
        likely = self._stalled_ranks() if self.judges_for_others() and not may_disturb else []
        carry_out(Order("look", ranks=likely))
        if ranks := [rank for rank in self._stalled_ranks() if rank not in likely]:
            carry_out(Order("look_further", ranks=ranks, may_disturb=may_disturb))

    def _stalled_ranks(self) -> list[int]:
        stalls = [f for f in self._findings() if f.kind in ("rank_stalled", "rendezvous_hang")]
        named = [
            finding.ranks + finding.suspects or list(self.node.running()) for finding in stalls
        ]
        # The first of each finding comes first, since its stack is the one shown.
        ranks = [ranks[0] for ranks in named if ranks] + [r for ranks in named for r in ranks[1:]]
        if not self.judges_for_others():
            ranks = list(filter(self.node.running().__contains__, ranks))
        return ranks[:MOST_STACKS]
