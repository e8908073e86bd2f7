"""With `gc_every`, all ranks collect garbage after the same steps, so that their pauses overlap."""

import gc
import os
import time
from collections.abc import Callable

import torch.distributed as dist

from stepwatch import _core
from stepwatch.hooks import compiler
from stepwatch.messages import say

_NEVER = 2**31 - 1
_SHORTEST_STRETCH_SECONDS = 10.0
_STEPS_OF_A_STRETCH = 3


class Collector:
    """Holds back automatic full collections while steps keep coming. Young ones go on."""

    def __init__(self, every: int, clock: Callable[[], float] = time.monotonic) -> None:
        self.steps = 0
        self._every = every
        self._clock = clock
        self._stepped_at = self._held_until = clock()
        self._usual_threshold: int | None = None  # while they are held back

    def after_step(self) -> None:
        self.steps += 1
        if self.steps % self._every == 0:
            gc.collect()
        now = self._clock()
        stretch = _STEPS_OF_A_STRETCH * (now - self._stepped_at) if self.steps > 1 else 0
        self._stepped_at, self._held_until = now, now + max(_SHORTEST_STRETCH_SECONDS, stretch)
        if self._usual_threshold is None:
            young, middle, self._usual_threshold = gc.get_threshold()
            gc.set_threshold(young, middle, _NEVER)

    def on_collection(self, phase: str, info: dict[str, int]) -> None:
        """In a long stretch without steps, such as an evaluation, nothing else would collect."""
        if self._usual_threshold is not None and self._clock() > self._held_until:
            self.let_go()

    def let_go(self) -> None:
        usual, self._usual_threshold = self._usual_threshold, None
        young, middle, old = gc.get_threshold()
        if usual is not None and old == _NEVER:  # else the script has set its own since
            gc.set_threshold(young, middle, usual)


def install(every: int) -> None:
    collector = Collector(every)

    def after_step() -> None:
        collector.after_step()
        # By now the ranks know their numbers.
        if collector.steps == 1 and (not dist.is_initialized() or dist.get_rank() == 0):
            say(f"gc_every is on: all ranks run a full garbage collection every {every} steps")

    compiler.keep_eager(after_step, Collector.on_collection)
    gc.callbacks.append(collector.on_collection)
    os.register_at_fork(after_in_child=collector.let_go)
    _core.call_after_steps(after_step)
