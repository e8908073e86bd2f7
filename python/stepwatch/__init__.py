"""Names the rank that made a distributed PyTorch job hang, crash or crawl."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from stepwatch._core import CheckpointError
from stepwatch.live import findings
from stepwatch.marks import phase, record_loss, set_role, set_step, set_workload, step
from stepwatch.options import Options
from stepwatch.report.model import Finding, Report, UnreadableRecord, read
from stepwatch.stopping import should_stop
from stepwatch.stragglers import find_stragglers

if TYPE_CHECKING:
    from stepwatch.checkpoint.checkpointer import Checkpointer
    from stepwatch.checkpoint.dcp_api import async_save

# They import torch, which the reader does without.
_LAZY = {"Checkpointer": "checkpointer", "async_save": "dcp_api"}

__all__ = [
    "CheckpointError",
    "Checkpointer",
    "Finding",
    "Report",
    "UnreadableRecord",
    "async_save",
    "find_stragglers",
    "findings",
    "init",
    "phase",
    "read",
    "record_loss",
    "set_role",
    "set_step",
    "set_workload",
    "should_stop",
    "step",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'stepwatch' has no attribute {name!r}")
    return getattr(importlib.import_module(f"stepwatch.checkpoint.{_LAZY[name]}"), name)


def init(dir: str | os.PathLike[str] | None = None, **options: float | str | None) -> None:
    """Record this job, under any launcher. Call it on every rank.

    Takes the options of `stepwatch run` as keywords. It does nothing where `stepwatch run` or
    STEPWATCH_DIR has already started the recording.
    """
    resolved = Options.resolve({"dir": dir, **options})
    from stepwatch import rank  # imports torch, which the reader does without

    rank.arm(resolved)
