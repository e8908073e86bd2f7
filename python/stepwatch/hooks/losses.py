"""Finds the loss in what a step returns, and hands it on without waiting for any device."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from stepwatch import _core, marks
from stepwatch.hooks import compiler

_Taker = Callable[[Any], object]
_MOST_TYPES = 256
_takers: dict[type, _Taker] = {}


def install() -> None:
    """Safe to call again, and in a job that is not recorded."""
    if marks.state.take_loss is None:
        compiler.install()
        compiler.keep_eager(_take)
        marks.state.take_loss = _take


def _take(result: Any) -> None:
    try:
        taker = _takers.get(type(result)) or _learn(type(result))
        taker(result)
    except Exception:  # a tensor under vmap or a fake mode has no value to read
        pass


def _learn(kind: type) -> _Taker:
    if len(_takers) >= _MOST_TYPES:  # a script may make a class in every step
        _takers.clear()
    if issubclass(kind, tuple) and not hasattr(kind, "loss"):
        taker: _Taker = _take_first
    elif issubclass(kind, Mapping):
        taker = _take_item
    else:
        taker = _taker_of_value(kind) or _take_attribute
    _takers[kind] = taker
    return taker


def _taker_of_value(kind: Any) -> _Taker | None:
    if issubclass(kind, float):
        return _core.add_loss
    if not issubclass(kind, torch.Tensor):
        return None
    if kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        return _take_tensor
    # By name, because their modules are slow to import. Any other kind may run anything when read.
    wrappers = {"DTensor": _take_local, "AsyncCollectiveTensor": _take_if_awaited}
    return wrappers.get(kind.__name__, _ignore)


def _take_value(value: Any) -> None:
    if taker := _taker_of_value(type(value)):
        taker(value)


def _take_first(items: tuple[Any, ...]) -> None:
    if items:
        _take_value(items[0])


def _take_item(items: Mapping[Any, Any]) -> None:
    _take_value(items.get("loss"))


def _take_attribute(holder: object) -> None:
    _take_value(getattr(holder, "loss", None))


def _take_tensor(tensor: Any) -> None:
    if not tensor.is_cpu:
        _core.add_device_loss(tensor._cdata)
    elif tensor.dtype.is_floating_point and tensor.numel() == 1:
        _core.add_loss(tensor.item())


def _take_local(tensor: Any) -> None:
    """This rank's part of a sum goes NaN when the sum does, and takes no collective to read."""
    reductions = (getattr(placement, "reduce_op", "sum") for placement in tensor.placements)
    if tensor.numel() == 1 and all(reduction in ("sum", "avg") for reduction in reductions):
        _take_value(tensor._local_tensor)


def _take_if_awaited(tensor: Any) -> None:
    if tensor.completed:
        _take_value(tensor.elem)


def _ignore(tensor: object) -> None:
    """Its value cannot be had for nothing."""
