"""How each attempt ended, and what it cost. docs/report.md describes the fields."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stepwatch.report.model import Finding


@dataclass(frozen=True)
class Attempt:
    attempt: int
    ending: str  # the kind of the finding that ended it, or finished, unknown, unreadable or unread
    summary: str
    began_at: float | None = None
    job_id: str | None = None
    steps: int | None = None
    checkpoint_step: int | None = None
    lost_steps: int | None = None
    lost_seconds: float | None = None
    findings: "list[Finding]" = field(default_factory=list)


@dataclass(frozen=True)
class HostFault:
    run: str
    attempt: int
    kind: str
    cause: str
    ranks: list[int]


@dataclass(frozen=True)
class RecurringHost:
    host: str
    faults: list[HostFault]
    out_of: int  # attempts that it took part in, and that had a fault of some machine
    chance: float  # at most, that some host would be named this often if all were alike
