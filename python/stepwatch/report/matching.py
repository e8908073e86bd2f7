"""Decides which nodes' records are of one attempt.

All nodes of an attempt have one launch key. Launchers other than `stepwatch run` can give several
attempts the same, which shows in a node or a rank that turns up twice.
"""

import bisect
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from stepwatch.report.gathering import Folder, FoundFile
from stepwatch.report.node_records import NodeRecord

ODD_SPREAD_SECONDS = 3600  # between nodes' starts: more than clocks and start-up explain
_MOST_SKEW_SECONDS = 900
_MOST_START_UP_SECONDS = 600  # from an attempt's first node to its last
# Between clock offsets that fit about equally well, the smaller is the likelier.
_COST_OF_SKEW = 0.01


@dataclass(eq=False)
class AttemptFiles:
    records: list[NodeRecord] = field(default_factory=list)
    folders: set[Folder] = field(default_factory=set)
    strays: list[FoundFile] = field(default_factory=list)
    is_matched_by_time: bool = False
    number: int = 0
    _seats: set[str | int] = field(default_factory=set)

    @property
    def began_at(self) -> float:
        """A median, which a few wrong clocks do not move."""
        times = sorted(record.began_at for record in self.records) or [0]
        return times[(len(times) - 1) // 2]

    @property
    def spread_seconds(self) -> float:
        times = [record.began_at for record in self.records] or [0]
        return max(times) - min(times)

    def has_room_for(self, record: NodeRecord) -> bool:
        return record.writer.node not in self._seats and self._seats.isdisjoint(record.ranks)

    def add(self, record: NodeRecord) -> None:
        self.records.append(record)
        self.folders |= record.folders
        self._seats.update(record.ranks, [record.writer.node])


def match_attempts(records: Iterable[NodeRecord]) -> list[AttemptFiles]:
    by_launch = defaultdict(list)
    for record in sorted(records, key=lambda record: (record.began_at, record.writer)):
        by_launch[record.writer.launch].append(record)
    return [attempt for launch in by_launch.values() for attempt in _split(launch)]


def _split(records: list[NodeRecord]) -> list[AttemptFiles]:
    whole = _together(records)
    if whole is not None and whole.spread_seconds <= ODD_SPREAD_SECONDS:
        return [whole]
    by_folder = _by_folder(records)
    if whole is not None:
        is_one_directory = len({folder.run for folder in whole.folders}) == 1
        return by_folder if by_folder and is_one_directory else [whole]
    return by_folder or _by_time(records)


def _together(records: Iterable[NodeRecord]) -> AttemptFiles | None:
    attempt = AttemptFiles()
    for record in records:
        if not attempt.has_room_for(record):
            return None
        attempt.add(record)
    return attempt


def _by_folder(records: list[NodeRecord]) -> list[AttemptFiles]:
    """What nodes agreed through a shared run directory. Nothing if they had none."""
    runs = ({folder.run for folder in record.folders if folder.number} for record in records)
    shared = min(set.intersection(*runs), default=None)
    if shared is None:
        return []
    by_number = defaultdict(list)
    for record in records:
        by_number[min(f.number or 0 for f in record.folders if f.run == shared)].append(record)
    attempts = list(filter(None, map(_together, by_number.values())))
    # Nodes' own directories, copied over each other, look shared.
    is_merged = len(attempts) < len(by_number) or any(
        other.has_room_for(record)
        and abs(other.began_at - record.began_at) <= _MOST_START_UP_SECONDS
        for attempt in attempts
        if attempt.spread_seconds > _MOST_START_UP_SECONDS
        for record in attempt.records
        for other in attempts
    )
    return [] if is_merged else attempts


def _by_time(records: list[NodeRecord]) -> list[AttemptFiles]:
    """Lays each host's starts over those known so far, shifted by its clock's likeliest offset."""
    by_host = defaultdict(list)
    for record in records:
        by_host[record.host].append(record)
    timeline = _Timeline()
    waiting = sorted(by_host.values(), key=len, reverse=True)
    while waiting:
        # A host that meets none of those so far waits for one that links its clock to theirs.
        unlinked = []
        for starts in waiting:
            if any(map(timeline.times_with_room, starts)):
                timeline.lay(starts)
            else:
                unlinked.append(starts)
        if len(unlinked) == len(waiting):
            timeline.lay(unlinked.pop(0))
        waiting = unlinked
    for attempt in timeline.attempts:
        attempt.is_matched_by_time = len({record.host for record in attempt.records}) > 1
    return timeline.attempts


class _Timeline:
    """Attempts, in order of their start on the first host's clock."""

    def __init__(self) -> None:
        self.attempts: list[AttemptFiles] = []
        self._times: list[float] = []

    def lay(self, starts: list[NodeRecord]) -> None:
        free = {record: self.times_with_room(record) for record in starts}
        offset = _likeliest_offset(free)
        # The surest first, so that a start with no match takes no other's place.
        for record in sorted(starts, key=lambda r: _misfit(free[r], r.began_at + offset)):
            self._place(record, record.began_at + offset)

    def times_with_room(self, record: NodeRecord) -> list[float]:
        near = self._with_room(record, record.began_at, _MOST_SKEW_SECONDS)
        return [self._times[index] for index in near]

    def _place(self, record: NodeRecord, time: float) -> None:
        near = self._with_room(record, time, _MOST_START_UP_SECONDS)
        index = min(near, key=lambda index: abs(self._times[index] - time), default=None)
        if index is None:
            index = bisect.bisect(self._times, time)
            self._times.insert(index, time)
            self.attempts.insert(index, AttemptFiles())
        self.attempts[index].add(record)

    def _with_room(self, record: NodeRecord, time: float, within: float) -> list[int]:
        first = bisect.bisect_left(self._times, time - within)
        last = bisect.bisect_right(self._times, time + within)
        return [index for index in range(first, last) if self.attempts[index].has_room_for(record)]


def _likeliest_offset(free: dict[NodeRecord, list[float]]) -> float:
    def cost(offset: float) -> float:
        misfits = (_misfit(times, record.began_at + offset) for record, times in free.items())
        return sum(misfits) + _COST_OF_SKEW * abs(offset)

    # A few starts are enough to suggest it, and some may have no match.
    starts = [record for record, times in free.items() if times]
    offsets = [time - r.began_at for r in starts[:2] + starts[2:][-1:] for time in free[r]]
    return min(offsets, key=cost, default=0)


def _misfit(times: list[float], time: float) -> float:
    index = bisect.bisect(times, time)
    neighbours = times[max(index - 1, 0) : index + 1]
    return min([_MOST_START_UP_SECONDS, *(abs(other - time) for other in neighbours)])
