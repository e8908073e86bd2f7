"""Ranks disagree on what to run."""

from typing import Any

import torch
import torch.distributed as dist

from stepwatch.drills.drill import drill
from stepwatch.drills.job import Job

_KIND = "collective_mismatch"
_TOO_LARGE_TO_BUFFER = 1 << 24  # NCCL completes a small send with no receiver


@drill(_KIND, [1], names_line=True)
def extra_collective(job: Job) -> None:
    """It pairs with the others' next one, so nothing goes wrong until they finish."""
    for _ in job.steps():
        job.compute()
        if job.is_due(1):
            job.plant()
            dist.all_reduce(job.ones(4))
        dist.all_reduce(job.ones(4))


@drill(_KIND, [0], world_size=2)
def skipped_collective(job: Job) -> None:
    """The culprit finishes cleanly, and there is no majority."""
    for _ in job.steps():
        job.compute()
        if job.is_due(0):
            job.plant()
        else:
            dist.all_reduce(job.ones(4))
        dist.all_reduce(job.ones(4))


@drill(_KIND, [2], names_line=True)
def reordered_collectives(job: Job) -> None:
    for _ in job.steps():
        job.compute()
        if job.is_due(2):
            job.plant()
            dist.broadcast(job.ones(4), src=0)
            dist.all_reduce(job.ones(4))
        else:
            dist.all_reduce(job.ones(4))
            dist.broadcast(job.ones(4), src=0)


@drill(_KIND, [1], names_line=True, cause="order")
def silent_swap(job: Job) -> None:
    """The two are of one size, so each pairs with the other and nothing hangs."""

    def sum_losses() -> None:
        dist.all_reduce(job.ones(4))

    def sum_tokens() -> None:
        if is_swapped:
            job.plant()
        dist.all_reduce(job.ones(4))

    for _ in job.steps(40):
        job.compute(0.4)
        is_swapped = job.rank == 1 and job.step >= 30
        for run in (sum_tokens, sum_losses) if is_swapped else (sum_losses, sum_tokens):
            run()


@drill(_KIND, [1], may_finish_on=["nccl"])
def wrong_shape(job: Job) -> None:
    """On Gloo an innocent rank aborts first. NCCL may hang, or finish with corrupt sums."""
    for _ in job.steps():
        job.compute()
        size = 1 << 16
        if job.is_due(1):
            job.plant()
            size *= 4
        dist.all_reduce(job.ones(size))


@drill(_KIND, [1])
def uneven_inputs(job: Job) -> None:
    model, optimizer = job.ddp()
    for _ in range(6 if job.rank == 1 else 10):
        job.compute()
        model(job.ones(2, 16)).sum().backward()
        optimizer.step()
    if job.rank == 1:
        job.plant()


@drill(_KIND, [2])
def skipped_backward(job: Job) -> None:
    model, optimizer = job.ddp()
    for job.step in range(10):
        job.compute()
        loss = model(job.ones(2, 16)).sum()
        if job.is_due(2):
            job.plant()
            continue
        loss.backward()
        optimizer.step()
    dist.barrier()


def _sharded_layers(job: Job) -> list[Any]:
    from torch.distributed.fsdp import fully_shard  # slow to import

    job.join()
    mesh = dist.device_mesh.init_device_mesh(job.device.type, (job.world_size,))
    layers = [torch.nn.Linear(16, width).to(job.device) for width in (16, 16, 32)]
    for layer in layers:
        fully_shard(layer, mesh=mesh)
    return layers


@drill(_KIND, [1], world_size=2)
def fsdp_branch(job: Job) -> None:
    first, optional, last = _sharded_layers(job)
    for _ in job.steps():
        job.compute()
        hidden = first(job.ones(2, 16))
        if job.is_due(1):
            job.plant()
            hidden = optional(hidden)
        last(hidden).sum().backward()


@drill(_KIND, [0], world_size=2, names_line=True)
def fsdp_full_save(job: Job) -> None:
    first, _, last = _sharded_layers(job)
    for _ in job.steps():
        job.compute()
        last(first(job.ones(2, 16))).sum().backward()
        if job.is_due(0):
            job.plant()
            full = [parameter.full_tensor() for parameter in last.parameters()]
            torch.save(full, job.scratch / "model.pt")


@drill(_KIND, [0], world_size=2)
def missing_send(job: Job) -> None:
    for _ in job.steps():
        job.compute()
        if job.is_due(0):
            job.plant()
        elif job.rank == 0:
            dist.send(job.ones(4), dst=1)
        else:
            dist.recv(job.ones(4), src=0)
        dist.all_reduce(job.ones(4))


@drill(_KIND, [0, 1], world_size=2, names_line=True)
def both_send_first(job: Job) -> None:
    message = job.ones(_TOO_LARGE_TO_BUFFER)
    for _ in job.steps():
        job.compute()
        if job.is_due(0, 1):
            job.plant()
            dist.send(message, dst=1 - job.rank)
            dist.recv(message, src=1 - job.rank)
        dist.all_reduce(job.ones(4))
