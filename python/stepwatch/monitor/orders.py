"""What the judging monitor has each node do, its own included."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Order:
    action: Literal["tear_down", "look", "look_further", "flush", "end"]
    reason: str = ""  # the name of a _core.Reason
    ranks: list[int] = field(default_factory=list)  # whose stacks a look reads
    may_disturb: bool = False
