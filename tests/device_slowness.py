"""Drills of speed on the fake device, in which most waiting is invisible to the host."""

import time

import fake_device
import torch.distributed as dist
from device_drills import FakeJob
from torch.utils.data import DataLoader, IterableDataset

import stepwatch
from stepwatch.drills.drill import Drill
from stepwatch.drills.job import STEP_SECONDS
from stepwatch.hooks import devices

LAYERS = 16


class ShardedModel:
    """FSDP2's control flow: collectives on side streams, a layer ahead, waited for by event."""

    def __init__(self, job, layers=LAYERS):
        self._layers = layers
        self._shard, self._whole = job.ones(4), job.ones(4 * job.world_size)
        self._gathering, self._reducing = fake_device.Stream(), fake_device.Stream()

    def train(self, layer_steps, compute):
        """One step. `compute` enqueues a kernel that lasts so many of a drill's usual steps."""
        main = fake_device.current_stream()
        self._gathering.wait_stream(main)
        gathered = self._gather()
        for layer in range(self._layers):
            main.wait_event(gathered)
            if layer + 1 < self._layers:
                self._gathering.wait_stream(main)  # for the buffer of the layer before
                gathered = self._gather()
            compute(layer_steps)
        self._reducing.wait_stream(main)
        with fake_device.stream(self._reducing):
            dist.reduce_scatter_tensor(self._shard, self._whole)
        main.wait_stream(self._reducing)

    def _gather(self):
        with fake_device.stream(self._gathering):
            dist.all_gather_into_tensor(self._whole, self._shard)
        return self._gathering.record_event()


class SlowSamples(IterableDataset):
    def __init__(self, seconds):
        self._seconds = seconds

    def __iter__(self):
        while True:
            time.sleep(self._seconds)
            yield 0


def _kernel(steps):
    fake_device.kernel(steps * STEP_SECONDS)


def _joined(job):
    job = FakeJob(job)
    devices.mark_waits_of(fake_device.Stream)
    job.join()
    return job


def slow_device_under_fsdp(job):
    job = _joined(job)
    model = ShardedModel(job)
    job.plant()
    for _ in range(100):
        with stepwatch.step():
            job.compute(0)  # keeps the host at most two steps ahead
            model.train((1.2 if job.rank == 1 else 1) * 2 / LAYERS, _kernel)
    fake_device.synchronize()


def loader_wait_behind_kernels(job):
    """Each step begins on an idle device, which has work to do all through the wait."""
    job = _joined(job)
    batches = iter(DataLoader(SlowSamples(STEP_SECONDS / 2)))
    for _ in range(80):
        with stepwatch.step():
            _kernel(1)
            next(batches)
            _kernel(0.2)
            dist.all_reduce(job.ones(4))
        fake_device.synchronize()


SLOWNESS_DRILLS = [
    Drill(slow_device_under_fsdp, "straggler", [1], world_size=2),
    Drill(loader_wait_behind_kernels, world_size=2),
]
# A drill's ranks look it up under its body's name.
globals().update({drill.body.__name__: drill for drill in SLOWNESS_DRILLS})
