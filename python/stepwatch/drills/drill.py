"""How a drill is declared."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from stepwatch.drills.job import Job


@dataclass(frozen=True)
class Drill:
    body: Callable[[Job], None]
    kind: str | None = None  # None for a healthy trap
    culprits: Sequence[int] = ()
    world_size: int = 3
    # The verdict must name the line after the call of Job.plant.
    names_line: bool = False
    # The option that ends the job, where stepwatch by default only warns.
    ended_by: str | None = None
    # The backends on which the job may run to its end in spite of the fault.
    may_finish_on: Sequence[str] = ()
    needs_gpu: bool = False
    # It plants its fault in Gloo's sockets, or in the host's time with no device to hide it.
    needs_gloo: bool = False
    cause: str | None = None  # None if any will do
    busiest: Sequence[int] = ()

    @property
    def expected(self) -> str:
        return "/".join(filter(None, [self.kind or "healthy", self.cause]))

    @property
    def is_about_speed(self) -> bool:
        """Such a drill also runs with its fault removed."""
        return self.kind in ("straggler", "imbalance", "slowdown", "comm_bound")

    @property
    def runs_to_its_end(self) -> bool:
        return self.is_about_speed or self.kind in (None, "numerics") or self.cause == "order"

    @property
    def name(self) -> str:
        return self.body.__name__.replace("_", "-")

    @property
    def address(self) -> str:
        return f"{self.body.__module__}:{self.body.__name__}"


def drill(*args: Any, **kwargs: Any) -> Callable[[Callable[[Job], None]], Drill]:
    """Declare a drill; the arguments are Drill's, after `body`."""
    return lambda body: Drill(body, *args, **kwargs)
