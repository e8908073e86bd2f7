"""The part of rank 0's monitor in a job of several nodes: it hears all, and judges for all."""

import contextlib
import dataclasses
import json
import time
from collections import deque

from stepwatch import _core
from stepwatch.launch import Meeting
from stepwatch.messages import say
from stepwatch.monitor.orders import Order
from stepwatch.monitor.stores import Hub
from stepwatch.report.model import Finding

_ORDERS_KEPT = 16  # a node may miss some rounds, and still carries all of them out
_NAME_EVERY_SECONDS = 1.0


class Leader:
    def __init__(self, node: _core.Node, meeting: Meeting) -> None:
        self.link = Hub(meeting)
        self._node = node
        self._orders: deque[tuple[int, dict[str, object]]] = deque(maxlen=_ORDERS_KEPT)
        self._issued = 0
        self._findings: list[Finding] = []
        self._edition = 0
        self._wants_all = self._is_leaving = self._said_all_came = False
        self._posted_at = self._shared_at = 0.0

    def tick(self) -> None:
        for _ in range(len(self.link.inbox)):
            with contextlib.suppress(RuntimeError):  # not from this release
                self._node.receive(self.link.inbox.popleft())
        self._node.listen()
        if time.monotonic() - self._posted_at >= _NAME_EVERY_SECONDS:
            self.post()
        if not self._said_all_came and self._node.count_others():
            self._said_all_came = self._node.count_unseen_ranks() == 0
            if self._said_all_came:
                say(f"all {self._node.count_others() + 1} nodes are in contact, and judged as one")

    def issue(self, order: Order) -> None:
        self._issued += 1
        self._orders.append((self._issued, dataclasses.asdict(order)))
        self.post()

    def is_obeyed(self) -> bool:
        return self._node.others_have_done(self._issued)

    def want_all(self, wanted: bool) -> None:
        """Has every node send its digests without waiting for its turn."""
        if wanted != self._wants_all:
            self._wants_all = wanted
            self.post()

    def share(self, findings: list[Finding], is_news: bool) -> None:
        """Their figures change all the time, and every node reads them again."""
        is_due = time.monotonic() - self._shared_at >= 4 * self._node.cadence()[1]
        if findings != self._findings and (is_news or is_due):
            self._findings, self._shared_at = findings, time.monotonic()
            self._edition += 1
            self.link.post("findings", json.dumps([dataclasses.asdict(f) for f in findings]))
            self.post()

    def leave(self) -> None:
        """So that no node takes this one for lost."""
        self._is_leaving = True
        self.issue(Order("flush"))

    def post(self) -> None:
        self._posted_at = time.monotonic()
        orders = {
            "judge": self._node.write_bulletin(_core.Detail.NONE, 0, self._is_leaving).hex(),
            "orders": list(self._orders),
            "edition": self._edition,
            "wants_all": self._wants_all,
        }
        self.link.post("orders", json.dumps(orders))
