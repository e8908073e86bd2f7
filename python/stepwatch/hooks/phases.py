"""The phases that name themselves: waiting for a DataLoader, and saving."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import dataloader

from stepwatch import _core
from stepwatch.hooks import wrap
from stepwatch.marks import Phase


def install() -> None:
    loading = Phase("data", _core.DATA_PHASE)
    _run_in(loading, dataloader.DataLoader, "__iter__")
    _run_in(loading, dataloader._BaseDataLoaderIter, "__next__")
    _run_in(Phase("checkpoint", _core.CHECKPOINT_PHASE), torch.serialization, "save")
    torch.save = torch.serialization.save


def _run_in(phase: Phase, owner: object, name: str) -> None:
    @wrap(owner, name)
    def in_phase(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with phase:
            return original(*args, **kwargs)
