"""Renders findings and reports for a terminal or a log."""

from collections.abc import Iterable, Iterator
from typing import TextIO

from rich.console import Console
from rich.text import Text

from stepwatch.messages import printable
from stepwatch.report.figure_lines import figure_lines
from stepwatch.report.history_lines import history_lines
from stepwatch.report.model import Finding, Report

_HEADLINES = {
    "rank_died": "CRASH",
    "rank_stalled": "HANG",
    "collective_mismatch": "MISMATCH",
    "collective_stuck": "STUCK",
    "rendezvous_hang": "HANG at start-up",
    "node_lost": "NODE LOST",
    "preempted": "STOPPED",
    "straggler": "SLOW",
    "imbalance": "UNEVEN",
    "slowdown": "SLOWDOWN",
    "comm_bound": "SLOW COMMUNICATION",
    "numerics": "LOSS",
    "checkpoint_stall": "SLOW SAVES",
}
_LABEL_WIDTH = 10
_FIRST_FRAMES = 12
_LAST_FRAMES = 4
_MOST_PODS = 4
_MOST_ROLES = 8
_MOST_WRITERS = 8


def print_findings(findings: Iterable[Finding], file: TextIO) -> None:
    _print((line for finding in findings for line in _finding_lines(finding)), file)


def print_report(report: Report, file: TextIO) -> None:
    _print(_report_lines(report), file)


def _print(lines: Iterable[Text], file: TextIO) -> None:
    # Unwrapped and in one write, so that a log keeps each line whole and the lines together.
    Console(file=file, soft_wrap=True).print(Text("\n").join(lines))


def _report_lines(report: Report) -> Iterator[Text]:
    for finding in report.findings:
        yield from _finding_lines(finding)
        yield Text()
    if not report.findings:
        caveat = " in what was recorded; see the notes" if report.notes else ""
        yield Text(f"No findings{caveat}.", "bold green")
    hosts = len({rank.host for rank in report.ranks})
    steps = _span([rank.steps for rank in report.ranks])
    collectives = _span([rank.collectives for rank in report.ranks])
    job = f"Job {printable(report.job_id)}, " if report.job_id else ""
    yield Text(
        f"{job}{len(report.ranks)} of {report.world_size} ranks "
        f"on {hosts} host{'s' * (hosts != 1)}: {steps} steps and {collectives} collectives each."
    )
    compared = [(role, role.cv) for role in report.roles if role.cv is not None]
    for role, cv in compared[:_MOST_ROLES]:
        name = printable(role.name)
        yield Text(f'Role "{name}", {len(role.ranks)} ranks: own time has a CV of {cv:.1%}.')
    yield from (Text(printable(line)) for line in figure_lines(report))
    yield from _checkpoint_lines(report)
    yield from (Text(printable(line)) for line in history_lines(report))
    for note in report.notes:
        yield Text.assemble(("Note: ", "yellow"), printable(note))


def _checkpoint_lines(report: Report) -> Iterator[Text]:
    if report.checkpoint:
        path = printable(report.checkpoint.path)
        yield Text(f"Last committed checkpoint: step {report.checkpoint.step}, in {path}")
    writers = sorted(
        (rank.writes.bytes_per_second, rank.rank, rank.writes)
        for rank in report.ranks
        if rank.writes and rank.writes.bytes_per_second
    )
    for rate, rank, writes in writers[:_MOST_WRITERS]:
        yield Text(
            f"Rank {rank} wrote {writes.bytes / 1e6:,.1f} MB in {writes.saves} "
            f"save{'s' * (writes.saves != 1)} at {rate / 1e6:,.1f} MB/s; write latency: "
            f"p99 {writes.p99_seconds * 1e3:,.1f} ms, worst {writes.slowest_seconds * 1e3:,.1f} ms."
        )
    if len(writers) > _MOST_WRITERS:
        yield Text(f"Those are the slowest of {len(writers)} ranks that wrote; --json has all.")


def _span(counts: list[int]) -> str:
    return str(min(counts)) if min(counts) == max(counts) else f"{min(counts)} to {max(counts)}"


def _finding_lines(finding: Finding) -> Iterator[Text]:
    headline = _HEADLINES.get(finding.kind, finding.kind)
    is_critical = finding.severity == "critical"
    if not is_critical and not finding.job_goes_on:
        headline = f"POSSIBLE {headline}"
    if finding.step is not None:
        headline += f" {'since' if finding.is_about_speed else 'at'} step {finding.step}"
    style = "bold red" if is_critical else "bold yellow"
    yield Text.assemble((f"{headline}: ", style), (printable(finding.summary), "bold"))

    frames = [
        f"{frame.file}{f':{frame.line}' if frame.line else ''} in {frame.function}"
        for frame in finding.stack
    ]
    if (hidden := len(frames) - _FIRST_FRAMES - _LAST_FRAMES) > 1:
        frames[_FIRST_FRAMES:-_LAST_FRAMES] = [f"... {hidden} more frames"]
    yield from _rows("at", [finding.at])
    yield from _rows("job", [_job_of(finding)])
    yield from _rows("waiting", [finding.waiting])
    yield from _rows("evidence", finding.evidence)
    if not finding.is_about_speed:
        yield from _rows("stack", frames, "dim")
    yield from _rows("next", [finding.advice])


def _job_of(finding: Finding) -> str:
    """What to ask the scheduler about."""
    pods = ", ".join(finding.pods[:_MOST_PODS])
    if len(finding.pods) > _MOST_PODS:
        pods += f" and {len(finding.pods) - _MOST_PODS:,} more"
    pods = pods and f"pod{'s' * (len(finding.pods) > 1)} {pods}"
    return ", ".join(filter(None, (finding.job_id, pods)))


def _rows(label: str, texts: list[str], style: str = "") -> Iterator[Text]:
    for text in texts:
        for line in printable(text).splitlines():
            yield Text.assemble((f"  {label:<{_LABEL_WIDTH}}", "cyan"), (line, style))
            label = ""
