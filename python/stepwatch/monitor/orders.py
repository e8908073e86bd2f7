"""What the judging monitor has each node do, its own included."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Order:
    action: Literal["tear_down", "sample_states", "sample_stacks", "flush", "end"]
    reason: str = ""  # the name of a _core.Reason
    ranks: list[int] = field(default_factory=list)
    may_disturb: bool = False
