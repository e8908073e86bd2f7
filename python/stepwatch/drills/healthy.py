"""Healthy jobs that look like trouble. They must run to their end and leave no finding."""

import time

import torch
import torch.distributed as dist

from stepwatch.drills.drill import drill
from stepwatch.drills.job import Job
from stepwatch.drills.work import run_pipeline


@drill(world_size=2)
def slow_first_step(job: Job) -> None:
    for step in job.steps(30):
        if step == 0:
            time.sleep(job.pause_seconds / (1 + 3 * job.rank))
        job.compute()
        dist.all_reduce(job.ones(4))


@drill(world_size=2)
def long_evaluation(job: Job) -> None:
    for _ in job.steps(30):
        job.compute()
        dist.all_reduce(job.ones(4))
        if job.is_due(0):
            time.sleep(job.pause_seconds)
        dist.barrier()


class _SlowStorage:
    """Trickles each large write out over `seconds`."""

    def __init__(self, job: Job) -> None:
        self._file = (job.scratch / "model.pt").open("wb", buffering=0)
        self._seconds = job.pause_seconds

    def write(self, data: memoryview) -> None:
        pieces = range(0, len(data), 1 << 16)
        for start in pieces:
            self._file.write(data[start : start + pieces.step])
            time.sleep(self._seconds / len(pieces) if len(pieces) > 1 else 0)

    def flush(self) -> None:
        pass


@drill(world_size=2, ended_by="--hang-timeout")
def blocking_save(job: Job) -> None:
    """It outlasts even --hang-timeout, because its bytes flow."""
    for _ in job.steps(30):
        job.compute()
        if job.is_due(0):
            torch.save(torch.ones(1 << 20), _SlowStorage(job))
        dist.all_reduce(job.ones(4))


@drill(world_size=4)
def even_stages(job: Job) -> None:
    """Each stage waits for others for much of the step, as in any pipeline."""
    for _ in job.steps(50):
        run_pipeline(job, load=1)


@drill(world_size=2)
def reinitialised_groups(job: Job) -> None:
    """Names and sequence numbers start again, and one rank is late for the second start."""
    for generation in range(2):
        store = dist.FileStore(str(job.scratch / f"store-{generation}"), job.world_size)
        job.join(store=store, rank=job.rank, world_size=job.world_size)
        for _ in job.steps(15):
            job.compute()
            dist.all_reduce(job.ones(4 + generation))
        dist.destroy_process_group()
        if generation == 0 and job.rank == 1:
            time.sleep(job.pause_seconds)


@drill(world_size=2)
def legal_differences(job: Job) -> None:
    """Other call sites, uneven sizes and DDP's join(), with a pause to have them all judged."""
    model, optimizer = job.ddp()
    with model.join():
        for _ in range(4 + 3 * job.rank):
            model(job.ones(2, 16)).sum().backward()
            optimizer.step()
    for _ in job.steps():
        if job.rank == 0:
            dist.broadcast(job.ones(4), src=0)
        else:
            dist.broadcast(job.ones(2, 2), src=0)
        if job.is_due(1):
            time.sleep(job.pause_seconds)
        sizes = [job.rank + 1] * 2
        dist.all_to_all_single(job.ones(3), job.ones(sum(sizes)), [1, 2], sizes)


@drill(world_size=2)
def legal_changes_of_order(job: Job) -> None:
    """A call from another line now and then, and roots that change places on all ranks."""
    for step in job.steps(60):
        job.compute(0.4)
        for root in (0, 1) if step < 15 else (1, 0):
            if job.rank == root:
                dist.broadcast(job.ones(4), src=root)
            else:
                dist.broadcast(job.ones(2, 2), src=root)
        if job.rank == 0 and step % 20 == 0:
            print(f"step {step}")
            dist.barrier()
        else:
            dist.barrier()
