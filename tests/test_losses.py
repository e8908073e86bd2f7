"""The loss watch, the workload and synchronised collection, in one Gloo job and on their own."""

import gc
import math
import struct

import pytest
import torch

import stepwatch
from stepwatch.hooks.collector import Collector


@pytest.fixture(scope="module")
def finished(module_job):
    assert module_job.run("losses.py", options=["--gc-every=10"]).wait() == [0], module_job.output
    return module_job


def steps_kept(folder):
    return sorted(int(path.name[5:13]) for path in folder.glob("step-*"))


def test_the_rank_whose_batch_was_bad_is_named_and_not_its_victim(finished):
    (finding,) = (finding for finding in finished.report.findings if finding.kind == "numerics")
    assert (finding.cause, finding.ranks, finding.step) == ("nan", [1], 108)
    assert (finding.severity, finding.cost) == ("critical", 1)
    assert finding.detected_at
    assert "step 105, which is from before" in finding.advice


def test_the_checkpoint_before_it_outlives_keep(finished):
    assert steps_kept(finished.folder / "checkpoints") == [105, 120]


def test_all_ranks_collect_after_the_same_steps_and_one_line_says_so(finished):
    first, second = (line for line in finished.output.splitlines() if line.startswith("collected"))
    assert first == second
    assert finished.output.count("gc_every is on") == 1


def test_the_workload_reaches_the_record(finished):
    workload = struct.pack("<3d", 1000, 7e9, 5e12)
    assert any(workload in path.read_bytes() for path in finished.record.rglob("*.swr"))


def test_a_job_that_is_not_recorded_keeps_that_checkpoint_too(tmp_path):
    with stepwatch.Checkpointer(tmp_path, keep=1) as checkpoints:
        for step, loss in enumerate([1.0, 1.0, 1.0, math.inf, 1.0, 1.0, 1.0]):
            stepwatch.step(torch.tensor)(loss)
            checkpoints.save(step, {"step": step}).wait()
    assert steps_kept(tmp_path) == [2, 6]


def test_full_collections_come_back_in_a_long_stretch_without_steps():
    usual, now = gc.get_threshold(), 0
    collector = Collector(100, lambda: now)
    try:
        collector.after_step()
        held = gc.get_threshold()
        assert held[:2] == usual[:2]
        assert held[2] > 10**9 or usual[2] == 0  # an incremental collector has no such threshold
        for now, expected in ((9, held), (11, usual)):  # noqa: B007
            collector.on_collection("start", {})
            assert gc.get_threshold() == expected
        collector.after_step()
        now += 20  # steps of 11 s make this no long stretch
        collector.on_collection("start", {})
        assert gc.get_threshold() == held
    finally:
        gc.set_threshold(*usual)


@pytest.mark.parametrize(
    ("loss", "error", "remedy"),
    [
        (torch.ones(2), ValueError, r"shape \(2,\); pass loss.float\(\).mean\(\)"),
        (torch.tensor(1), ValueError, "not a torch.int64 tensor"),
        (None, TypeError, "takes a number or a tensor"),
    ],
)
def test_record_loss_refuses_what_is_no_loss(loss, error, remedy):
    with pytest.raises(error, match=remedy):
        stepwatch.record_loss(loss)


@pytest.mark.parametrize("value", [0, -1, math.nan, math.inf, "4096", True, torch.tensor(1)])
def test_set_workload_refuses_what_is_no_amount(value):
    with pytest.raises((TypeError, ValueError), match=r"peak_flops must be .*; (convert|or leave)"):
        stepwatch.set_workload(tokens=1, peak_flops=value)
