"""A run's other attempts and its recurring hosts, as lines of plain text."""

from collections import Counter
from collections.abc import Iterable, Iterator

from stepwatch.report.figure_lines import duration
from stepwatch.report.history import Attempt, RecurringHost
from stepwatch.report.model import Report

_MOST_ATTEMPTS = 20
_MOST_HOSTS = 10
_LONGEST_SUMMARY = 160


def history_lines(report: Report) -> Iterator[str]:
    others = [attempt for attempt in report.attempts if attempt.attempt != report.attempt]
    if others:
        is_latest = others[-1].attempt < report.attempt
        yield f"{'Earlier' if is_latest else 'Other'} attempts:"
    if older := others[:-_MOST_ATTEMPTS]:
        endings = _tally(map(_ending_of, older))
        yield f"  {len(older):,} older, which --json lists: {endings}"
    for attempt in others[-_MOST_ATTEMPTS:]:
        yield f"  {attempt.attempt:>{len(str(others[-1].attempt))}}  {_attempt_line(attempt)}"
    losses = [attempt.lost_seconds for attempt in others if attempt.lost_seconds]
    if len(losses) > 1:
        yield f"  Together they lost {duration(sum(losses))} of training."

    if report.recurring_hosts:
        yield "Hosts that keep turning up:"
    yield from map(_host_line, report.recurring_hosts[:_MOST_HOSTS])
    if len(report.recurring_hosts) > _MOST_HOSTS:
        yield f"  and {len(report.recurring_hosts) - _MOST_HOSTS:,} more; --json has all."


def _attempt_line(attempt: Attempt) -> str:
    line = _ending_of(attempt)
    first = attempt.findings[0] if attempt.findings else None
    if first is not None and first.kind == attempt.ending and first.step is not None:
        line += f" at step {first.step}"
    line += f": {_shortened(attempt.summary)}"
    if first is not None and first.kind != attempt.ending:
        line += f"; {first.kind}: {_shortened(first.summary)}"
    if attempt.lost_seconds is None or attempt.ending == "finished":
        return line
    steps = attempt.lost_steps
    if steps == 0:
        return f"{line}; lost no step"
    lost = duration(attempt.lost_seconds)
    if steps is None:
        return f"{line}; lost {lost} since its last save"
    lost = f"{steps:,} step{'s' * (steps != 1)} ({lost})"
    if attempt.checkpoint_step is None:
        return f"{line}; lost {lost}, with no checkpoint"
    return f"{line}; lost {lost} since the checkpoint of step {attempt.checkpoint_step}"


def _ending_of(attempt: Attempt) -> str:
    causes = (finding.cause for finding in attempt.findings if finding.kind == attempt.ending)
    return "/".join(filter(None, (attempt.ending, next(causes, ""))))


def _host_line(entry: RecurringHost) -> str:
    runs = len({fault.run for fault in entry.faults})
    line = (
        f"  {entry.host}: the culprit in {len(entry.faults):,} of its {entry.out_of:,} attempts "
        f"with a machine's fault{f', over {runs} runs' * (runs > 1)} "
        f"({_tally(f'{fault.kind}/{fault.cause}' for fault in entry.faults)})"
    )
    ranks = {rank for fault in entry.faults for rank in fault.ranks}
    if len(ranks) == 1 and all(fault.kind != "node_lost" for fault in entry.faults):
        line += f"; always as rank {ranks.pop()}, so that rank's work may be the cause instead"
    return line


def _tally(names: Iterable[str]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in Counter(names).most_common())


def _shortened(text: str) -> str:
    line = text.partition("\n")[0]
    return line if len(line) <= _LONGEST_SUMMARY else f"{line[:_LONGEST_SUMMARY]}..."
