"""Communicates in every way that must be recorded; each way gets a group named after it."""

import gc
import sys

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch._subclasses import FakeTensorMode
from torch.distributed import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed import fake_pg  # noqa: F401 (registers "fake")

import stepwatch

dist.init_process_group("gloo")
rank, peer = dist.get_rank(), 1 - dist.get_rank()


def group(name):
    return dist.new_group([0, 1], group_desc=name)


stepwatch.set_step(700)
plain = group("plain")
half = torch.ones(3, dtype=torch.float16)
dist.all_reduce(half, group=plain)  # the first plain call
dist.broadcast(torch.ones(5, dtype=torch.int64), src=1, group=plain)
dist.all_gather([torch.ones(2), torch.ones(2)], torch.ones(2), group=plain)
dist.reduce_scatter_tensor(torch.ones(2), torch.ones(4), group=plain)
dist.all_to_all_single(torch.ones(4), torch.ones(4), group=plain, async_op=True).wait()
dist.reduce(torch.ones(1), dst=0, group=plain)
dist.gather(torch.ones(2), [torch.ones(2), torch.ones(2)] if rank == 0 else None, group=plain)
dist.scatter(torch.ones(2), [torch.ones(2), torch.ones(2)] if rank == 0 else None, group=plain)
dist.barrier(plain)
dist.monitored_barrier(plain)
with torch.inference_mode():
    dist.all_reduce(torch.ones(1), group=plain)
with FakeTensorMode():
    dist.all_reduce(torch.ones(99), group=plain)
if rank == 0:
    try:
        dist.broadcast(torch.ones(1), group_src=9, group=plain)
    except (RuntimeError, ValueError):
        print("refused")
dist.all_reduce(torch.eye(2).to_sparse(), group=plain)

dist.all_reduce(torch.ones(1), group=dist.new_group(backend="fake"))
try:
    raise KeyError("logged, and no cause of death")
except KeyError:
    sys.excepthook(*sys.exc_info())

messages = group("messages")
exchange = [dist.P2POp(op, torch.ones(6), peer, messages) for op in (dist.isend, dist.irecv)]
for work in dist.batch_isend_irecv(exchange):
    work.wait()
if rank == 0:
    assert dist.recv(torch.ones(1), group=messages, tag=4) == 1
else:
    dist.send(torch.ones(1), dst=0, group=messages, tag=4)

ddp = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4), process_group=group("ddp"))
ddp(torch.ones(2, 4)).sum().backward()  # the DDP backward pass

sharded = torch.nn.Linear(4, 4)
fully_shard(sharded, mesh=DeviceMesh.from_group(group("fsdp"), "cpu"))
sharded(torch.ones(2, 4)).sum().backward()

mesh = DeviceMesh.from_group(group("dtensor"), "cpu")
assert DTensor.from_local(torch.ones(2), mesh, [Shard(0)]).full_tensor().sum() == 4

stage = PipelineStage(torch.nn.Linear(4, 4), rank, 2, torch.device("cpu"), group=group("pipeline"))
schedule = ScheduleGPipe(stage, 2, loss_fn=lambda output, target: (output - target).sum())
schedule.step(torch.ones(4, 4)) if rank == 0 else schedule.step(target=torch.ones(4, 4))

compiled_group = group("compiled")


@torch.compile(fullgraph=True, backend=sys.argv[1])
def compiled(x):
    return functional.all_reduce(x + 1, "sum", compiled_group) * 2


for _ in range(3):
    assert compiled(torch.ones(2)).tolist() == [8, 8]

# Five steps, each of three micro-batches and two optimizers.
models = [torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)]
optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in models]
for index, batch in enumerate(torch.utils.data.DataLoader(torch.ones(15, 4))):
    sum(model(batch).sum() for model in models).backward()
    if index % 3 == 2:
        gc.collect()
        for optimizer in optimizers:
            optimizer.step()
dist.destroy_process_group()
