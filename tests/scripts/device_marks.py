"""Checks, on the fake device, the marks of points, of streams' waits and of losses."""

import gc
import math
import threading
import weakref
from pathlib import Path

import fake_device
import own_ring
import torch
import torch.distributed as dist
from device_drills import FakeJob
from device_slowness import ShardedModel
from jobs import wait_until
from own_ring import Kind
from torch.utils.data import DataLoader

import stepwatch
from stepwatch.drills.job import Job
from stepwatch.hooks import devices

MARKS = (Kind.POINT_REACHED, Kind.STREAM_WAIT_BEGAN, Kind.STREAM_WAIT_ENDED)

job = FakeJob(Job(Path.cwd(), "fakeccl", 0))
devices.mark_waits_of(fake_device.Stream)
devices.name_models("fake")
job.join()
weight = torch.zeros(1, requires_grad=True)
batches = iter(DataLoader(range(1000)))
gc.disable()


def events_of_step(body):
    """Those of the step, once the device has done it."""
    before = len(own_ring.events())
    with stepwatch.step():
        dist.all_reduce(job.ones(4))
        body()

    def if_reached():
        events = own_ring.events()[before:]
        return any(event.kind == Kind.STEP_REACHED for event in events) and events

    return wait_until(if_reached, "the device")


def of_kind(events, *kinds):
    return [event for event in events if event.kind in kinds]


def pause_in_every_way():
    next(batches)
    with stepwatch.phase("augment"):
        gc.collect()
    gc.collect(1)
    weight.sum().backward()


def wait_for_a_side_stream():
    fake_device.current_stream().wait_stream(fake_device.Stream())


def check_points():
    events = events_of_step(lambda: (fake_device.kernel(0.05), pause_in_every_way()))
    data, user = of_kind(events, Kind.PHASE_BEGAN)
    _, user_end = of_kind(events, Kind.PHASE_ENDED)
    (collection,) = of_kind(events, Kind.GC_BEGAN)
    points = of_kind(events, *MARKS)
    assert [point.seq for point in points] == [data.id, user.id, collection.id, user_end.id, 0]
    assert {(point.kind, point.group) for point in points} == {(Kind.POINT_REACHED, 0)}
    assert points[0].value >= data.time_ns
    full, *young = of_kind(events, Kind.GC_PAUSE)
    assert full.seq == collection.id
    assert all(pause.seq == 0 for pause in young)


def check_that_only_the_steps_own_stream_and_thread_are_marked():
    def elsewhere():
        with fake_device.side_stream():
            pause_in_every_way()
        thread = threading.Thread(target=pause_in_every_way)
        thread.start()
        thread.join()
        if hasattr(torch.Stream, "is_capturing"):
            with fake_device.capture():
                pause_in_every_way()
        wait_for_a_side_stream()  # on which no collective has run

    events = events_of_step(elsewhere)
    assert of_kind(events, *MARKS, Kind.GC_BEGAN) == []
    assert {pause.seq for pause in of_kind(events, Kind.GC_PAUSE)} == {0}


def check_stream_waits():
    model = ShardedModel(job, layers=3)
    waits = of_kind(events_of_step(lambda: model.train(0.001, fake_device.kernel)), *MARKS)
    assert [wait.kind for wait in waits] == [Kind.STREAM_WAIT_BEGAN, Kind.STREAM_WAIT_ENDED] * 4
    assert all(wait.value > 0 and wait.seq == wait.group == 0 for wait in waits)
    assert len(of_kind(events_of_step(wait_for_a_side_stream), *MARKS)) == 2
    assert of_kind(events_of_step(wait_for_a_side_stream), *MARKS) == []


def check_that_ranks_time_the_same_steps():
    def uneven():
        for _ in range(100 if job.rank == 0 else 1):
            next(batches)

    for _ in range(3):
        assert of_kind(events_of_step(uneven), *MARKS)

    model = ShardedModel(job, layers=40)

    def busy():
        model.train(0, fake_device.kernel)
        weight.sum().backward()

    counts = [len(of_kind(events_of_step(busy), *MARKS)) for _ in range(8)]
    assert set(counts) == {0, 2 * 41 + 1}
    print(f"marks in busy steps: {counts}\n", end="", flush=True)


def on_device(value, dtype=torch.float32, shape=()):
    tensor = torch.empty(shape, dtype=dtype, device="fake")
    return tensor.copy_(torch.full(shape, value, dtype=dtype), non_blocking=True)


def check_losses():
    def give_all():
        fake_device.kernel(0.05)
        for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
            stepwatch.record_loss(on_device(1.5, dtype))
        loss = on_device(2, shape=(1, 1)).requires_grad_()
        stepwatch.record_loss(loss)
        loss.detach().copy_(torch.full((1, 1), 7.0), non_blocking=True)  # as a graph's replay does
        alive, loss = weakref.ref(loss), None
        assert alive() is None
        with torch.inference_mode():
            stepwatch.record_loss(on_device(3))
        for other in (on_device(4, torch.int32), on_device(4, shape=(2,))):
            stepwatch.step(lambda: other)()  # noqa: B023
        if hasattr(torch.Stream, "is_capturing"):
            captured = on_device(5)
            with fake_device.capture():
                stepwatch.record_loss(captured)

    losses = of_kind(events_of_step(give_all), Kind.LOSS)
    assert [event.loss for event in losses] == [1.5, 1.5, 1.5, 1.5, 2, 3]


def go_nan_behind_the_host():
    """The saves hold nothing of the device's, so they could commit long before it gets there."""
    checkpoints = stepwatch.Checkpointer("checkpoints", keep=1)
    stepwatch.set_step(100)
    for step in range(100, 105):
        with stepwatch.step():
            fake_device.kernel(0.3 if step == 102 else 0)
            stepwatch.record_loss(on_device(math.nan if step >= 103 - job.rank else 1))
        checkpoints.save(step, {"step": step})
    checkpoints.wait()


events_of_step(lambda: None)
check_points()
check_that_only_the_steps_own_stream_and_thread_are_marked()
check_stream_waits()
check_that_ranks_time_the_same_steps()
check_losses()
go_nan_behind_the_host()
counters = fake_device.counters()
assert counters["host_synchronizations"] == counters["capture_violations"] == 0
