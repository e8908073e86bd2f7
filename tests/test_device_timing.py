"""The device path, on the fake device."""

import json

import pytest
import torch
from jobs import gist

STEPS = 150


@pytest.fixture(scope="module")
def finished(module_job):
    assert module_job.run("on_fake_device.py", str(STEPS)).wait() == [0], module_job.output
    return module_job


@pytest.fixture(scope="module")
def counters(finished):
    lines = [line for line in finished.output.splitlines() if line.startswith("counters ")]
    assert len(lines) == 2
    return [json.loads(line.removeprefix("counters ")) for line in lines]


def test_every_operation_is_followed_to_its_finish(finished):
    assert gist(finished.report) == []
    assert finished.report.ranks[0].device == "fake:0"
    operations = finished.report.operations(0)
    assert {o.op for o in operations} == {"all_reduce", "broadcast", "send", "recv", "barrier"}
    assert {o.state for o in operations} == {"finished"}


def test_every_step_is_timed_and_its_waits_are_a_part_of_it(finished):
    steps = finished.report.steps(0)
    assert [step.step for step in steps] == list(range(1, STEPS))
    assert all(0 < step.waiting_seconds < step.seconds for step in steps)


def test_each_backend_of_a_mixed_group_numbers_its_own_operations(finished):
    first, second = (
        {(o.group, o.seq, o.bytes) for o in finished.report.operations(rank) if "mixed" in o.group}
        for rank in (0, 1)
    )
    assert first == second
    assert [seq for _, seq, _ in first] == [1, 1]


def test_events_are_reused_and_nothing_synchronises(counters):
    for counted in counters:
        assert counted["host_synchronizations"] == 0
        assert counted["events_recorded"] >= 10 * STEPS
        assert counted["events_created"] < counted["events_recorded"] / 2


@pytest.mark.skipif(not hasattr(torch.Stream, "is_capturing"), reason="only CUDA can tell in 2.11")
def test_a_captured_operation_records_no_event_and_takes_no_number(finished, counters):
    assert [counted["capture_violations"] for counted in counters] == [0, 0]
    assert finished.report.operations(0)[-1].seq == 3 * STEPS + 1
    assert any("CUDA graphs" in note for note in finished.report.notes)


def test_points_stream_waits_and_losses_are_marked_and_nothing_synchronises(job):
    assert job.run("device_marks.py").wait() == [0]
    first, second = (line for line in job.output.splitlines() if line.startswith("marks in"))
    assert first == second
    (finding,) = (finding for finding in job.report.findings if finding.kind == "numerics")
    assert (finding.cause, finding.ranks, finding.step) == ("nan", [1], 102)
    assert list((job.folder / "checkpoints").glob("step-00000101.*/.metadata"))
    assert any(b"Fake 100" in path.read_bytes() for path in job.record.rglob("*.swr"))
