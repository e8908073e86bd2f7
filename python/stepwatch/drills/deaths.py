"""A rank dies, or the job is stopped from outside."""

import ctypes
import os
import resource
import signal

import torch.distributed as dist

from stepwatch.drills.drill import drill
from stepwatch.drills.job import Job


@drill("rank_died", [1])
def sigkill(job: Job) -> None:
    for _ in job.steps():
        job.compute()
        if job.is_due(1):
            job.plant()
            os.kill(os.getpid(), signal.SIGKILL)
        dist.all_reduce(job.ones(4))


@drill("rank_died", [2], names_line=True)
def segfault(job: Job) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for _ in job.steps():
        job.compute()
        if job.is_due(2):
            job.plant()
            ctypes.memset(8, 0, 1)
        dist.all_reduce(job.ones(4))


@drill("rank_died", [1], names_line=True)
def exception(job: Job) -> None:
    """The clean-up fails the other ranks before the error itself surfaces."""
    try:
        for _ in job.steps():
            job.compute()
            if job.is_due(1):
                job.plant()
                raise ValueError("a bad sample")
            dist.all_reduce(job.ones(4))
    finally:
        dist.destroy_process_group()


@drill("rank_died", [1], world_size=2, names_line=True)
def exception_then_barrier(job: Job) -> None:
    """The clean-up hangs, so the error never surfaces at all."""
    try:
        for _ in job.steps():
            job.compute()
            if job.is_due(1):
                job.plant()
                raise ValueError("a bad sample")
            dist.all_reduce(job.ones(4))
    finally:
        dist.barrier()


@drill("preempted", world_size=2)
def preemption(job: Job) -> None:
    for _ in job.steps(1000):
        job.compute()
        if job.is_due(0):
            job.plant()
            os.kill(os.getppid(), signal.SIGTERM)
        dist.all_reduce(job.ones(4))
