"""Trains on NCCL in the ways that device timing could disturb, and prints what must not change."""

import gc
import json
import os
import sys
import time
from collections import Counter
from pathlib import Path

import own_ring
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import stepwatch
from stepwatch.drills.job import Job

job = Job(Path.cwd(), sys.argv[1], 0)
on_gpu = job.device.type == "cuda"
job.join()
torch.manual_seed(0)
tensor = job.ones(1024)
peer = 1 - job.rank


def layers():
    return torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(4))).to(job.device)


def train(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    losses = []
    for _ in range(20):
        with stepwatch.step():
            loss = model(job.ones(64, 1024) * (1 + job.rank)).square().mean()
            loss.backward()
            optimizer.step()
            stepwatch.record_loss(loss)
            losses.append(loss.detach())
    return [loss.item().hex() for loss in losses]


def let_watchdog_release_tensors():
    """It holds an operation's tensors until it sees the end, and looks every 100 ms."""
    torch.cuda.synchronize()
    time.sleep(1)


def peak_bytes():
    """Over DDP and FSDP the peak depends on the watchdog's pace, with or without stepwatch."""
    let_watchdog_release_tensors()
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for is_async in (False, True, False, True):
        with stepwatch.step():
            work = dist.all_reduce(job.ones(1 << 22), async_op=is_async)
            if is_async:
                work.wait()
            del work
        let_watchdog_release_tensors()
    return torch.cuda.max_memory_allocated() - before


ddp_group = job.new_group([0, 1], "ddp")
results = {
    "ddp": train(torch.nn.parallel.DistributedDataParallel(layers(), process_group=ddp_group))
}

sharded = layers()
mesh = dist.DeviceMesh.from_group(job.new_group([0, 1], "fsdp"), job.device.type)
for module in (*sharded, sharded):
    fully_shard(module, mesh=mesh)
results["fsdp"] = train(sharded)

messages = job.new_group([0, 1], "messages")
dist.all_reduce(tensor, group=messages)
batch = [dist.P2POp(op, job.ones(8), peer, messages) for op in (dist.isend, dist.irecv)]
for work in dist.batch_isend_irecv(batch):
    work.wait()

if on_gpu:
    results["peak_bytes"] = peak_bytes()
    # With steps in flight, the poller queries events all through the capture.
    torch.cuda.set_sync_debug_mode("error")
    for _ in range(5):
        with stepwatch.step():
            torch.cuda._sleep(10**8)
            stepwatch.record_loss(tensor[0])
    torch.cuda.set_sync_debug_mode("default")
    side = torch.cuda.Stream()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(side):
        graph.capture_begin()
        stepwatch.record_loss(tensor[0])
        for _ in range(20_000):
            tensor.mul_(1)
        graph.capture_end()
    graph.replay()
    torch.cuda.synchronize()
    results["contexts"] = [
        torch._C._cuda_hasPrimaryContext(i) for i in range(torch.cuda.device_count())
    ]

os.write(1, f"results {job.rank} {json.dumps(results)}\n".encode())
if stepwatch.marks.state.recording:
    time.sleep(1)  # for the poller
    events = own_ring.events()
    seen = {
        "losses": [event.loss.hex() for event in events if event.kind == own_ring.Kind.LOSS],
        "timed": Counter(event.kind for event in events if event.value > 0),
    }
    os.write(1, f"events {job.rank} {json.dumps(seen)}\n".encode())
dist.destroy_process_group()
