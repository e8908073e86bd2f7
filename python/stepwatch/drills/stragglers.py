"""One rank is slow. Every rank's step takes equally long, since they wait for each other."""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Iterator

import torch.distributed as dist

import stepwatch
from stepwatch.drills.drill import drill
from stepwatch.drills.job import Job
from stepwatch.drills.work import collect_garbage, slow_loader

_KIND = "straggler"
_STEPS = 50
# It ends with its parent, even if that is killed.
_BUSY_LOOP = "import os, sys\nwhile os.getppid() == int(sys.argv[1]): pass"
_NICENESS = 5
_CPU_SECONDS = 0.008


def _train(job: Job, slow_rank: int, slowdown: float) -> None:
    model, optimizer = job.ddp()
    for _ in range(100):
        job.compute(1 + slowdown * job.suffers(slow_rank))
        model(job.ones(2, 16)).sum().backward()
        optimizer.step()


@drill(_KIND, [2], world_size=4, cause="compute")
def straggler_among_four(job: Job) -> None:
    _train(job, slow_rank=2, slowdown=0.1)


@drill(_KIND, [1], world_size=2, cause="compute")
def straggler_among_two(job: Job) -> None:
    _train(job, slow_rank=1, slowdown=0.2)


@drill(_KIND, [1], world_size=2, cause="compute", names_line=True)
def slow_phase(job: Job) -> None:
    for _ in job.steps(_STEPS):
        with stepwatch.phase("forward"):
            job.compute(0.8)
        extra = 0.4 * job.suffers(1)
        with stepwatch.phase("augment"):
            job.compute(0.2 + extra)
        dist.all_reduce(job.ones(4))


@drill(_KIND, [0], world_size=2, cause="data")
def slow_shard(job: Job) -> None:
    batches = slow_loader(job, 0.02 + 0.4 * job.suffers(0))
    for _ in job.steps(_STEPS):
        next(batches)
        job.compute()
        dist.all_reduce(job.ones(4))


@drill(_KIND, [1], world_size=2, cause="gc")
def heavy_garbage(job: Job) -> None:
    for _ in job.steps(_STEPS):
        job.compute()
        if job.suffers(1):
            collect_garbage(job, 0.4)
        dist.all_reduce(job.ones(4))


@contextlib.contextmanager
def _neighbour() -> Iterator[None]:
    """A busy process on this thread's only core. It outranks the thread, so one is enough."""
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    with subprocess.Popen([sys.executable, "-S", "-c", _BUSY_LOOP, str(os.getpid())]) as process:
        try:
            os.nice(_NICENESS)
            yield
        finally:
            process.kill()


@drill(_KIND, [1], world_size=2, cause="cpu", needs_gloo=True)
def busy_neighbour(job: Job) -> None:
    job.join()
    with _neighbour() if job.suffers(1) else contextlib.nullcontext():
        for _ in job.steps(_STEPS):
            job.compute(0.9)
            # A sleep needs no core, so this part is real work.
            done_at = time.thread_time() + _CPU_SECONDS
            while time.thread_time() < done_at:
                pass
            dist.all_reduce(job.ones(4))
