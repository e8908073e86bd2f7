"""Names the rank that made a distributed PyTorch job hang, crash or crawl."""

import os

from stepwatch.marks import phase, set_role, set_step, step
from stepwatch.options import Options
from stepwatch.report.model import Finding, Report, UnreadableRecord, read
from stepwatch.stragglers import find_stragglers

__all__ = [
    "Finding",
    "Report",
    "UnreadableRecord",
    "find_stragglers",
    "init",
    "phase",
    "read",
    "set_role",
    "set_step",
    "step",
]


def init(dir: str | os.PathLike[str] | None = None, **options: float | str | None) -> None:
    """Record this job, under any launcher. Call it on every rank.

    Takes the options of `stepwatch run` as keywords. It does nothing where `stepwatch run` or
    STEPWATCH_DIR has already started the recording.
    """
    resolved = Options.resolve({"dir": dir, **options})
    from stepwatch import rank  # imports torch, which the reader does without

    rank.arm(resolved)
