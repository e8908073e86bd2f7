"""Drives the device path with the host two steps ahead, and prints the device's counters."""

import json
import sys

import fake_device
import torch
import torch.distributed as dist

import stepwatch

fake_device.load()
dist.init_process_group("fakeccl")
mixed = dist.new_group(backend="cpu:gloo,fake:fakeccl", group_desc="mixed")
peer = 1 - dist.get_rank()
tensor = torch.empty(4, device="fake")
markers = []
# A mixed group's backends need not agree on the order of their operations.
for operand in (tensor, torch.ones(1))[:: 1 - 2 * peer]:
    dist.all_reduce(operand, group=mixed)

for _ in range(int(sys.argv[1])):
    with stepwatch.step():
        fake_device.kernel(0.01)
        dist.all_reduce(tensor)
        dist.broadcast(tensor, src=0, async_op=True).wait()
        dist.all_reduce(tensor, async_op=True)
        for work in dist.batch_isend_irecv(
            [dist.P2POp(op, tensor, peer) for op in (dist.isend, dist.irecv)]
        ):
            work.wait()
    markers.append(fake_device.marker())
    if len(markers) > 2:
        markers[-3].synchronize()

if hasattr(torch.Stream, "is_capturing"):
    with fake_device.capture(), stepwatch.step():
        dist.all_reduce(tensor)
dist.barrier()
fake_device.synchronize()
print(f"counters {json.dumps(fake_device.counters())}\n", end="", flush=True)
