"""Needs a GPU; one is enough, since the NCCL ranks can share it. See scripts/gpu-suite."""

import json
import sys

import pytest
import torch
from jobs import ON_LOOPBACK, TESTS, Job
from own_ring import Kind

from stepwatch.drills import DRILLS, runner

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

NCCL_DRILLS = (
    "stuck-kernel",
    "blocked-read",
    "sigkill",
    "second-group",
    "torch-timeout",
    "skipped-collective",
    "wrong-shape",
    "missing-send",
    "fsdp-branch",
    "long-evaluation",
    "straggler-among-two",
)


@pytest.fixture(scope="module")
def watched(module_job):
    assert module_job.run("on_gpu.py", "nccl").wait() == [0], module_job.output
    return module_job


def results(job):
    return sorted(line for line in job.output.splitlines() if line.startswith("results"))


def test_loss_peak_memory_contexts_and_graph_capture_are_undisturbed(watched, tmp_path):
    torchrun = (sys.executable, "-m", "torch.distributed.run", *ON_LOOPBACK, "--nproc-per-node=2")
    bare = Job(tmp_path).start(*torchrun, TESTS / "scripts" / "on_gpu.py", "nccl")
    assert bare.wait() == [0], bare.output
    assert len(results(bare)) == 2
    assert results(watched) == results(bare)


@pytest.mark.parametrize("group", ["ddp", "fsdp", "messages"])
def test_operations_are_reached_and_then_finished(watched, group):
    operations = [o for o in watched.report.operations(0) if o.group == group]
    assert len(operations) >= 3
    for operation in operations:
        assert operation.state == "finished"
        assert operation.enqueued <= operation.reached


def test_every_step_is_timed_on_the_device(watched):
    assert watched.report.ranks[0].device == "cuda:0"
    assert [step.step for step in watched.report.steps(0)] == list(range(1, 49))


def printed(job, label):
    (line,) = (line for line in job.output.splitlines() if line.startswith(f"{label} 0 "))
    return json.loads(line.removeprefix(f"{label} 0 "))


def test_each_loss_arrives_exactly_and_none_from_a_capture(watched):
    trained, losses = printed(watched, "results"), printed(watched, "events")["losses"]
    assert losses[:40] == trained["ddp"] + trained["fsdp"]
    assert len(losses) == 45


def test_fsdps_waits_and_the_optimizers_start_are_marked(watched):
    timed = {int(kind): count for kind, count in printed(watched, "events")["timed"].items()}
    assert timed[Kind.STREAM_WAIT_BEGAN] == timed[Kind.STREAM_WAIT_ENDED] >= 20
    assert timed[Kind.POINT_REACHED] >= 20


def test_the_record_names_the_model_of_the_gpu(watched):
    model = torch.cuda.get_device_name(0).encode()
    assert any(model in path.read_bytes() for path in watched.record.rglob("*.swr"))


@pytest.mark.parametrize("name", NCCL_DRILLS)
def test_drill(name, tmp_path):
    score = runner.run_drill(DRILLS[name], tmp_path, "nccl")
    assert score.passed, score.output
