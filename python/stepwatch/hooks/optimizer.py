"""Infers steps from optimizer steps, which also takes care of gradient accumulation."""

import importlib

from stepwatch import _core, marks
from stepwatch.hooks import compiler


class Rounds:
    """Counts one step for each round of a job's optimizers, however many it has.

    A round is over when one of its optimizers steps again. That shows only afterwards, so the
    step is marked at the optimizer that came last in the round before.
    """

    def __init__(self) -> None:
        self._in_round: set[int] = set()
        self._known: set[int] = set()
        self._latest: int | None = None
        self._closer: int | None = None
        self._marked = False

    def steps_ended_by(self, optimizer: int) -> int:
        steps = 0
        replaces_another = self._closer is not None and optimizer not in self._known
        if optimizer in self._in_round or (replaces_another and self._marked):
            steps += not self._marked
            self._closer = optimizer if replaces_another else self._latest
            self._in_round.clear()
            self._marked = False
        self._in_round.add(optimizer)
        self._known.add(optimizer)
        self._latest = optimizer
        if not self._marked and self._closer in (None, optimizer):
            self._marked = True
            steps += 1
        return steps


_rounds = Rounds()


def _after_step(optimizer: object, args: object, kwargs: object) -> None:
    if marks.state.is_compiling():
        return
    if marks.state.attach_late is not None:
        marks.state.attach_late()
    if marks.state.recording:
        for _ in range(_rounds.steps_ended_by(id(optimizer))):
            _core.infer_step()


def install() -> None:
    # torch.optim deletes the attribute that would name this module.
    module = importlib.import_module("torch.optim.optimizer")
    module.register_optimizer_step_post_hook(_after_step)
    compiler.keep_eager(_after_step)
    # The frame that calls the hooks; the update itself is compiled as before.
    compiler.keep_eager(module.Optimizer.profile_hook_step(_after_step), callees_too=False)
