"""A report's figures, as lines of plain text."""

from collections.abc import Iterator

from stepwatch.report.figures import Transfer
from stepwatch.report.model import Report

_MOST_TRANSFERS = 5
_MOST_SPIKES = 3
_LEAST_SHARE = 0.005
_PARTS = {
    "compute": "compute",
    "data": "data",
    "communication": "communication",
    "waiting": "waiting for other ranks",
    "checkpoints": "checkpoints",
    "hangs": "hangs",
    "lost_work": "lost work",
    "startup": "start-up",
    "shutdown": "after the last step",
}


def figure_lines(report: Report) -> Iterator[str]:
    yield from _time_lines(report)
    yield from _step_lines(report)
    if report.transfers:
        yield "Collectives, without the wait for late ranks:"
        yield from map(_transfer_line, report.transfers[:_MOST_TRANSFERS])
        if len(report.transfers) > _MOST_TRANSFERS:
            yield f"  and {len(report.transfers) - _MOST_TRANSFERS:,} more kinds; --json has all."
    if report.changes:
        yield "Against the baseline:"
    for change in report.changes:
        before, now = change.baseline_seconds, change.seconds
        share = f" ({now / before - 1:+.0%})" if 10 * before > now else ""
        yield f"  {change.what}: {duration(before)} -> {duration(now)}{share}"


def _time_lines(report: Report) -> Iterator[str]:
    time = report.time
    if time.wall <= 0:
        return
    shares = [(getattr(time, part) / time.wall, name) for part, name in _PARTS.items()]
    parts = ", ".join(f"{name} {share:.0%}" for share, name in shares if share >= _LEAST_SHARE)
    yield f"Wall time {duration(time.wall)}: {parts}."
    unit = "GPU" if any(rank.device for rank in report.ranks) else "rank"
    hours = f"{time.wasted_gpu_hours:,.{0 if time.wasted_gpu_hours >= 100 else 2}f}"
    yield f"Goodput {time.goodput:.0%}; {hours} {unit}-hours went on the rest."


def _step_lines(report: Report) -> Iterator[str]:
    step, rate = report.step, report.throughput
    if step is None or rate is None:
        return
    line = f"A step takes {duration(step.seconds)}"
    if step.communication:
        line += f", with {duration(step.communication)} of exposed communication"
    if rate.tokens_per_second:
        line += f"; {rate.tokens_per_second:,.0f} tokens/s"
    if rate.flops_per_second:
        line += f"; {_scaled(rate.flops_per_second / report.world_size, 'FLOP/s')} a rank"
    if rate.mfu and rate.peak_flops:
        line += f", an MFU of {rate.mfu:.1%} of {_scaled(rate.peak_flops, 'FLOP/s')}"
    yield f"{line}."
    if spikes := report.spikes[:_MOST_SPIKES]:
        listed = ", ".join(f"step {spike.step} took {duration(spike.seconds)}" for spike in spikes)
        yield f"Longest spikes: {listed}."


def _transfer_line(transfer: Transfer) -> str:
    size = f" of {_scaled(transfer.bytes, 'B')}" if transfer.bytes else ""
    line = (
        f"  {transfer.op}{size} in group {transfer.group} "
        f"({transfer.group_size} ranks from {transfer.first_rank}), {transfer.count:,} timed: "
    )
    if not (transfer.p50_seconds and transfer.p99_seconds):
        return f"{line}it overlaps with compute, and its finish is not seen exactly"
    line += f"p50 {duration(transfer.p50_seconds)}, p99 {duration(transfer.p99_seconds)}"
    if transfer.algorithm_bandwidth and transfer.bus_bandwidth:
        line += f", algorithm {_scaled(transfer.algorithm_bandwidth, 'B/s')}"
        line += f", bus {_scaled(transfer.bus_bandwidth, 'B/s')}"
    return line


def duration(seconds: float) -> str:
    for limit, size, unit in ((0.9995, 1e-3, "ms"), (600, 1, "s"), (36_000, 60, "min")):
        if seconds < limit:
            return f"{round(seconds / size, 3):.3g} {unit}"
    return f"{seconds / 3600:,.1f} h"


def _scaled(value: float, unit: str) -> str:
    power = next((power for power in range(6) if value < 999.5 * 1000**power), 6)
    return f"{value / 1000**power:.3g} {' kMGTPE'[power].strip()}{unit}"
