"""What one real job leaves in its record."""

import sys

import pytest
from jobs import TESTS, gist, line_of


@pytest.fixture(scope="module")
def report(module_job):
    assert module_job.run("coverage.py", "aot_eager").wait() == [0], module_job.output
    return module_job.report


def in_group(report, name, rank=0):
    return [operation for operation in report.operations(rank) if operation.group == name]


def test_the_job_is_healthy_and_every_operation_finished(report):
    assert gist(report) == []
    for rank in (0, 1):
        for operation in report.operations(rank):
            assert operation.state == "finished"
            assert operation.enqueued <= operation.reached <= operation.finished


@pytest.mark.parametrize("rank", [0, 1])
def test_each_collective_is_recorded_and_traced_or_refused_calls_are_not(report, rank):
    recorded = [(o.seq, o.op, o.dtype, o.bytes, o.peer) for o in in_group(report, "plain", rank)]
    assert recorded == [
        (1, "all_reduce", "float16", 6, None),
        (2, "broadcast", "int64", 40, 1),
        (3, "all_gather", "float32", 16, None),
        (4, "reduce_scatter", "float32", 16, None),
        (5, "all_to_all", "float32", 16, None),
        (6, "reduce", "float32", 4, 0),
        (7, "gather", "float32", 8, 0),
        (8, "scatter", "float32", 8, 0),
        (9, "barrier", None, 0, None),
        (10, "barrier", None, 0, None),
        (11, "all_reduce", "float32", 4, None),
        (12, "all_reduce", "float32", 16, None),
    ]


def test_an_operation_has_its_step_and_the_users_line(report):
    first = in_group(report, "plain")[0]
    assert first.step == 700
    assert first.site.file == str(TESTS / "scripts" / "coverage.py")
    assert first.site.line == line_of("coverage.py", "the first plain call")
    assert in_group(report, "ddp")[-1].site.line == line_of("coverage.py", "the DDP backward pass")


def test_messages_have_their_peers(report):
    recorded = [(o.op, o.peer, o.bytes) for o in in_group(report, "messages")]
    assert recorded == [("send", 1, 24), ("recv", 1, 24), ("recv", None, 4)]


@pytest.mark.parametrize(
    ("group", "expected"),
    [
        ("ddp", {"all_gather", "broadcast", "all_reduce"}),
        ("fsdp", {"all_gather", "reduce_scatter"}),
        ("dtensor", {"all_gather"}),
        ("pipeline", {"send", "recv"}),
    ],
)
def test_operations_that_torch_issues_itself_are_recorded(report, group, expected):
    assert {operation.op for operation in in_group(report, group)} >= expected


def test_a_compiled_collective_counts_once_for_each_run(report):
    assert [operation.op for operation in in_group(report, "compiled")] == ["all_reduce"] * 3


@pytest.mark.soak
def test_inductor_graphs_are_recorded(job):
    assert job.run("coverage.py", "inductor").wait() == [0]
    assert [operation.op for operation in in_group(job.report, "compiled")] == ["all_reduce"] * 3


def test_steps_are_inferred_through_accumulation_and_two_optimizers(report):
    assert [rank.steps for rank in report.ranks] == [5, 5]
    steps = report.steps(0)
    assert [step.step for step in steps] == [701, 702, 703, 704]
    assert all(step.data_seconds > 0 and step.gc_seconds > 0 for step in steps)


@pytest.mark.parametrize("how", ["inferred", "marked"])
def test_steps_inside_torch_compile_are_counted(job, how):
    script = TESTS / "scripts" / "compiled_steps.py"
    assert job.start(sys.executable, script, how, STEPWATCH_DIR=job.record).wait() == [0]
    assert job.report.ranks[0].steps == 7
    assert "Warning" not in job.output
