"""One rank is slow in each of torch's ways to split a model, and it delays others that are not.

The planted sleeps far outweigh torch's own work. Where cores are few, the healthy ranks contend for
them while the slow one sleeps, and that would hide a smaller fault.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from stepwatch.drills.drill import drill
from stepwatch.drills.job import Job
from stepwatch.drills.work import exchange

_KIND = "straggler"
_STEPS = 45
_WIDTH = 16


class _Work(nn.Module):  # type: ignore[misc]
    """Stands for the arithmetic of a real layer, in both passes."""

    def __init__(self, job: Job, forward_steps: float, backward_steps: float) -> None:
        super().__init__()
        self._job = job
        self._forward_steps = forward_steps
        self._backward_steps = backward_steps

    def forward(self, hidden: Any) -> Any:
        self._job.compute(self._forward_steps)
        hidden = hidden.clone()
        if hidden.requires_grad:
            hidden.register_hook(lambda _: self._job.compute(self._backward_steps))
        return hidden


def _blocks(job: Job, count: int, forward_steps: float, backward_steps: float) -> Any:
    """The amounts are those of all blocks together."""
    blocks = [
        nn.Sequential(
            nn.Linear(_WIDTH, _WIDTH, bias=False),
            _Work(job, forward_steps / count, backward_steps / count),
            nn.Linear(_WIDTH, _WIDTH, bias=False),
        )
        for _ in range(count)
    ]
    return nn.Sequential(*blocks).to(job.device)


def _mesh(job: Job, **sizes: int) -> Any:
    job.join()
    return dist.device_mesh.init_device_mesh(
        job.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes)
    )


def _shard(model: Any, mesh: Any) -> None:
    from torch.distributed.fsdp import fully_shard  # slow to import

    for module in (*model, model):
        fully_shard(module, mesh=mesh)


def _train(job: Job, model: Any) -> None:
    for _ in job.steps(_STEPS):
        model(job.ones(2, _WIDTH)).sum().backward()


@drill(_KIND, [1], world_size=2, cause="compute")
def slow_rank_in_ddp(job: Job) -> None:
    """Each weight has a bucket, whose all_reduce overlaps the rest of the slow backward pass."""
    job.join()
    model = _blocks(job, 3, 0.3, 0.7 + 0.5 * job.suffers(1))
    weight_mb = 4 * _WIDTH**2 / 2**20
    _train(job, nn.parallel.DistributedDataParallel(model, bucket_cap_mb=weight_mb))


@drill(_KIND, [0], world_size=2, cause="compute")
def slow_rank_in_fsdp(job: Job) -> None:
    pace = 1 + 2 * job.suffers(0)
    model = _blocks(job, 3, 0.2 * pace, 0.4 * pace)
    _shard(model, _mesh(job, dp=job.world_size))
    blocks = list(model)
    for index, block in enumerate(blocks):
        block.set_modules_to_forward_prefetch(blocks[index + 1 :])
        block.set_modules_to_backward_prefetch(blocks[:index][::-1])
    _train(job, model)


@drill(_KIND, [3], world_size=4, cause="compute")
def slow_rank_in_tp(job: Job) -> None:
    """It delays its tensor-parallel partner, which in turn is late for the other replica."""
    from torch.distributed.tensor import parallel  # slow to import

    mesh = _mesh(job, dp=2, tp=2)
    pace = 1 + 2.5 * job.suffers(3)
    model = _blocks(job, 1, 0.2 * pace, 0.4 * pace)
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    parallel.parallelize_module(model[0], mesh["tp"], plan)
    _shard(model, mesh["dp"])
    _train(job, model)


@drill(_KIND, [1], world_size=4, cause="compute")
def slow_rank_in_pipeline(job: Job) -> None:
    """Two replicas of two even stages. The slow rank is the last stage of the first."""
    from torch.distributed import pipelining  # slow to import

    microbatches = 4
    mesh = _mesh(job, dp=2, pp=2)
    pace = 1 + 1.2 * job.suffers(1)
    model = _blocks(job, 1, 0.05 * pace, 0.1 * pace)
    place = mesh.get_local_rank("pp")
    stage = pipelining.PipelineStage(model, place, 2, job.device, group=mesh.get_group("pp"))
    schedule = pipelining.Schedule1F1B(stage, microbatches, loss_fn=nn.functional.mse_loss)
    batch = job.ones(microbatches, _WIDTH)
    for _ in job.steps(_STEPS):
        if stage.is_first:
            schedule.step(batch)
        else:
            schedule.step(target=batch)
        gradients = torch.cat([weight.grad for weight in model.parameters()])
        dist.all_reduce(gradients, group=mesh.get_group("dp"))


@drill(_KIND, [2], world_size=4, cause="compute")
def slow_rank_among_experts(job: Job) -> None:
    """Every expert gets as many tokens, so the slow one has no excuse."""
    mesh = _mesh(job, dp=2, ep=2)
    pace = 0.7 + job.suffers(2)
    counts = [8, 8]
    for _ in job.steps(_STEPS):
        tokens = job.ones(sum(counts), _WIDTH)
        for steps_of_pass in (0.3, 0.7):
            for _direction in ("to the experts", "back"):
                job.compute(pace * steps_of_pass / 2)
                tokens = exchange(tokens, counts, counts, mesh.get_group("ep"))
        dist.all_reduce(job.ones(_WIDTH, _WIDTH), group=mesh.get_group("dp"))  # the experts'
        dist.all_reduce(job.ones(_WIDTH, _WIDTH))  # the shared layers'
