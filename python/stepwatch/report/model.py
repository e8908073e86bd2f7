"""The report, as objects. docs/report.md describes the fields."""

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from stepwatch import _core
from stepwatch.report.figures import Change, Spike, StepParts, TimeBudget, Transfer
from stepwatch.report.history import Attempt, RecurringHost
from stepwatch.report.throughput import Throughput, Workload

SCHEMA = 1

UnreadableRecord = _core.UnreadableRecord
Places = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


@dataclass(frozen=True)
class Frame:
    file: str
    function: str
    line: int


@dataclass(frozen=True)
class Finding:
    id: str
    kind: str
    severity: str
    ranks: list[int]  # culprits only, never victims
    step: int | None
    cause: str
    summary: str
    evidence: list[str]
    advice: str
    detected_at: float | None
    at: str
    waiting: str
    suspects: list[int]
    busiest: list[int]  # given more work, which is no fault of theirs
    cost: float | None  # the share of throughput that is lost while it lasts
    location: Frame | None
    stack: list[Frame]
    figures: dict[str, float]
    job_id: str | None  # the scheduler's
    hosts: list[str]  # of the culprits, as are the pods
    pods: list[str]

    @classmethod
    def of(cls, fields: dict[str, Any]) -> "Finding":
        location = fields["location"] and Frame(**fields["location"])
        stack = [Frame(**frame) for frame in fields["stack"]]
        return cls(**{**fields, "location": location, "stack": stack})

    @property
    def job_goes_on(self) -> bool:
        """Whether this is about a job that still makes progress."""
        is_silent = self.cause in ("silent", "order")
        return self.is_about_speed or self.kind == "numerics" or is_silent

    @property
    def is_about_speed(self) -> bool:
        return self.kind in ("straggler", "imbalance", "slowdown", "comm_bound", "checkpoint_stall")


@dataclass(frozen=True)
class Checkpoint:
    step: int
    path: str


@dataclass(frozen=True)
class Writes:
    """One rank's part of all saves. The latencies are those of single writes."""

    saves: int
    last_step: int
    bytes: int
    bytes_per_second: float | None
    p99_seconds: float  # in the save where it was highest
    slowest_seconds: float


@dataclass(frozen=True)
class Rank:
    rank: int
    host: str
    pid: int
    steps: int
    collectives: int
    pod: str | None = None
    device: str | None = None
    role: str | None = None
    own_seconds: float | None = None
    z_score: float | None = None
    own_change: float | None = None
    writes: Writes | None = None

    @classmethod
    def of(cls, fields: dict[str, Any]) -> "Rank":
        writes = Writes(**fields["writes"]) if "writes" in fields else None
        return cls(**{**fields, "writes": writes})


@dataclass(frozen=True)
class Role:
    name: str
    ranks: list[int]
    cv: float | None


@dataclass(frozen=True)
class Operation:
    """Times are seconds on the host's monotonic clock."""

    group: str
    seq: int
    op: str
    dtype: str | None
    bytes: int
    peer: int | None
    step: int
    site: Frame | None
    state: str
    enqueued: float
    reached: float | None
    finished: float | None
    finish_is_bound: bool


@dataclass(frozen=True)
class Step:
    """The parts are None in a step whose operations were not timed, or that a save held up."""

    step: int
    seconds: float
    waiting_seconds: float | None
    data_seconds: float | None
    gc_seconds: float | None


class Report:
    """The verdict on one attempt of a job."""

    def __init__(self, record: _core.Report, given: Workload) -> None:
        self._record = record
        # One record does not tell these four, so the reader fills them in.
        self.attempt = 0
        self.job_id: str | None = None
        self.attempts: list[Attempt] = []
        self.recurring_hosts: list[RecurringHost] = []
        self.world_size = record.world_size
        self.ranks = [Rank.of(rank) for rank in record.ranks()]
        committed = record.checkpoint()
        self.checkpoint = Checkpoint(**committed) if committed else None
        self.roles = [Role(**role) for role in record.roles()]
        self.findings = [Finding.of(finding) for finding in record.findings()]
        self.notes = record.notes()
        figures = record.figures()
        self.time = TimeBudget.of(figures["time"], self.world_size)
        self.step = StepParts(**figures["step"]) if figures["step"] else None
        self.spikes = [Spike(**spike) for spike in figures["spikes"]]
        self.transfers = [Transfer(**transfer) for transfer in figures["transfers"]]
        self.changes = [Change(**change) for change in figures["changes"]]
        workload = given.completed_by(**figures["workload"])
        self.throughput = None
        if self.step is not None:
            self.throughput = Throughput.of(workload, self.step.seconds, self.world_size)
        if workload.flops and not workload.peak_flops:
            self.notes.append("No MFU: the device's peak is not known; give --peak-flops.")

    def operations(self, rank: int) -> list[Operation]:
        """The rank's open operations and the latest others of each group, oldest first."""
        operations = [
            Operation(**{**fields, "site": fields["site"] and Frame(**fields["site"])})
            for fields in self._record.operations(self._index_of(rank))
        ]
        return sorted(operations, key=lambda operation: operation.enqueued)

    def steps(self, rank: int) -> list[Step]:
        """The rank's timed steps: all recent ones, and a sample of the older."""
        return [Step(**fields) for fields in self._record.steps(self._index_of(rank))]

    def as_dict(self) -> dict[str, Any]:
        """What `stepwatch report --json` prints."""
        return {
            "schema": SCHEMA,
            "attempt": self.attempt,
            "job_id": self.job_id,
            "world_size": self.world_size,
            "ranks": [
                {**vars(rank), "writes": rank.writes and dict(vars(rank.writes))}
                for rank in self.ranks
            ],
            "checkpoint": self.checkpoint and dataclasses.asdict(self.checkpoint),
            "roles": [dataclasses.asdict(role) for role in self.roles],
            "findings": [dataclasses.asdict(finding) for finding in self.findings],
            "notes": self.notes,
            "time": dataclasses.asdict(self.time),
            "step": self.step and dataclasses.asdict(self.step),
            "throughput": self.throughput and dataclasses.asdict(self.throughput),
            "spikes": [dataclasses.asdict(spike) for spike in self.spikes],
            "transfers": [dict(vars(transfer)) for transfer in self.transfers],
            "changes": [dataclasses.asdict(change) for change in self.changes],
            "attempts": [dataclasses.asdict(attempt) for attempt in self.attempts],
            "recurring_hosts": [dataclasses.asdict(host) for host in self.recurring_hosts],
        }

    def _index_of(self, rank: int) -> int:
        for index, recorded in enumerate(self.ranks):
            if recorded.rank == rank:
                return index
        raise KeyError(f"there is no record of rank {rank}")


def read(
    path: Places,
    attempt: int | None = None,
    *,
    baseline: Places | None = None,
    history: Places = (),
    tokens_per_step: float | None = None,
    flops_per_step: float | None = None,
    peak_flops: float | None = None,
) -> Report:
    """Read a finished or running job's record; by default its latest attempt.

    `path` is a folder, a .swr file, an archive or a URL, or a list of them from several nodes.
    `baseline` is the record of a good run to compare with, and `history` holds other runs, whose
    faults count towards `recurring_hosts`. The other keywords take the place of what the script
    gave `set_workload`. Damage becomes a note. Raises UnreadableRecord only if nothing is usable.
    """
    from stepwatch.report.reading import read_report  # every rank imports this module, few read

    if isinstance(attempt, str | os.PathLike):
        raise TypeError("`attempt` is a number; give several places as a list: read([a, b])")
    given = Workload.checked(tokens_per_step, flops_per_step, peak_flops)
    return read_report(path, attempt, baseline, history, given)
