"""Decides which hosts are to blame for a lasting straggler, and lists them for the next launch."""

import json
from dataclasses import dataclass

from stepwatch.report.model import Finding
from stepwatch.stops.request_file import read_if_there
from stepwatch.storage.location import Location

EXCLUDE_FILE = "exclude.txt"
_HISTORY_FILE = "evictions.json"
# Loading and garbage collection follow the data and the script to any other machine.
_CAUSES_OF_MACHINES = ("compute", "cpu", "hardware")
_FEWEST_STEPS = 10


class Spared(Exception):
    """Says why a straggler's host is not evicted."""


@dataclass
class _Sighting:
    at: float
    step: int


class Persistence:
    """Picks the stragglers that have held without a break, while the job moved."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._first: dict[str, _Sighting] = {}

    def lasting(self, findings: list[Finding], now: float, steps: int) -> list[Finding]:
        is_moving = all(finding.job_goes_on for finding in findings)
        slow = [finding for finding in findings if finding.kind == "straggler" and is_moving]
        # By host, since a slow rank may turn into a slow node and back.
        self._first = {
            host: self._first.get(host, _Sighting(now, steps))
            for finding in slow
            for host in finding.hosts
        }
        lasted = {
            host
            for host, first in self._first.items()
            if now - first.at >= self._seconds and steps - first.step >= _FEWEST_STEPS
        }
        return [finding for finding in slow if finding.hosts and lasted.issuperset(finding.hosts)]


def check_blame(finding: Finding, slow_hosts: set[str], hosts: set[str], shares_host: bool) -> None:
    """Raises Spared unless the finding's host stands out as a machine."""
    if finding.cause not in _CAUSES_OF_MACHINES:
        raise Spared(f"its cause, {finding.cause}, would follow the job to another machine")
    if len(hosts) < 2:
        raise Spared("the job has no other host to compare it with")
    if 2 * len(slow_hosts) > len(hosts):
        raise Spared("most hosts have a slow rank, so the job is the likelier cause")
    if finding.ranks == [0] and finding.cause == "compute" and shares_host:
        raise Spared("only rank 0 is slow, and scripts often give that one extra work")


def exclude(folder: Location, finding: Finding) -> None:
    """Adds the finding's hosts to the list. May block, and raises Spared or OSError."""
    text = (read_if_there(folder / EXCLUDE_FILE) or b"").decode(errors="replace")
    listed = text.replace(",", " ").split()
    if set(listed).issuperset(finding.hosts):
        raise Spared(f"it is in {EXCLUDE_FILE} already, and the job was launched on it regardless")
    history = {host: ranks for host, ranks in _history(folder).items() if host in listed}
    for host, ranks in history.items():
        if ranks == finding.ranks:
            raise Spared(
                f"the same ranks were slow on {host}, so the cause moves with them, and {host} "
                f"may be healthy too; take it out of {EXCLUDE_FILE} to use it again"
            )
    history |= dict.fromkeys(finding.hosts, finding.ranks)
    (folder / _HISTORY_FILE).write_bytes(json.dumps(history).encode())
    line = ",".join(dict.fromkeys([*listed, *finding.hosts]))
    (folder / EXCLUDE_FILE).write_bytes(f"{line}\n".encode())


def _history(folder: Location) -> dict[str, list[int]]:
    try:
        return dict(json.loads(read_if_there(folder / _HISTORY_FILE) or b"{}"))
    except (ValueError, TypeError):  # cut short by a crash
        return {}
