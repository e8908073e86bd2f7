"""A rank stops on its own while others wait."""

import ctypes
import os
import signal
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from stepwatch.drills.drill import drill
from stepwatch.drills.job import FAULT_STEP, Job

_AN_HOUR = 3600


@drill("rank_stalled", [1], names_line=True, ended_by="--hang-timeout")
def sigstop(job: Job) -> None:
    for _ in job.steps():
        job.compute()
        if job.is_due(1):
            job.plant()
            signal.pthread_kill(threading.get_ident(), signal.SIGSTOP)
        dist.all_reduce(job.ones(4))


@drill("rank_stalled", [2], names_line=True, ended_by="--hang-timeout")
def blocked_read(job: Job) -> None:
    shard = job.pipe_that_stays_empty()
    for _ in job.steps():
        job.compute()
        if job.is_due(2):
            job.plant()
            shard.read_bytes()
        dist.all_reduce(job.ones(4))


@drill("rank_stalled", [0], world_size=2, names_line=True, ended_by="--hang-timeout")
def gil_held(job: Job) -> None:
    for _ in job.steps():
        job.compute()
        if job.is_due(0):
            job.plant()
            ctypes.PyDLL(None).sleep(_AN_HOUR)
        dist.all_reduce(job.ones(4))


class _Shards:
    def __init__(self, job: Job, bad_shard: Path) -> None:
        self._job = job
        self._bad_shard = bad_shard

    def __len__(self) -> int:
        return 12

    def __getitem__(self, index: int) -> int:
        if index == FAULT_STEP and self._job.rank == 1:
            self._job.plant()
            self._bad_shard.read_bytes()
        return index


@drill("rank_stalled", [1], world_size=2, names_line=True, ended_by="--hang-timeout")
def stuck_loader_worker(job: Job) -> None:
    shards = _Shards(job, job.pipe_that_stays_empty())
    batches = iter(DataLoader(shards, num_workers=2, multiprocessing_context="fork"))
    for _ in job.steps():
        next(batches)
        job.compute()
        dist.all_reduce(job.ones(4))


@drill("rank_stalled", [3], world_size=4, names_line=True, ended_by="--hang-timeout")
def second_group(job: Job) -> None:
    """Rank 0 waits only for rank 2, which is itself a victim."""
    job.join()
    tensor_groups = [job.new_group(ranks, "tp") for ranks in ([0, 1], [2, 3])]
    data_groups = [job.new_group(ranks, "dp") for ranks in ([0, 2], [1, 3])]
    for _ in job.steps():
        job.compute()
        if job.is_due(3):
            job.plant()
            time.sleep(_AN_HOUR)
        dist.all_reduce(job.ones(4), group=tensor_groups[job.rank // 2])
        dist.all_reduce(job.ones(4), group=data_groups[job.rank % 2])


@drill("rank_stalled", [1, 3], world_size=4, ended_by="--hang-timeout")
def two_culprits(job: Job) -> None:
    for _ in job.steps():
        job.compute()
        if job.is_due(1):
            job.plant()
            threading.Event().wait()
        if job.is_due(3):
            os.kill(os.getpid(), signal.SIGSTOP)
        dist.all_reduce(job.ones(4))


@drill("rendezvous_hang", [1], names_line=True, ended_by="--startup-timeout")
def never_joins(job: Job) -> None:
    if job.rank == 1:
        job.plant()
        time.sleep(_AN_HOUR)
    job.join()
    dist.barrier()


@drill("rank_stalled", [1], names_line=True)
def torch_timeout(job: Job) -> None:
    """The victims fail first, and the launcher then kills the culprit."""
    job.join()
    group = job.new_group(list(range(job.world_size)), "impatient", timeout_seconds=4)
    for _ in job.steps():
        job.compute()
        if job.is_due(1):
            job.plant()
            time.sleep(_AN_HOUR)
        dist.all_reduce(job.ones(4), group=group)


@drill("rank_stalled", [1], world_size=2, ended_by="--hang-timeout", needs_gpu=True)
def stuck_kernel(job: Job) -> None:
    """The culprit's host enqueues the collective like any other, and its GPU never gets there."""
    for _ in job.steps():
        job.compute()
        if job.is_due(1):
            job.plant()
            torch.cuda._sleep(10**12)
        dist.all_reduce(job.ones(4))
