"""Wall time, throughput, transfers and the baseline, from real jobs."""

import json
import subprocess

import pytest
from jobs import STEPWATCH, Job, gist, line_of

import stepwatch
from stepwatch.report.throughput import Workload


def report(*arguments):
    return subprocess.run([*STEPWATCH, "report", *arguments], capture_output=True, text=True)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    jobs = [Job(tmp_path_factory.mktemp(name)) for name in ("good", "slow")]
    try:
        for job, seconds in zip(jobs, ("0.01", "0.15"), strict=True):
            assert job.run("paced.py", seconds).wait() == [0], job.output
        yield [job.record for job in jobs]
    finally:
        for job in jobs:
            job.kill()


def test_the_parts_of_the_wall_time_and_of_a_step_add_up(runs):
    printed = json.loads(report(runs[0], "--json").stdout)
    time, step = printed["time"], printed["step"]
    wall, goodput, hours = (time.pop(name) for name in ("wall", "goodput", "wasted_gpu_hours"))
    assert sum(time.values()) == pytest.approx(wall)
    assert {name for name, seconds in time.items() if seconds == 0} >= {"hangs", "lost_work"}
    assert min(time["startup"], time["compute"], time["communication"]) > 0
    assert goodput == pytest.approx(time["compute"] / wall)
    assert hours == pytest.approx(2 * wall * (1 - goodput) / 3600)
    assert step.pop("seconds") == pytest.approx(sum(step.values()))


def test_transfers_have_percentiles_and_bandwidths(runs):
    (transfer,) = stepwatch.read(runs[0]).transfers
    assert (transfer.group, transfer.group_size, transfer.op) == ("default", 2, "all_reduce")
    assert (transfer.bytes, transfer.count) == (4000, 19)
    assert 0 < transfer.p50_seconds <= transfer.p90_seconds <= transfer.p99_seconds
    assert transfer.bus_bandwidth == transfer.algorithm_bandwidth > 0  # as it is for two ranks


def test_throughput_follows_the_script_unless_the_reader_overrides_it(runs):
    found = stepwatch.read(runs[0])
    assert found.throughput.tokens_per_second == pytest.approx(4096 / found.step.seconds)
    assert found.throughput.mfu is None
    assert any("--peak-flops" in note for note in found.notes)
    found = stepwatch.read(runs[0], tokens_per_step=10, peak_flops=1e12)
    assert found.throughput.tokens_per_second == pytest.approx(10 / found.step.seconds)
    assert found.throughput.mfu == pytest.approx(2e9 / found.step.seconds / 2e12)
    assert "an MFU of" in report(runs[0], "--peak-flops=1e12").stdout


@pytest.mark.parametrize(
    ("model", "peak"),
    [
        ("NVIDIA H100 80GB HBM3", 989e12),
        ("NVIDIA H100 PCIe", 756e12),
        ("NVIDIA A100-SXM4-80GB", 312e12),
        ("NVIDIA RTX A1000", None),
        ("", None),
    ],
)
def test_the_peak_of_common_gpus_is_known(model, peak):
    assert Workload().completed_by(0, 0, 0, model).peak_flops == peak


def test_the_baseline_shows_which_phase_has_grown(runs):
    good, slow = runs
    assert gist(stepwatch.read(slow)) == gist(stepwatch.read(good, baseline=slow)) == []
    found = stepwatch.read(slow, baseline=good)
    assert gist(found) == [("slowdown", "compute", [])]
    assert found.findings[0].location.line == line_of("paced.py", "the phase that changes")
    shown = report(slow, "--baseline", good)
    assert shown.returncode == 1
    assert r'  phase "loss \x1b[31m"' in shown.stdout.partition("Against the baseline:")[2]
    assert "\x1b" not in shown.stdout


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--baseline=/nonexistent", "the baseline: cannot read /nonexistent"),
        ("--tokens-per-step=nan", "nan is not a number of tokens"),
        ("--peak-flops=-1", "give one above 0"),
    ],
)
def test_bad_options_are_refused_with_the_cause(runs, option, message):
    result = report(runs[0], option)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr
