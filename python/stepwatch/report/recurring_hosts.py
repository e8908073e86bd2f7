"""Finds the hosts that are named more often than their peers, for faults of a machine."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from stepwatch.report.history import Attempt, HostFault, RecurringHost
from stepwatch.report.model import Finding

_STALLS = ("checkpoint", "data", "device", "frozen", "io")
_CAUSES_IN_A_MACHINE = {
    "node_lost": ("network", "vanished"),
    "rank_died": ("crash", "killed", "vanished"),
    "rank_stalled": _STALLS,
    "rendezvous_hang": _STALLS,
    "straggler": ("compute", "cpu", "data", "hardware"),
    "checkpoint_stall": ("storage",),
}
_FEWEST_FAULTS = 2
_MOST_CHANCE = 0.05


class Trial(NamedTuple):
    run: str
    attempt: Attempt
    hosts: set[str]  # all that took part


def recurring_hosts(trials: Iterable[Trial]) -> list[RecurringHost]:
    faults: dict[str, list[HostFault]] = defaultdict(list)
    took_part: Counter[str] = Counter()
    expected: dict[str, float] = defaultdict(float)
    seen = set()
    for run, attempt, hosts in trials:
        blamed: dict[str, HostFault] = {}
        for finding in filter(_could_be_a_machines, attempt.findings):
            # A bad sample or a bug comes back at the same step, on the rank that it is dealt to.
            likeness = (run, finding.id, finding.cause)
            if finding.kind in ("rank_died", "rank_stalled") and likeness in seen:
                continue
            seen.add(likeness)
            fault = HostFault(run, attempt.attempt, finding.kind, finding.cause, finding.ranks)
            blamed = dict.fromkeys(finding.hosts, fault) | blamed
        everyone = hosts | blamed.keys()
        # With most hosts named, or no other to compare with, nothing singles one out.
        if not blamed or 2 * len(blamed) > len(everyone):
            continue
        took_part.update(everyone)
        for host in everyone:
            expected[host] += len(blamed) / len(everyone)
        for host, fault in blamed.items():
            faults[host].append(fault)

    named = []
    for host, own in faults.items():
        count, out_of = len(own), took_part[host]
        chance = min(len(took_part) * _at_least(count, out_of, expected[host] / out_of), 1)
        if count >= _FEWEST_FAULTS and (count == out_of or chance <= _MOST_CHANCE):
            named.append(RecurringHost(host, own, out_of, chance))
    return sorted(named, key=lambda entry: (entry.chance, entry.host))


def _could_be_a_machines(finding: Finding) -> bool:
    is_certain = finding.severity == "critical" or finding.is_about_speed
    return is_certain and finding.cause in _CAUSES_IN_A_MACHINE.get(finding.kind, ())


def _at_least(count: int, trials: int, chance: float) -> float:
    """The binomial tail, in logarithms so that thousands of trials do not overflow."""
    return sum(
        math.exp(
            math.lgamma(trials + 1)
            - math.lgamma(hits + 1)
            - math.lgamma(trials - hits + 1)
            + hits * math.log(chance)
            + (trials - hits) * math.log1p(-chance)
        )
        for hits in range(count, trials + 1)
    )
