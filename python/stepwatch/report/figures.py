"""Where a run's time went. docs/report.md describes the fields; times are in seconds."""

from dataclasses import dataclass

_SECONDS_AN_HOUR = 3600


@dataclass(frozen=True)
class TimeBudget:
    """Means over ranks. The nine after `wall` add up to it."""

    wall: float
    startup: float
    compute: float
    data: float
    communication: float
    waiting: float
    checkpoints: float
    hangs: float
    lost_work: float
    shutdown: float
    goodput: float
    wasted_gpu_hours: float

    @classmethod
    def of(cls, parts: dict[str, float], world_size: int) -> "TimeBudget":
        wall, compute = parts["wall"], parts["compute"]
        return cls(
            **parts,
            goodput=compute / wall if wall > 0 else 0,
            wasted_gpu_hours=(wall - compute) * world_size / _SECONDS_AN_HOUR,
        )


@dataclass(frozen=True)
class StepParts:
    """The mean step. The five after `seconds` add up to it."""

    seconds: float
    compute: float
    data: float
    gc: float
    communication: float
    waiting: float


@dataclass(frozen=True)
class Spike:
    step: int
    seconds: float
    usual_seconds: float


@dataclass(frozen=True)
class Transfer:
    """One group's collectives of one kind and size, without the wait for late ranks."""

    group: str
    first_rank: int
    group_size: int
    op: str
    bytes: int
    count: int
    exposed_seconds: float
    samples: int = 0
    p50_seconds: float | None = None
    p90_seconds: float | None = None
    p99_seconds: float | None = None
    late_seconds: float | None = None
    algorithm_bandwidth: float | None = None  # bytes a second
    bus_bandwidth: float | None = None
    change: float | None = None


@dataclass(frozen=True)
class Change:
    what: str
    baseline_seconds: float
    seconds: float
