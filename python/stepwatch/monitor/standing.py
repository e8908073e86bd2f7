"""Decides when a finding is announced, and when it has cleared."""

from collections import Counter
from dataclasses import dataclass

from stepwatch.report.model import Finding

# A failing job goes through misleading states on its way down.
_SETTLE_SECONDS = 2.0
# One that hovers around its threshold comes and goes, so it must stay away for both of these.
_CLEAR_SECONDS = 10.0
_CLEAR_STEPS = 50
_LONGER_AFTER_EACH_RETURN = 4


@dataclass
class _Entry:
    finding: Finding  # as it was last seen
    seen_at: float
    seen_in_step: int
    said_critical: bool
    said_ranks: set[int]


class Standing:
    """The findings that have been announced and have not cleared."""

    def __init__(self) -> None:
        self._critical_since: dict[str, float] = {}
        self._entries: dict[str, _Entry] = {}
        self._times_cleared: Counter[str] = Counter()

    @property
    def findings(self) -> list[Finding]:
        return [entry.finding for entry in self._entries.values()]

    def update(
        self, findings: list[Finding], now: float, steps: int
    ) -> tuple[list[Finding], list[Finding]]:
        """Takes the findings that hold now. Returns those to announce, and those that are over."""
        self._critical_since = {
            finding.id: self._critical_since.get(finding.id, now)
            for finding in findings
            if finding.severity == "critical"
        }
        new = [finding for finding in findings if self._is_news(finding, now)]
        for finding in findings:
            if entry := self._entries.get(finding.id):
                entry.finding, entry.seen_at, entry.seen_in_step = finding, now, steps
        for finding in new:
            entry = self._entries.setdefault(finding.id, _Entry(finding, now, steps, False, set()))
            entry.said_critical |= finding.severity == "critical"
            entry.said_ranks.update(finding.ranks)

        # A standstill that has merely turned into another finding has not cleared.
        moving = all(finding.job_goes_on for finding in findings)
        present = {finding.id for finding in findings}
        past = [
            entry.finding
            for entry in self._entries.values()
            if moving and entry.finding.id not in present and self._is_over(entry, now, steps)
        ]
        for finding in past:
            del self._entries[finding.id]
            self._times_cleared[finding.id] += 1
        return new, past

    def _is_news(self, finding: Finding, now: float) -> bool:
        is_critical = finding.severity == "critical"
        if is_critical and now - self._critical_since[finding.id] < _SETTLE_SECONDS:
            return False
        if (entry := self._entries.get(finding.id)) is None:
            return True
        has_spread = finding.is_about_speed and not entry.said_ranks.issuperset(finding.ranks)
        return has_spread or (finding.job_goes_on and is_critical and not entry.said_critical)

    def _is_over(self, entry: _Entry, now: float, steps: int) -> bool:
        finding = entry.finding
        if not finding.job_goes_on:
            return True
        # Sums that were corrupt once have gone into the weights.
        if finding.kind == "collective_mismatch":
            return False
        patience: int = _LONGER_AFTER_EACH_RETURN ** self._times_cleared[finding.id]
        return (
            now - entry.seen_at >= patience * _CLEAR_SECONDS
            and steps - entry.seen_in_step >= patience * _CLEAR_STEPS
        )
