"""One rank is slow. Every rank's step takes equally long, since they wait for each other."""

from stepwatch.drills.drill import drill
from stepwatch.drills.job import Job


def _train(job: Job, slow_rank: int, slowdown: float) -> None:
    model, optimizer = job.ddp()
    if job.rank == slow_rank:
        job.plant()
    for _ in range(100):
        job.compute(1 + slowdown * (job.rank == slow_rank))
        model(job.ones(2, 16)).sum().backward()
        optimizer.step()


@drill("straggler", [2], world_size=4)
def straggler_among_four(job: Job) -> None:
    _train(job, slow_rank=2, slowdown=0.1)


@drill("straggler", [1], world_size=2)
def straggler_among_two(job: Job) -> None:
    _train(job, slow_rank=1, slowdown=0.2)
