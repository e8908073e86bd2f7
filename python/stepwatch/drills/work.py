"""Kinds of work that several drills do. Amounts are in steps, as for Job.compute."""

import gc
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset

from stepwatch.drills.job import Job

_MICROBATCHES = 6
_MICROBATCH_STEPS = 0.06


def slow_loader(job: Job, steps: float) -> Any:
    """An iterator whose every batch takes that long."""

    class Samples(Dataset):  # type: ignore[misc]
        def __len__(self) -> int:
            return 1000

        def __getitem__(self, index: int) -> int:
            job.compute(steps)
            return index

    return iter(DataLoader(Samples()))


def collect_garbage(job: Job, steps: float) -> None:
    """A real collection, which a finaliser draws out."""

    class Cycle:
        def __init__(self) -> None:
            self.itself = self

        def __del__(self) -> None:
            job.compute(steps)

    Cycle()
    gc.collect(0)


def run_pipeline(job: Job, load: float) -> None:
    """One step with a stage on each rank: all microbatches forward, then all backward."""
    for direction in (1, -1):
        for _ in range(_MICROBATCHES):
            if 0 <= job.rank - direction < job.world_size:
                dist.recv(job.ones(4), src=job.rank - direction)
            job.compute(load * _MICROBATCH_STEPS)
            if 0 <= job.rank + direction < job.world_size:
                dist.send(job.ones(4), dst=job.rank + direction)
    dist.all_reduce(job.ones(4))


def exchange(tokens: Any, sent: list[int], received: list[int], group: Any = None) -> Any:
    """Sends rows to each member of the group, and returns the rows that they sent here."""
    result = torch.empty(sum(received), *tokens.shape[1:], device=tokens.device)
    dist.all_to_all_single(result, tokens, received, sent, group=group)
    return result
