"""The drills that users run, and the same on the fake device."""

import preloaded
import pytest
from device_drills import DEVICE_DRILLS
from device_slowness import SLOWNESS_DRILLS
from jobs import STEPWATCH, TESTS

from stepwatch.drills import DRILLS, runner

HOST_DRILLS = [drill for drill in DRILLS.values() if not drill.needs_gpu]
HOST_NAMES = {drill.name for drill in HOST_DRILLS}
FAKE_DRILLS = DEVICE_DRILLS + SLOWNESS_DRILLS
# The others repeat a drill that runs on Gloo, so they are left to the soak.
ONLY_ON_DEVICE = [d for d in FAKE_DRILLS if d.name.removesuffix("-on-device") not in HOST_NAMES]

# Beyond the scorecard: the cause, and a phrase that the terminal must show.
DETAILS = {
    "sigkill": ("killed", "got SIGKILL"),
    "segfault": ("crash", "crashed with SIGSEGV"),
    "exception": ("exception", "raised ValueError: a bad sample"),
    "sigstop": ("frozen", "kill -CONT"),
    "blocked-read": ("io", 'shard-2.tar")'),
    "gil-held": ("gil", "holding the GIL"),
    "stuck-loader-worker": ("data", "in a loader worker, blocked in read("),
    "second-group": ("sleep", "rank 0 behind them in all_reduce #6 of group dp"),
    "extra-collective": ("ran_on", "in step 5, rank 1 ran all_reduce"),
    "skipped-collective": ("left_early", "in step 5, rank 0 went on to"),
    "wrong-shape": ("size", "all_reduce of 1048576 bytes of float32"),
    "missing-send": ("cycle", "without the send"),
    "silent-swap": ("order", "MISMATCH at step 30: rank 1"),
    "long-evaluation": (None, "withdrawn"),
    "torch-timeout-on-device": ("sleep", "HANG at step 5: rank 1"),
    "cut-fabric-times-out-on-device": ("stuck", "every member entered all_reduce"),
    "stuck-kernel-times-out-on-device": ("device", "HANG at step 5: rank 1"),
    "late-for-the-timeout-on-device": ("late", "only after its timeout"),
    "wrong-shape-finishes-on-device": ("silent", "ran all_reduce of 1048576 bytes of float32"),
    "stuck-kernel-on-device": ("device", "HANG at step 5: rank 1"),
}


def check(drill, folder, pace, **how):
    backend = "fakeccl" if drill in FAKE_DRILLS else "gloo"
    score = runner.run_drill(drill, folder, backend, pace, **how)
    print(score.output)
    assert score.named_ranks == list(drill.culprits)
    assert {finding.kind for finding in score.findings} == {drill.kind} - {None}
    assert score.right_cause, [finding.cause for finding in score.findings]
    assert score.passed
    assert all(finding.detected_at for finding in score.findings)
    if drill.name in DETAILS:
        cause, phrase = DETAILS[drill.name]
        assert [finding.cause for finding in score.findings] == ([cause] if cause else [])
        assert phrase in score.output


@pytest.fixture(autouse=True)
def _environment(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(TESTS))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


@pytest.mark.parametrize("drill", HOST_DRILLS + ONLY_ON_DEVICE, ids=lambda drill: drill.name)
def test_drill(drill, tmp_path):
    may_fork = drill in HOST_DRILLS and drill.runs_to_its_end
    start = preloaded.with_forked_ranks if may_fork else preloaded.Launcher
    check(drill, tmp_path, runner.QUICK, start=start)


@pytest.mark.soak
@pytest.mark.parametrize("drill", HOST_DRILLS + FAKE_DRILLS, ids=lambda drill: drill.name)
@pytest.mark.parametrize("repetition", range(5))
def test_drill_repeatedly(drill, repetition, tmp_path):
    check(drill, tmp_path, runner.QUICK)


@pytest.mark.soak
@pytest.mark.parametrize("drill", [d for d in HOST_DRILLS if d.kind is None], ids=lambda d: d.name)
def test_healthy_trap_with_default_limits(drill, tmp_path):
    check(drill, tmp_path, runner.DEFAULT_LIMITS)


@pytest.mark.soak
@pytest.mark.parametrize(
    "drill", [d for d in HOST_DRILLS if d.is_about_speed], ids=lambda d: d.name
)
def test_without_its_fault_a_drill_leaves_no_finding(drill, tmp_path):
    score = runner.run_drill(drill, tmp_path, "gloo", has_fault=False)
    assert (score.exit_status, score.findings) == (0, []), score.output


def test_the_command_prints_a_scorecard(job):
    assert job.start(
        *STEPWATCH, "drill", "--backend=gloo", "preemption", "stuck-kernel"
    ).wait() == [0]
    assert job.output.splitlines()[-1] == "1 passed, 0 failed, 1 skipped"
