"""The loss goes wrong."""

import math
from typing import Any

import torch.distributed as dist

import stepwatch
from stepwatch.drills.drill import drill
from stepwatch.drills.job import Job


@drill("numerics", [1], world_size=2, cause="nan")
def nan_loss(job: Job) -> None:
    @stepwatch.step
    def train_step() -> Any:
        job.compute(0.4)
        dist.all_reduce(job.ones(4))
        return job.ones() * (math.nan if job.suffers(1, since=20) else 1 / (1 + job.step))

    job.join()
    for job.step in range(30):
        train_step()
