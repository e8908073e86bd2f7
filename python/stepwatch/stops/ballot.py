"""Picks the step at which all ranks stop, through a store, however far apart their hosts are.

Any rank may post a request. Each rank that sees it votes for its own next step, and does not pass
that step until the ballot is decided. The last voter declares the highest vote, which no rank can
have passed. Votes are cast by a thread, so a rank that is blocked in a collective votes too.

Any rank may declare a ballot void that takes too long. The store takes only the first declaration,
so all ranks stop or none does.
"""

import json
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from stepwatch.stops.request import Request

_VOID = 0
_WAITS_PER_PATIENCE = 20


class Ballot:
    """One rank's part. The script's thread calls `arrive`, and another one calls `advance`."""

    def __init__(
        self, rank: int, size: int, patience: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.patience = patience
        self.wish: Request | None = None  # posted again after each void ballot
        self.request: Request | None = None  # the one being voted on, or agreed
        self.is_agreed = False
        self._rank, self._size = rank, size
        self._clock = clock
        self._decided = threading.Condition()
        self._steps = 0
        self._has_voted = False
        self._is_bound = False  # by its vote, to go no further
        self._last_step = _VOID
        self._has_joined = False
        self._round = 0
        self._since = 0.0
        self._declared: int | None = None

    def arrive(self, pause: AbstractContextManager[None]) -> Request | None:
        """Counts a step. Returns the request if this is the agreed one."""
        with self._decided:
            if self._size == 1 and self.wish is not None and not self.is_agreed:
                self.request = self.wish
                self._conclude(self._steps + 1)
            self._steps += 1
            if self._is_bound:
                with pause:
                    self._await_decision()
            return self.request if self._steps == self._last_step else None

    def _await_decision(self) -> None:
        # Counted and not timed, since a job may be suspended. It runs out if the store is frozen.
        for _ in range(3 * _WAITS_PER_PATIENCE):
            if self._decided.wait_for(
                lambda: not self._is_bound, self.patience / _WAITS_PER_PATIENCE
            ):
                return
        self._is_bound = False

    def advance(self, store: Any) -> None:
        """Does what can be done without waiting. With no request, that is one look at the store."""
        if self.is_agreed:
            return
        if not self._has_joined:
            store.add("joined", 1)
            self._has_joined = True
        if self.request is None and not self._open(store):
            return
        if self._declared is None:
            self._take_part(store)
        # The store may live in rank 0, which must not leave before all have read the result.
        if self._declared is not None and (
            self._declared == _VOID
            or self._rank != 0
            or store.add(self._key("readers"), 0) == self._size
            or self._is_overdue()
        ):
            self._conclude(self._declared)

    def give_up(self) -> None:
        """For when the store is gone."""
        if not self.is_agreed:
            self._conclude(self._declared or _VOID)

    def _key(self, name: str) -> str:
        return f"{self._round}/{name}"

    def _is_overdue(self) -> bool:
        return self._clock() - self._since > self.patience

    def _open(self, store: Any) -> bool:
        if (wish := self.wish) is not None:
            store.compare_set(self._key("request"), "", json.dumps(wish))
        elif not store.check([self._key("request")]):
            return False
        self.request = Request.of(json.loads(store.get(self._key("request"))))
        self._since, self._has_voted = self._clock(), False
        return True

    def _take_part(self, store: Any) -> None:
        result = self._key("result")
        if self._is_overdue():
            store.compare_set(result, "", str(_VOID))
        # No rank waits for a vote that cannot come, as when only some of them ever ask.
        elif not self._has_voted and store.add("joined", 0) == self._size:
            self._cast_vote(store)
        if store.check([result]):
            self._declared, self._since = int(store.get(result)), self._clock()
            store.add(self._key("readers"), 1)

    def _cast_vote(self, store: Any) -> None:
        with self._decided:
            vote = self._steps + 1
            self._has_voted = self._is_bound = True
        key, highest = self._key("highest"), ""
        while not highest or int(highest) < vote:
            highest = store.compare_set(key, highest, str(vote)).decode()
        if store.add(self._key("votes"), 1) == self._size:
            store.compare_set(self._key("result"), "", store.get(key).decode())

    def _conclude(self, last_step: int) -> None:
        with self._decided:
            self._last_step, self.is_agreed = last_step, last_step != _VOID
            if not self.is_agreed:
                self.request = self._declared = None
                self._round += 1
            self._is_bound = False
            self._decided.notify_all()
