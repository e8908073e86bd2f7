"""Gives losses in every form, then trains until a bad batch on rank 1 turns the model NaN."""

import gc
import math
import warnings
import weakref
from collections import OrderedDict, namedtuple
from types import SimpleNamespace

import own_ring
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.utils.data import DataLoader

import stepwatch

stepwatch.set_workload(tokens=1000, peak_flops=5e12)
dist.init_process_group("gloo")
rank = dist.get_rank()
mesh = dist.init_device_mesh("cpu", (2,))


def appended_by(action):
    before = len(own_ring.events())
    action()
    return own_ring.events()[before:]


def losses_in(events):
    return [event.loss for event in events if event.kind == own_ring.Kind.LOSS]


def check_inferred_steps():
    """One rank gives its loss before the optimizer's step, and the other after."""
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    for _ in range(3):
        for action in (lambda: stepwatch.record_loss(1), optimizer.step)[:: 1 - 2 * rank]:
            action()
    steps = [event.value for event in own_ring.events() if event.kind == own_ring.Kind.LOSS]
    assert steps == [0, 1, 2]


def check_forms():
    one = torch.ones((), requires_grad=True) * 1
    pair = namedtuple("Pair", ["accuracy", "loss"])
    reduced = functional.all_reduce(torch.tensor(0.5), "sum", mesh)
    reduced.trigger_wait()
    pending = functional.all_reduce(torch.tensor(0.5), "sum", mesh)
    losses = [
        1.0,
        one,
        torch.ones(1, 1, dtype=torch.bfloat16),
        (one, 2.0),
        pair(2.0, one),
        OrderedDict(accuracy=2.0, loss=one),
        SimpleNamespace(loss=1.0),
        reduced,
        DTensor.from_local(one, mesh, [Replicate()]),
        DTensor.from_local(one, mesh, [Partial()]),
    ]
    others = [
        None,
        1,
        "1.0",
        (),
        [1.0],
        ((1.0,),),
        {"nll": 1.0},
        SimpleNamespace(loss=None),
        torch.ones(2),
        torch.tensor(1),
        torch.ones((), device="meta"),
        pending,
        DTensor.from_local(one, mesh, [Partial("max")]),
        DTensor.from_local(torch.ones(1), mesh, [Shard(0)]),
    ]
    for results, expected in ((losses, [1]), (others, [])):
        for result in results:
            with warnings.catch_warnings(record=True) as warned:
                events = appended_by(stepwatch.step(lambda: result))  # noqa: B023
            assert losses_in(events) == expected, type(result)
            assert not any(event.op for event in events), "a collective"
            assert not warned
    pending.wait()
    assert weakref.ref(stepwatch.step(lambda: one * 1)())() is None


def check_compiled():
    graphs = []

    def keep(graph, inputs):
        graphs.append(graph)
        return graph

    def doubled(tensor):
        stepwatch.record_loss(tensor)
        stepwatch.set_workload(tokens=1000)
        return stepwatch.step(torch.mul)(tensor, 2)

    half = torch.tensor(0.5)
    inside = stepwatch.step(torch.compile(doubled, fullgraph=True, backend=keep))
    assert losses_in(appended_by(lambda: inside(half))) == [1]
    around = torch.compile(stepwatch.step(lambda tensor: tensor + 0.5), backend=keep)
    assert losses_in(appended_by(lambda: around(half))) == [1]
    assert len(graphs) == 2


def check_collections():
    full = []
    gc.callbacks.append(lambda phase, info: info["generation"] == 2 and full.append(phase))
    collected = []
    for _ in range(20):
        with stepwatch.step():
            survivors = [[] for _ in range(50_000)]
        collected.append(bool(full))
        full.clear()
    del survivors
    assert sum(collected) == 2
    print(f"collected after {collected}\n", end="", flush=True)
    in_worker = DataLoader([0], num_workers=1, collate_fn=lambda _: gc.get_threshold())
    assert list(in_worker) == [usual_thresholds]


def train():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    checkpoints = stepwatch.Checkpointer("checkpoints", keep=1)

    @stepwatch.step
    def train_step(batch):
        loss = model(batch).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    stepwatch.set_step(100)
    for step in range(100, 121):
        train_step(torch.full((4,), math.nan if (step, rank) == (108, 1) else 1.0))
        if step % 5 == 0:
            checkpoints.save(step, {"model": model})
    assert checkpoints.load({"model": model}, step=105) == 105
    assert model.module.weight.isfinite().all()


usual_thresholds = gc.get_threshold()
check_inferred_steps()
check_forms()
check_compiled()
check_collections()
train()
# More calls than the ring has room for notes.
for _ in range(100_000):
    stepwatch.set_workload(flops=7e9)
dist.destroy_process_group()
