"""Work is uneven, and no machine is to blame. Without the fault, the same work is spread evenly."""

import random

import torch.distributed as dist

from stepwatch.drills.drill import drill
from stepwatch.drills.job import Job
from stepwatch.drills.work import collect_garbage, exchange, run_pipeline

_KIND = "imbalance"


@drill(_KIND, world_size=4, cause="stage", busiest=[2])
def unequal_stages(job: Job) -> None:
    """The two middle stages run the same operations, and one is far heavier."""
    for _ in job.steps(50):
        run_pipeline(job, job.share_of((0.8, 0.8, 1.6, 0.8)))


@drill(_KIND, cause="batches")
def uneven_lengths(job: Job) -> None:
    lengths = random.Random(0)  # the same on all ranks
    for _ in job.steps(60):
        job.compute(job.share_of([lengths.uniform(0.4, 1.6) for _ in range(job.world_size)]))
        dist.all_reduce(job.ones(4))


@drill(_KIND, cause="gc")
def rotating_collections(job: Job) -> None:
    """Without the fault, all ranks collect in the same step."""
    for step in job.steps(72):
        job.compute(0.9)
        if step % (3 * job.world_size) == (3 * job.rank if job.suffers() else 0):
            collect_garbage(job, 0.65)
        dist.all_reduce(job.ones(4))


@drill(_KIND, world_size=2, cause="occasional", busiest=[0])
def chores_on_rank_zero(job: Job) -> None:
    """Without the fault, the chore is off the training thread."""
    for step in job.steps(80):
        job.compute(0.7)
        if job.suffers(0) and step % 10 == 9:
            job.compute(3)
        dist.all_reduce(job.ones(4))


@drill(_KIND, cause="experts", busiest=[1])
def popular_expert(job: Job) -> None:
    sent = [30, 60, 30] if job.suffers() else [40, 40, 40]
    received = [sent[job.rank]] * job.world_size
    for _ in job.steps(50):
        job.compute(0.3)
        tokens = exchange(job.ones(sum(sent), 16), sent, received)
        job.compute(0.7 * len(tokens) / sum(sent))
        exchange(tokens, received, sent)
        dist.all_reduce(job.ones(4))
