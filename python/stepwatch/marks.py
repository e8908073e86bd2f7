"""What a script may tell stepwatch: its steps, phases, step numbers, roles, losses and workload.

All of it is safe to call when nothing is being recorded, and inside `torch.compile`.
"""

# torch.compile cannot guard `P.args`, which it would evaluate where it traces `step(function)`.
from __future__ import annotations

import functools
import math
import numbers
import operator
from collections.abc import Callable
from contextlib import ContextDecorator
from types import TracebackType
from typing import Any, ParamSpec, TypeVar, overload

from stepwatch import _core
from stepwatch.options import parse_duration

P = ParamSpec("P")
R = TypeVar("R")

_LONGEST_NAME = 200
_label = functools.lru_cache(1024)(_core.label)


class _State:
    """Set by stepwatch.rank, which this module cannot import without importing torch."""

    def __init__(self) -> None:
        self.armed = False
        self.recording = False
        self.is_compiling: Callable[[], bool] = lambda: False
        # For a job that steps and never calls init_process_group.
        self.attach_late: Callable[[], None] | None = None
        # Set once something wants losses: the recording, or a Checkpointer that prunes.
        self.take_loss: Callable[[object], None] | None = None
        # What the script said before the recording began.
        self.step_number: int | None = None
        self.role: str | None = None
        self.workload: dict[str, float] = {}


state = _State()


def start_recording() -> None:
    state.recording = True
    if state.step_number is not None:
        set_step(state.step_number)
    if state.role is not None:
        set_role(state.role)
    if state.workload:
        set_workload(**state.workload)


class _Step:
    def __enter__(self) -> None:
        if state.armed and not state.is_compiling():
            if state.attach_late is not None:
                state.attach_late()
            _core.begin_step()

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        if state.armed and not state.is_compiling():
            _core.end_step(kind is None)

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        # Not `with self`: a graph break inside a context manager keeps a whole frame uncompiled.
        @functools.wraps(function)
        def timed_step(*args: P.args, **kwargs: P.kwargs) -> R:
            if not (state.armed or state.take_loss is not None) or state.is_compiling():
                return function(*args, **kwargs)
            if state.attach_late is not None:
                state.attach_late()
            completed = False
            _core.begin_step()
            try:
                result = function(*args, **kwargs)
                completed = True
                if result is not None and state.take_loss is not None:
                    state.take_loss(result)
                return result
            finally:
                _core.end_step(completed)

        return timed_step


@overload
def step() -> _Step: ...
@overload
def step(function: Callable[P, R]) -> Callable[P, R]: ...
def step(function: Callable[P, R] | None = None) -> _Step | Callable[P, R]:
    """Mark one training step: `@stepwatch.step`, or `with stepwatch.step():`.

    Without it, optimizer steps mark the steps. A loss that the function returns is watched.
    """
    if function is None:
        return _Step()
    if not callable(function):
        raise TypeError(f"step() wraps a function, not {function!r}; to number steps, use set_step")
    return _Step()(function)


class Phase(ContextDecorator):
    def __init__(self, name: str, kind: int, timeout_seconds: float = 0) -> None:
        self._name = name
        self._kind = kind
        self._timeout_seconds = timeout_seconds

    def __enter__(self) -> None:
        if state.recording and not state.is_compiling():
            _core.begin_phase(_label(self._name), self._kind, self._timeout_seconds)

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        if state.recording and not state.is_compiling():
            _core.end_phase(_label(self._name), self._kind)


SAVING = Phase("checkpoint", _core.CHECKPOINT_PHASE)
LOADING = Phase("loading a checkpoint", _core.LOAD_PHASE)


def phase(name: str, timeout: float | str | None = None) -> Phase:
    """Name a stretch of work, with `with` or as a decorator.

    For up to `timeout`, silence draws no warning and `--hang-timeout` does not end the job.
    """
    seconds = 0 if timeout is None or state.is_compiling() else parse_duration(timeout)
    return Phase(str(name)[:_LONGEST_NAME], _core.USER_PHASE, seconds)


def set_step(number: int) -> None:
    """Give the step in progress, or the next one, the job's own number."""
    if state.is_compiling():
        return
    state.step_number = operator.index(number)
    if state.recording:
        _core.set_step(state.step_number)


def set_role(name: str) -> None:
    """Compare this rank's speed with the ranks that give the same name, and with no others."""
    state.role = str(name)[:_LONGEST_NAME]
    if state.recording:
        _core.set_role(state.role)


def record_loss(loss: Any) -> None:
    """Watch this step's loss, where no `@stepwatch.step` function returns it.

    It takes a number or a floating tensor of one element, and never waits for a device.
    """
    if state.is_compiling():
        return
    if hasattr(loss, "is_floating_point"):
        if not loss.is_floating_point() or loss.numel() != 1:
            raise ValueError(
                f"a loss is one floating number, not a {loss.dtype} tensor of shape "
                f"{tuple(loss.shape)}; pass loss.float().mean()"
            )
    elif _is_number(loss):
        loss = float(loss)
    else:
        raise TypeError(f"record_loss takes a number or a tensor, not {type(loss).__name__}")
    if state.attach_late is not None:
        state.attach_late()
    if state.take_loss is not None:
        state.take_loss(loss)


def set_workload(
    tokens: float | None = None, flops: float | None = None, peak_flops: float | None = None
) -> None:
    """Say what a step does, so that the report can give throughput and MFU.

    tokens, flops: of one step, over all ranks. If they change, the mean over steps counts.
    peak_flops: what one device can do in a second. Any that is left out stays as it was.
    """
    if state.is_compiling():
        return
    given = {"tokens": tokens, "flops": flops, "peak_flops": peak_flops}
    state.workload |= {name: _amount(name, v) for name, v in given.items() if v is not None}
    if state.recording:
        _core.set_workload(*(state.workload.get(name, 0) for name in given))


def _is_number(value: object) -> bool:
    return isinstance(value, float | numbers.Real) and not isinstance(value, bool)


def _amount(name: str, value: float) -> float:
    if not _is_number(value):
        raise TypeError(
            f"{name} must be a plain number, not {type(value).__name__}; "
            "convert it with float(), which for a tensor on a GPU waits for the device"
        )
    if not 0 < value < math.inf:
        raise ValueError(f"{name} must be finite and above 0, not {value!r}; or leave it out")
    return float(value)
