"""Whatever goes wrong with stepwatch, training goes on as it would without it."""

import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from jobs import ON_LOOPBACK, TESTS, Job, gist

IN_OWN_MOUNTS = ("unshare", "--map-root-user", "--mount")
needs_mounts = pytest.mark.skipif(
    subprocess.run([*IN_OWN_MOUNTS, "true"], capture_output=True).returncode != 0,
    reason="cannot make a mount namespace",
)


def after_mounting(commands):
    return (*IN_OWN_MOUNTS, "sh", "-c", f'{commands} && exec "$@"', "sh")


def losses(job):
    return sorted(line for line in job.output.splitlines() if line.startswith("losses"))


def test_loss_is_bit_identical_and_children_and_handlers_are_undisturbed(job, tmp_path_factory):
    bare = Job(tmp_path_factory.mktemp("bare"))
    torchrun = (sys.executable, "-m", "torch.distributed.run", *ON_LOOPBACK, "--nproc-per-node=2")
    bare.start(*torchrun, TESTS / "scripts" / "harmless.py")
    assert job.run("harmless.py").wait() == [0]
    assert bare.wait() == [0], bare.output
    assert len(losses(job)) == 2
    assert losses(job) == losses(bare)
    assert gist(job.report) == []
    assert [rank.steps for rank in job.report.ranks] == [13, 13]
    assert [path.name for path in job.record.iterdir()] == ["attempt-1"]
    assert not list(Path("/dev/shm").glob("*stepwatch*"))
    assert not (bare.folder / "stepwatch-runs").exists()


@needs_mounts
def test_a_read_only_folder_and_a_small_dev_shm_are_reported_and_verdicts_still_work(job):
    job.record.mkdir()
    read_only = f"mount -t tmpfs -o ro none {shlex.quote(str(job.record))}"
    prefix = after_mounting(f"{read_only} && mount -t tmpfs -o size=16k none /dev/shm")
    assert job.run("loop.py", "kill", prefix=prefix).wait() == [1]
    assert job.output.count("CANNOT WRITE THE RECORD") == 1
    assert "Read-only file system" in job.output
    assert "/dev/shm has only 0 MiB free" in job.output
    assert "CRASH at step 5: rank 1" in job.output


@needs_mounts
def test_a_disk_that_fills_up_is_reported_and_what_fitted_is_readable(job):
    job.record.mkdir()
    record = shlex.quote(str(job.record))
    commands = f'mount -t tmpfs -o size=16k none {record} && "$@" && cp -r {record} kept'
    assert job.run(
        "loop.py", "none", "120", prefix=(*IN_OWN_MOUNTS, "sh", "-c", commands, "sh")
    ).wait() == [0]
    assert job.output.count("CANNOT WRITE THE RECORD") == 1
    assert "No space left on device" in job.output
    assert "finished step 119" in job.output
    job.record = job.folder / "kept"
    assert gist(job.report) == []
    assert any("does not show the end" in note for note in job.report.notes)


def test_training_outlives_its_monitor(job):
    job.run("loop.py", "none", "40").wait_for_output("finished step 3")
    (monitor,) = job.live_pids("stepwatch.monitor")
    os.kill(monitor, signal.SIGKILL)
    assert job.wait() == [0]
    assert job.output.count("THE MONITOR IS GONE") == 1
    assert "finished step 39" in job.output


def test_a_rank_that_cannot_record_is_not_taken_for_a_stuck_one(job):
    sabotage = "from stepwatch import _core; del _core.start_recorder"
    (job.folder / "sitecustomize.py").write_text(sabotage)
    # The timeout outlasts the import of torch, and the job outlasts the timeout.
    job.run(
        "loop.py", "none", "300", ranks=1, options=["--startup-timeout=15"], PYTHONPATH=job.folder
    )
    assert job.wait() == [0]
    assert job.output.count("NOT RECORDING") == 1
    assert gist(job.report) == []
    assert any("the recording failed" in note for note in job.report.notes)


def test_a_bad_variable_is_reported_and_the_import_succeeds(job):
    job.start(
        sys.executable,
        "-c",
        "import torch",
        STEPWATCH_DIR=job.record,
        STEPWATCH_HANG_TIMEOUT="soon",
    )
    assert job.wait() == [0]
    assert "NOT RECORDING" in job.output
    assert "STEPWATCH_HANG_TIMEOUT: 'soon' is not a duration" in job.output
