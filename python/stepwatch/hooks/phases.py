"""The phases that name themselves: waiting for a DataLoader, saving and loading."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch.utils.data import dataloader

from stepwatch import _core
from stepwatch.hooks import wrap
from stepwatch.late_imports import when_imported
from stepwatch.marks import LOADING, SAVING, Phase


def install() -> None:
    waiting = Phase("data", _core.DATA_PHASE)
    _run_in(waiting, dataloader.DataLoader, "__iter__")
    _run_in(waiting, dataloader._BaseDataLoaderIter, "__next__")
    torch.save = _run_in(SAVING, torch.serialization, "save")
    torch.load = _run_in(LOADING, torch.serialization, "load")
    when_imported("torch.distributed.checkpoint", _install_in_dcp)


def _install_in_dcp(dcp: ModuleType) -> None:
    for name, phase in (("save", SAVING), ("async_save", SAVING), ("load", LOADING)):
        # The script may hold these functions already. Each is a decorator's wrapper, so replacing
        # what that calls reaches every holder.
        function = getattr(dcp, name)
        inner = getattr(function, "__wrapped__", None)
        for cell in getattr(function, "__closure__", None) or ():
            if inner is not None and cell.cell_contents is inner:
                _run_in(phase, cell, "cell_contents")
                break
        else:
            _run_in(phase, dcp, name)


def _run_in(phase: Phase, owner: object, name: str) -> Callable[..., Any]:
    @wrap(owner, name)
    def in_phase(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with phase:
            return original(*args, **kwargs)

    return in_phase
