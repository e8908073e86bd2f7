"""The part of every other monitor: it reports to the judge, and carries out its orders."""

import time
from collections.abc import Callable

from stepwatch import _core
from stepwatch.launch import Meeting
from stepwatch.messages import say
from stepwatch.monitor.orders import Order
from stepwatch.monitor.stores import Line
from stepwatch.report.model import Finding

_SAY_UNREACHED_AFTER_SECONDS = 120.0


class Follower:
    def __init__(
        self,
        node: _core.Node,
        meeting: Meeting,
        first_rank: int,
        carry_out: Callable[[Order], None],
        show: Callable[[list[Finding]], None],
    ) -> None:
        self.link = Line(meeting, first_rank)
        self.is_led = False
        self._node = node
        self._carry_out = carry_out
        self._show = show
        self._done = self._told_done = self._opening = 0
        self._wants_all = self._is_leaving = self._said_last = self._said_alone = False
        self._pulse_at = self._digests_at = 0.0
        self._began = time.monotonic()

    def tick(self) -> None:
        self._read_replies()
        self._node.listen()
        if self.link.was_refused:
            self._node.note_refusal()
        if self.link.is_free:
            self._report()
        self._check_contact()

    def leave(self) -> None:
        self._is_leaving = True

    def owes_news(self) -> bool:
        """Whether the judge can be expected to take something that it has not got yet."""
        if not self.is_led or self.link.was_refused:
            return False
        is_unsent = self._node.has_urgent_news() or self._done != self._told_done
        return is_unsent or self._is_leaving != self._said_last or not self.link.is_free

    def delivered_all(self) -> bool:
        """Whether the judge has this node's last word, and so gives the verdict."""
        return self.is_led and self._said_last and self.link.is_free

    def _read_replies(self) -> None:
        while self.link.replies:
            reply = self.link.replies.popleft()
            self._node.receive(bytes.fromhex(reply["judge"]))
            self._wants_all = reply["wants_all"]
            if "findings" in reply:
                self._show([Finding.of(fields) for fields in reply["findings"]])
            for number, order in reply["orders"]:
                if number > self._done:
                    self._carry_out(Order(**order))
                    self._done = number

    def _report(self) -> None:
        now, opening = time.monotonic(), self.link.openings
        pulse_seconds, digests_seconds = self._node.cadence()
        self.link.heartbeat_seconds = max(1, 2 * pulse_seconds)
        is_urgent = (
            self._node.has_urgent_news()
            or self._done != self._told_done
            or self._is_leaving != self._said_last
            or opening != self._opening
        )
        if not is_urgent and now - self._pulse_at < pulse_seconds:
            return
        if opening != self._opening:
            self._node.start_bulletins_over()
            self.link.heartbeat = self._node.write_bulletin(_core.Detail.NONE, 0, False)
        detail = _core.Detail.PULSE
        if is_urgent or self._wants_all or now - self._digests_at >= digests_seconds:
            detail, self._digests_at = _core.Detail.ALL, now
        self.link.send(self._node.write_bulletin(detail, self._done, self._is_leaving), opening)
        self._pulse_at, self._opening = now, opening
        self._told_done, self._said_last = self._done, self._is_leaving

    def _check_contact(self) -> None:
        self.is_led = not self._node.others_are_gone()
        if self.is_led:
            if self._said_alone:
                say("this node is in contact with the monitor of rank 0 again")
            self._said_alone = False
            return
        had_contact = self._node.count_others() > 0
        is_overdue = time.monotonic() - self._began > _SAY_UNREACHED_AFTER_SECONDS
        if not self._said_alone and (had_contact or is_overdue) and self._node.running():
            self._said_alone = True
            say(
                f"this node has no contact with the monitor of rank 0, on {self.link.meeting.host}."
                " It records and warns by itself, and ends nothing"
                + ("" if had_contact else "; check that a firewall allows any port between nodes")
            )
