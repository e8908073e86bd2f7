"""All ranks are slow together."""

import contextlib
import os
import socket
from pathlib import Path

import torch.distributed as dist

from stepwatch.drills.drill import drill
from stepwatch.drills.job import Job
from stepwatch.drills.work import slow_loader

_CHANGE_STEP = 35
_SO_MAX_PACING_RATE = 47
_GRADIENT_BYTES = 2 << 20  # which is also what each of two ranks sends in an all_reduce


@drill("slowdown", world_size=2, cause="compute")
def all_ranks_slow_down(job: Job) -> None:
    """Its steps are long, so that a tenth of one is more than a busy machine adds."""
    for _ in job.steps(2 * _CHANGE_STEP):
        job.compute(3 + 0.3 * job.suffers(since=_CHANGE_STEP))
        dist.all_reduce(job.ones(4))


@drill("slowdown", world_size=2, cause="data")
def starved_by_the_loader(job: Job) -> None:
    batches = slow_loader(job, 0.02 + 0.4 * job.suffers())
    for _ in job.steps(50):
        next(batches)
        job.compute()
        dist.all_reduce(job.ones(4))


@drill("slowdown", world_size=2, cause="spikes")
def pauses_on_all_ranks(job: Job) -> None:
    for step in job.steps(72):
        job.compute(0.8)
        if job.suffers() and step in (6, 14, 19, 31, 35, 46, 59, 66):
            job.compute(3)
        dist.all_reduce(job.ones(4))


def _limit_link(transfer_seconds: float) -> None:
    """Has the kernel pace this rank's own TCP connections, which needs no privilege.

    The transfer itself is then slow, and equally so on any machine.
    """
    rate = int(_GRADIENT_BYTES / transfer_seconds)
    for entry in list(Path("/proc/self/fd").iterdir()):
        with contextlib.suppress(FileNotFoundError):
            if str(entry.readlink()).startswith("socket:"):
                with socket.socket(fileno=os.dup(int(entry.name))) as connection:
                    connection.setsockopt(socket.SOL_SOCKET, _SO_MAX_PACING_RATE, rate)


@drill("comm_bound", world_size=2, cause="exposed", needs_gloo=True)
def slow_link(job: Job) -> None:
    """Without the fault, the transfer overlaps the computation."""
    job.join()
    _limit_link(0.028)
    gradients = job.ones(_GRADIENT_BYTES // 4)
    for _ in job.steps(50):
        transfer = dist.all_reduce(gradients, async_op=not job.suffers())
        job.compute(0.9)
        if transfer is not None:
            transfer.wait()


@drill("comm_bound", world_size=2, cause="fall", needs_gloo=True)
def link_slows_down(job: Job) -> None:
    gradients = job.ones(_GRADIENT_BYTES // 4)
    for step in job.steps(2 * _CHANGE_STEP + 5):
        if step == _CHANGE_STEP and job.suffers():
            _limit_link(0.016)
        job.compute(0.9)
        dist.all_reduce(gradients)
