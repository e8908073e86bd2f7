"""From places to a report: one attempt in full, and the outcome of the others."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from stepwatch import _core
from stepwatch._core import UnreadableRecord
from stepwatch.messages import printable
from stepwatch.report.gathering import FoundFile, gather
from stepwatch.report.history import Attempt
from stepwatch.report.matching import ODD_SPREAD_SECONDS, AttemptFiles, match_attempts
from stepwatch.report.model import Finding, Places, Report
from stepwatch.report.node_records import sort_into_records
from stepwatch.report.recurring_hosts import Trial, recurring_hosts
from stepwatch.report.runs import Run, arrange
from stepwatch.report.throughput import Workload

# Summed over the attempts that are not shown. It bounds the wait for a report on a large job.
MOST_RANKS_JUDGED = 50_000
_THREADS = 4
_KEPT_SEGMENTS = 2  # as the monitor keeps them; older copies of a folder bring more
_MOST_RUNS_NAMED = 3


class _Found:
    """The runs in some places, while their files are on disk."""

    def __init__(self, places: Places, cleanup: contextlib.ExitStack) -> None:
        listed = [places] if isinstance(places, str | os.PathLike) else list(places)
        if not listed:
            raise ValueError("there is nothing to read; give at least one folder, file or archive")
        self.gathered = cleanup.enter_context(gather(listed))
        self.name = os.fspath(listed[0]) + (f" (and {len(listed) - 1} more)" * (len(listed) > 1))
        files = self.gathered.files
        with _pool() as pool:
            labels = pool.map(_core.read_label, [file.path for file in files])
            records, self._strays = sort_into_records(zip(files, labels, strict=True))
        self.runs = arrange(match_attempts(records), self._strays, self.gathered.attempt_folders)

    def read(self, number: int | None) -> tuple[AttemptFiles, _core.Report]:
        if not self.runs and not self._strays:
            raise UnreadableRecord(self.gathered.why_nothing(self.name))
        attempts = self.runs[-1].attempts if self.runs else [AttemptFiles(strays=self._strays)]
        wanted = attempts[-1].number if number is None else number
        chosen = next((one for one in attempts if one.number == wanted), None)
        if chosen is None and self.runs:
            first, last = attempts[0].number, attempts[-1].number
            held = f"only attempt {last}" if first == last else f"attempts from {first} to {last}"
            raise UnreadableRecord(f"{self.name} has no attempt {number}; it holds {held}.")
        chosen = chosen or attempts[0]
        try:
            return chosen, _replay(chosen, only_outcome=False)
        except UnreadableRecord as error:
            if len(attempts) == 1:
                raise UnreadableRecord(f"nothing in {self.name} is usable: {error}") from None
            raise UnreadableRecord(
                f"nothing of attempt {wanted} in {self.name} is usable: {error} "
                "--attempt shows another."
            ) from None


def read_report(
    places: Places, number: int | None, baseline: Places | None, history: Places, given: Workload
) -> Report:
    with contextlib.ExitStack() as cleanup:
        found = _Found(places, cleanup)
        shown, record = found.read(number)
        if baseline is not None:
            with _blaming("the baseline"):
                record.compare_with(_Found(baseline, cleanup).read(None)[1])
        report = Report(record, given)
        report.notes += _notes(found, shown)
        runs = found.runs
        if history:
            with _blaming("the history"):
                past = _Found(history, cleanup)
            report.notes += past.gathered.problems
            if not past.runs:
                report.notes.append(f"The history, {past.name}, holds no record.")
            runs = [*_without(past.runs, runs), *runs]
        trials = _judge_all(runs, shown, _trial_of(runs[-1], shown, record))

    own = [trials[attempt].attempt for attempt in runs[-1].attempts]
    report.attempt, report.job_id = shown.number, trials[shown].attempt.job_id
    report.attempts = own
    report.recurring_hosts = recurring_hosts(trials.values())
    if unread := sum(trial.attempt.ending == "unread" for trial in trials.values()):
        report.notes.append(
            f"The {unread:,} oldest attempts were not judged: the newer ones have "
            f"{MOST_RANKS_JUDGED:,} ranks in all. --attempt shows any of this run's."
        )
    return report


def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_THREADS, "stepwatch-reader")


@contextlib.contextmanager
def _blaming(what: str) -> Iterator[None]:
    try:
        yield
    except UnreadableRecord as error:
        raise UnreadableRecord(f"{what}: {error}") from None


def _replay(attempt: AttemptFiles, only_outcome: bool) -> _core.Report:
    nodes = [list(map(_best_of, record.segments[-_KEPT_SEGMENTS:])) for record in attempt.records]
    nodes += [[stray] for stray in attempt.strays]
    named = [[(file.path, printable(file.name)) for file in files] for files in nodes]
    return _core.read_report(named, only_outcome)


def _best_of(copies: Sequence[FoundFile]) -> FoundFile:
    if len(copies) == 1:
        return copies[0]
    return max(copies, key=lambda file: _core.count_intact_bytes(file.path))


def _notes(found: _Found, shown: AttemptFiles) -> Iterator[str]:
    yield from found.gathered.problems
    *others, run = found.runs
    if others:
        listed = ", ".join(other.name for other in others[::-1][:_MOST_RUNS_NAMED])
        yield (
            f"There are {len(found.runs):,} different runs here. This is the latest, {run.name}. "
            f"The others count only towards recurring hosts: {listed}"
            f"{' and more' * (len(others) > _MOST_RUNS_NAMED)}."
        )
    if shown.is_matched_by_time:
        yield (
            "The launcher named several attempts alike, so nodes' files were matched by when they "
            "began. If the match is wrong, pass only one attempt's folders."
        )
    elif shown.spread_seconds > ODD_SPREAD_SECONDS:
        yield (
            f"By their own clocks, these nodes began {shown.spread_seconds / 3600:,.1f} h apart. "
            "Unless a clock is wrong, the files are of different launches; pass only one's."
        )
    if len(run.attempts) > 1:
        latest = run.attempts[-1].number
        yield f"This is attempt {shown.number} of {latest}; --attempt shows another."


def _without(runs: list[Run], known: list[Run]) -> Iterator[Run]:
    """A history usually holds the run that is being shown, too."""
    writers = {r.writer for run in known for attempt in run.attempts for r in attempt.records}
    for run in runs:
        new = [one for one in run.attempts if writers.isdisjoint(r.writer for r in one.records)]
        yield dataclasses.replace(run, attempts=new)


def _judge_all(runs: list[Run], shown: AttemptFiles, its: Trial) -> dict[AttemptFiles, Trial]:
    """Oldest first."""
    work = []
    ranks = 0
    for run in reversed(runs):
        for attempt in reversed(run.attempts):
            if attempt is shown:
                continue
            work.append((run, attempt, ranks < MOST_RANKS_JUDGED))
            ranks += max((record.world_size for record in attempt.records), default=0)
    with _pool() as pool:
        judged = pool.map(lambda item: (item[1], _judge(*item)), work)
        trials = {shown: its, **dict(judged)}
    return {attempt: trials[attempt] for run in runs for attempt in run.attempts}


def _judge(run: Run, files: AttemptFiles, is_wanted: bool) -> Trial:
    ending, summary = "unread", "not judged; --attempt shows it"
    if is_wanted:
        try:
            return _trial_of(run, files, _replay(files, only_outcome=True))
        except UnreadableRecord as error:
            ending, summary = "unreadable", str(error)
    return Trial(run.name, _attempt_of(files)(ending, summary), set())


def _attempt_of(files: AttemptFiles) -> "partial[Attempt]":
    job_id = next((record.job for record in files.records if record.job), None)
    return partial(Attempt, files.number, began_at=files.began_at or None, job_id=job_id)


def _trial_of(run: Run, files: AttemptFiles, record: _core.Report) -> Trial:
    findings = [Finding.of(finding) for finding in record.findings()]
    outcome, ranks, checkpoint = record.outcome(), record.ranks(), record.checkpoint()
    fatal = next((finding for finding in findings if not finding.job_goes_on), None)
    is_latest = files is run.attempts[-1]
    lost = outcome["lost_steps"], outcome["lost_seconds"]
    if fatal is not None:
        ending, summary = fatal.kind, fatal.summary
    elif outcome["is_finished"]:
        ending, summary, lost = "finished", "its ranks ended without a fault", (0, 0.0)
    else:
        ending, summary = "unknown", "the record does not show why it ended, or that it has"
    if is_latest and ending != "finished" and (fatal is None or fatal.severity != "critical"):
        lost = None, None  # it may still be running
    attempt = _attempt_of(files)(
        ending,
        summary,
        steps=max(rank["steps"] for rank in ranks),
        checkpoint_step=checkpoint["step"] if checkpoint else None,
        lost_steps=lost[0],
        lost_seconds=lost[1],
        findings=findings,
    )
    return Trial(run.name, attempt, {rank["host"] for rank in ranks})
