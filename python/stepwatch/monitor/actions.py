"""What the monitor does on the user's word: commands for findings, eviction and stopping."""

import os
import threading
import time

from stepwatch import _core
from stepwatch.launch import host_name
from stepwatch.messages import say
from stepwatch.monitor import ending, eviction
from stepwatch.monitor.board import Board
from stepwatch.monitor.channel import Message
from stepwatch.monitor.notifier import Notifier
from stepwatch.options import WORKING_FOLDER_VARIABLE, Options
from stepwatch.report.model import Finding
from stepwatch.stops.request_file import Answer, Inbox

_LOOK_SECONDS = 0.5
_LOOKS_PER_SECOND = 50  # for a stop request, by all nodes but the first together
_WEIGH_EVERY_SECONDS = 1.0
_REST_PER_WEIGHING = 20
_LAST_COMMANDS_SECONDS = 10.0
_NEVER_ASKED = "the script has not called checkpoints.due() or stepwatch.should_stop()"


class Actions:
    """No method may wait, but `close`."""

    def __init__(self, options: Options, node: _core.Node, board: Board) -> None:
        assert options.dir is not None
        self._options = options
        self._folder = options.dir
        self._node = node
        self._board = board
        self._script_listens = False
        self._notifier: Notifier | None = None
        if options.on_finding is not None:
            self._notifier = Notifier(options.on_finding, os.environ.get(WORKING_FOLDER_VARIABLE))
        self._persistence = eviction.Persistence(options.evict_after)
        self._weigh_at = 0.0
        self._evicting: threading.Thread | None = None
        self._has_evicted = False
        self._spared: set[str] = set()
        self._look_seconds = _LOOK_SECONDS
        self._is_closed = threading.Event()
        threading.Thread(target=self._watch_for_requests, daemon=True).start()

    def tick(self) -> None:
        """Called on every node, about ten times a second."""
        began = time.monotonic()
        if began < self._weigh_at or not (ranks := self._node.ranks()):
            return
        if ranks[0] != 0:
            nodes = self._node.count_others() + self._node.count_unseen_ranks() / len(ranks)
            self._look_seconds = max(_LOOK_SECONDS, nodes / _LOOKS_PER_SECOND)
        else:
            self._look_seconds = _LOOK_SECONDS
            if self._options.on_straggler == "evict":
                self._weigh_stragglers(len(ranks))
        rest = _REST_PER_WEIGHING * (time.monotonic() - began)
        self._weigh_at = began + max(_WEIGH_EVERY_SECONDS, rest)

    def on_findings(self, findings: list[Finding]) -> None:
        """Called with whatever is printed, so on the judging node, and again for the verdict."""
        if self._notifier is not None:
            self._notifier.notify(findings)

    def handle(self, message: Message) -> Message:
        """Answers the request `act`, from a launcher or a rank."""
        self._script_listens |= message.get("listens", False)
        return {"has_ended": ending.has_begun.is_set()}

    def outcome(self) -> Message:
        """Goes to the launcher, with the reply to `finish`."""
        # A signal may have reached every rank, or another node's launcher, and not this one.
        is_judge = self._node.ranks()[:1] == [0]
        kinds = {finding.kind for finding in (self._findings() if is_judge else self._board.posted)}
        return {"was_preempted": "preempted" in kinds and not kinds & {"rank_died", "node_lost"}}

    def close(self) -> None:
        """Called last."""
        self._is_closed.set()
        if self._notifier is not None:
            self._notifier.close(_LAST_COMMANDS_SECONDS)

    def _findings(self) -> list[Finding]:
        return [Finding.of(fields) for fields in self._node.judge(False).findings]

    def _watch_for_requests(self) -> None:
        inbox = Inbox(self._folder, self._take_request)
        inbox.look()
        while not self._is_closed.wait(self._look_seconds):
            inbox.look()

    def _take_request(self) -> Answer:
        self._board.ask_to_stop(_core.StopCause.REQUEST)
        if self._script_listens:
            return Answer.TAKEN
        say(f"`stepwatch stop` has no effect so far: {_NEVER_ASKED}")
        return Answer.PENDING

    def _weigh_stragglers(self, ranks_here: int) -> None:
        if self._has_evicted or (self._evicting is not None and self._evicting.is_alive()):
            return
        # What is posted stays for a while after it has ceased to hold.
        is_suspected = any(finding.kind == "straggler" for finding in self._board.posted)
        findings = self._findings() if is_suspected else []
        lasting = self._persistence.lasting(findings, time.monotonic(), self._node.steps())
        if not lasting:
            return
        hosts = {host_name(), *_core.hosts_of_other_nodes(self._node)}
        slow = {host for found in findings if found.kind == "straggler" for host in found.hosts}
        # Ranks in containers of their own have a monitor each.
        shares_host = ranks_here > 1 or self._node.count_others() >= len(hosts)
        blamed = []
        for finding in lasting:
            try:
                eviction.check_blame(finding, slow, hosts, shares_host)
                if not self._script_listens:
                    raise eviction.Spared(f"{_NEVER_ASKED}, so it could not save first")
                blamed.append(finding)
            except eviction.Spared as reason:
                self._spare(finding, str(reason))
        if blamed:
            self._evicting = threading.Thread(target=self._evict, args=[blamed], daemon=True)
            self._evicting.start()

    def _evict(self, findings: list[Finding]) -> None:
        """The list comes first: without it, the next launch would land on the same hosts."""
        evicted: list[str] = []
        for finding in findings:
            if set(evicted).issuperset(finding.hosts):
                continue
            try:
                eviction.exclude(self._folder, finding)
                evicted += finding.hosts
            except eviction.Spared as reason:
                self._spare(finding, str(reason))
            except OSError as error:
                self._spare(finding, f"{eviction.EXCLUDE_FILE} cannot be written so far: {error}")
        if evicted:
            self._has_evicted = True
            say(
                f"evicting {', '.join(evicted)}: the job saves and stops. The hosts to leave out "
                f"are in {self._folder / eviction.EXCLUDE_FILE}"
            )
            self._board.ask_to_stop(_core.StopCause.EVICTION)

    def _spare(self, finding: Finding, reason: str) -> None:
        message = f"not evicting {', '.join(finding.hosts)}: {reason}"
        if message not in self._spared:
            self._spared.add(message)
            say(message)
