"""The way between the monitors of a job: a TCPStore that the judging one hosts.

The job's own store carries only that store's port. It may live in rank 0 and freeze with it, or in
a launcher that leaves first, and it keeps its keys over restarts.

Any call to a store can block, so threads make them, and the monitor never waits for one.
"""

import contextlib
import json
import secrets
import socket
import threading
import time
from collections import deque
from datetime import timedelta
from typing import Any

from stepwatch.importing import without_collections
from stepwatch.launch import Meeting

_NOTICE = "stepwatch/judge"
_STORE_TIMEOUT = timedelta(seconds=10)
_CONNECT_SECONDS = 2.0
_RETRY_SECONDS = 0.25
_LONGEST_RETRY_SECONDS = 2.0
_INBOX_SECONDS = 0.05
_MOST_UNREAD = 1 << 14


def _store_type() -> Any:
    with without_collections():
        from torch.distributed import TCPStore  # a job on one node never needs it

    return TCPStore


def _connect(host: str, port: int) -> Any:
    store_type = _store_type()
    # torch would retry a refusal, ever more slowly, and not tell it from a timeout.
    socket.create_connection((host, port), _CONNECT_SECONDS).close()
    return store_type(host, port, timeout=_STORE_TIMEOUT, wait_for_workers=False)


def _pause(since: float) -> None:
    time.sleep(min(_RETRY_SECONDS + (time.monotonic() - since) / 20, _LONGEST_RETRY_SECONDS))


class Hub:
    """The judge's end. Bulletins arrive in `inbox`; what is posted is there for all to read."""

    def __init__(self, meeting: Meeting) -> None:
        self.meeting = meeting
        self.inbox: deque[bytes] = deque()
        self.error = ""
        self._secret = secrets.token_hex(16)
        self._unposted: dict[str, str] = {"findings": "[]", "orders": "null"}
        self._wake = threading.Event()
        threading.Thread(target=self._serve, daemon=True).start()

    def post(self, name: str, text: str) -> None:
        self._unposted[name] = text
        self._wake.set()

    def _serve(self) -> None:
        try:
            store = _store_type()("localhost", 0, is_master=True, wait_for_workers=False)
            self._post_all(store)
            threading.Thread(target=self._give_notice, args=[store.port], daemon=True).start()
            queue = f"{self._secret}/bulletins"
            while True:
                self._wake.wait(_INBOX_SECONDS)
                self._wake.clear()
                self._post_all(store)
                for _ in range(min(store.queue_len(queue), _MOST_UNREAD - len(self.inbox))):
                    self.inbox.append(store.queue_pop(queue))
        except (ImportError, RuntimeError) as error:
            self.error = str(error).partition("\n")[0]

    def _post_all(self, store: Any) -> None:
        for name in sorted(self._unposted):  # the findings before the orders that mention them
            store.set(f"{self._secret}/{name}", self._unposted.pop(name))

    def _give_notice(self, port: int) -> None:
        began = time.monotonic()
        while True:
            with contextlib.suppress(OSError, RuntimeError):
                notice = {"port": port, "secret": self._secret}
                _connect(*self.meeting).set(_NOTICE, json.dumps(notice))
                return
            _pause(began)


class Line:
    """Another monitor's end. Each bulletin that it delivers brings back the judge's orders."""

    def __init__(self, meeting: Meeting, first_rank: int) -> None:
        self.meeting = meeting
        self.replies: deque[dict[str, Any]] = deque(maxlen=_MOST_UNREAD)
        self.is_open = False
        self.was_refused = False
        self.heartbeat = b""  # sent while the monitor is busy, as with slow storage
        self.heartbeat_seconds = 1.0
        self.openings = 0  # what was sent before the latest may not have arrived
        self.error = ""
        self._claim = (f"ranks/{first_rank}", secrets.token_hex(8))
        self._judge: tuple[int, str] | None = None
        self._outbox: tuple[int, bytes] | None = None

        self._edition = 0  # of the findings
        self._is_wanted = True
        self._wake = threading.Event()
        threading.Thread(target=self._run, daemon=True).start()

    @property
    def is_free(self) -> bool:
        return self.is_open and self._outbox is None

    def send(self, bulletin: bytes, opening: int) -> None:
        self._outbox = (opening, bulletin)
        self._wake.set()

    def hang_up(self) -> None:
        self._is_wanted = self.is_open = False
        self._wake.set()

    def _run(self) -> None:
        began = time.monotonic()
        while self._is_wanted:
            try:
                if store := self._open():
                    self.openings += 1
                    self.is_open, self.was_refused = True, False
                    self._converse(store)
            except ImportError as error:
                self.error = str(error)
                return
            except (OSError, RuntimeError) as error:
                self.was_refused = isinstance(error, ConnectionRefusedError)
                if self.is_open:
                    began = time.monotonic()
            self.is_open, self._outbox = False, None
            _pause(began)

    def _open(self) -> Any:
        # Once it has a judge it takes no other, who would be that of a later attempt.
        if self._judge is not None:
            return _connect(self.meeting.host, self._judge[0])
        board = _connect(*self.meeting)
        began = time.monotonic()
        while not board.check([_NOTICE]):
            _pause(began)
        notice = json.loads(board.get(_NOTICE))
        store = _connect(self.meeting.host, notice["port"])
        # The judge of an earlier attempt may still be up, and knows these ranks already.
        key, own = f"{notice['secret']}/{self._claim[0]}", self._claim[1]
        if not store.check([f"{notice['secret']}/orders"]):
            return None
        if store.compare_set(key, "", own).decode() != own:
            return None
        self._judge = (notice["port"], notice["secret"])
        return store

    def _converse(self, store: Any) -> None:
        has_sent = False
        while self._is_wanted:
            is_idle = not self._wake.wait(self.heartbeat_seconds)
            self._wake.clear()
            letter = self._outbox
            if letter is not None and letter[0] == self.openings:
                self._deliver(store, letter[1])
                has_sent = True
            elif is_idle and has_sent:
                self._deliver(store, self.heartbeat)
            if letter is not None:
                self._outbox = None

    def _deliver(self, store: Any, bulletin: bytes) -> None:
        assert self._judge is not None
        secret = self._judge[1]
        store.queue_push(f"{secret}/bulletins", bulletin)
        if orders := json.loads(store.get(f"{secret}/orders")):
            if orders["edition"] != self._edition:
                orders["findings"] = json.loads(store.get(f"{secret}/findings"))
                self._edition = orders["edition"]
            self.replies.append(orders)
