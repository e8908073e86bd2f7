"""Divides attempts into runs, and puts those of each in order and numbers them."""

import heapq
import itertools
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath

from stepwatch.report.gathering import Folder, FoundFile
from stepwatch.report.matching import AttemptFiles
from stepwatch.report.node_records import NodeRecord


@dataclass(eq=False)
class Run:
    name: str  # one of its directories
    attempts: list[AttemptFiles]  # oldest first


def arrange(
    attempts: list[AttemptFiles], strays: list[FoundFile], attempt_folders: list[Folder]
) -> list[Run]:
    """The run that began an attempt last comes last. Strays go to attempts by their folder."""
    runs = [Run(_name_of(of), _in_order(of)) for of in _divide(attempts)]
    runs.sort(key=lambda run: (run.attempts[-1].began_at, run.name))
    for run in runs:
        number = 0
        for attempt in run.attempts:
            # A node that missed an attempt counts too few, never too many.
            number = max(number + 1, *(folder.number or 0 for folder in attempt.folders))
            attempt.number = number
    if runs:
        _add_unreadable(runs, strays, attempt_folders)
    return runs


def _directories(attempts: Iterable[AttemptFiles]) -> set[PurePosixPath]:
    return {folder.run for attempt in attempts for folder in attempt.folders}


def _name_of(attempts: list[AttemptFiles]) -> str:
    # pathlib drops one of a URL's two slashes.
    return re.sub(r"^([^/]+:)/", r"\1//", str(min(_directories(attempts))))


def _divide(attempts: list[AttemptFiles]) -> list[list[AttemptFiles]]:
    runs = _connected((attempt, _directories([attempt])) for attempt in attempts)
    # A requeued job may get all new nodes. Were it one run, no host would have two directories.
    by_job = defaultdict(list)
    for run in runs:
        by_job[min(record.job for record in run[0].records)].append(run)
    divided = by_job.pop("", [])
    for same_job in by_job.values():
        hosts = [{record.host for one in run for record in one.records} for run in same_job]
        is_one_run = sum(map(len, hosts)) == len(set().union(*hosts))
        divided += [list(itertools.chain(*same_job))] if is_one_run else same_job
    return divided


def _connected(
    attempts: Iterable[tuple[AttemptFiles, Iterable[Hashable]]],
) -> list[list[AttemptFiles]]:
    """Groups those that share a key, directly or through others."""
    leaders: dict[Hashable, Hashable] = {}

    def leader_of(key: Hashable) -> Hashable:
        while (leader := leaders.setdefault(key, key)) != key:
            leaders[key] = leaders[leader]
            key = leaders[key]
        return key

    listed = list(attempts)
    for attempt, keys in listed:
        for key in keys:
            leaders[leader_of(key)] = leader_of(attempt)
    groups = defaultdict(list)
    for attempt, _ in listed:
        groups[leader_of(attempt)].append(attempt)
    return list(groups.values())


def _in_order(attempts: list[AttemptFiles]) -> list[AttemptFiles]:
    """Clocks of different hosts decide only what no folder and no single host does."""
    by_time = sorted(attempts, key=lambda attempt: attempt.began_at)
    position = {attempt: index for index, attempt in enumerate(by_time)}
    later: list[set[int]] = [set() for _ in by_time]
    for chain in itertools.chain(_chains_of_folders(attempts), _chains_of_hosts(attempts)):
        for before, after in itertools.pairwise(chain):
            if before is not after:
                later[position[before]].add(position[after])
    blockers = [0] * len(by_time)
    for index in itertools.chain(*later):
        blockers[index] += 1
    ready = [index for index, count in enumerate(blockers) if count == 0]
    left = set(range(len(by_time)))
    ordered = []
    while left:
        index = heapq.heappop(ready) if ready else min(left)  # nodes contradict each other
        left.remove(index)
        ordered.append(by_time[index])
        for successor in later[index] & left:
            blockers[successor] -= 1
            if blockers[successor] == 0:
                heapq.heappush(ready, successor)
    return ordered


def _chains_of_folders(attempts: list[AttemptFiles]) -> Iterator[list[AttemptFiles]]:
    directories = defaultdict(list)
    for attempt in attempts:
        for folder in attempt.folders:
            if folder.number is not None:
                directories[folder.run].append((folder.number, attempt))
    for entries in directories.values():
        by_number = dict(entries)
        # Else several nodes' own directories were copied into this one.
        if len(entries) == len(by_number) == len(set(by_number.values())):
            yield [by_number[number] for number in sorted(by_number)]


def _chains_of_hosts(attempts: list[AttemptFiles]) -> Iterator[list[AttemptFiles]]:
    hosts: dict[str, dict[NodeRecord, AttemptFiles]] = defaultdict(dict)
    for attempt in attempts:
        for record in attempt.records:
            hosts[record.host][record] = attempt
    for starts in hosts.values():
        numbers = {r: {f.run: f.number for f in r.folders if f.number} for r in starts}
        # Its own count of attempts survives a clock that was set back.
        shared = min(set.intersection(*map(set, numbers.values())), default=None)
        order = {r: (numbers[r][shared] if shared else 0, r.began_at) for r in starts}
        if len({(order[r][0], starts[r]) for r in starts}) > len(
            {key[0] for key in order.values()}
        ):
            order = {record: (0, record.began_at) for record in starts}  # it has counted twice
        yield [starts[record] for record in sorted(starts, key=order.__getitem__)]


def _add_unreadable(runs: list[Run], strays: list[FoundFile], folders: list[Folder]) -> None:
    """An attempt-N folder with nothing readable is an attempt, unless other nodes' files are it."""
    run_of = {directory: run for run in runs for directory in _directories(run.attempts)}
    homes = {folder: one for run in runs for one in run.attempts for folder in one.folders}
    for folder in [*folders, *(stray.folder for stray in strays)]:
        run = run_of.get(folder.run)
        if folder in homes or folder.number is None or run is None:
            continue
        home = next((one for one in run.attempts if one.number == folder.number), None)
        if home is None:
            home = AttemptFiles(folders={folder}, number=folder.number)
            run.attempts = sorted([*run.attempts, home], key=lambda attempt: attempt.number)
        homes[folder] = home
    for stray in strays:
        homes.get(stray.folder, runs[-1].attempts[-1]).strays.append(stray)
