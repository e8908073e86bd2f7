"""`stepwatch run` keeps torchrun's behaviour, and other launchers get the same verdicts."""

import os
import signal
import sys

import pytest
from jobs import ON_LOOPBACK, STEPWATCH, TESTS, gist, line_of, wait_until

import stepwatch

LOOP = TESTS / "scripts" / "loop.py"
TORCHRUN = (sys.executable, "-m", "torch.distributed.run", *ON_LOOPBACK, "--nproc-per-node=2")


def test_a_restart_is_a_new_attempt_and_the_first_keeps_its_verdict(job):
    assert job.run("loop.py", "exit", ranks=1, options=["--max-restarts=1"]).wait() == [0]
    assert (job.report.attempt, gist(job.report)) == (2, [])
    (death,) = stepwatch.read(job.record, attempt=1).findings
    assert "exited with status 7" in death.summary


def test_sigterm_reaches_the_scripts_handler_and_the_default_folder_is_used(job):
    command = (*STEPWATCH, "run", *ON_LOOPBACK, "--nproc_per_node", "2", LOOP, "none", "9999")
    job.start(*command, EXIT_ON_SIGTERM=1, SLURM_JOB_ID=77).wait_for_output("finished step 3")
    job.processes[0].terminate()
    assert job.wait() == [75]
    assert job.output.count("handled SIGTERM") == 2
    job.record = job.folder / "stepwatch-runs" / "job-77"
    assert gist(job.report) == [("preempted", "signal", [])]


def test_a_hang_is_never_a_success_even_if_handlers_exit_with_0(job):
    assert job.run("loop.py", "sleep", options=["--hang-timeout=2"], EXIT_ON_SIGTERM=1).wait() == [
        70
    ]
    assert gist(job.report) == [("rank_stalled", "sleep", [1])]


def test_a_failed_or_private_init_on_one_rank_does_not_set_its_groups_apart(job):
    assert job.run("loop.py", "sleep", options=["--hang-timeout=2"], RETRY=1).wait() == [70]
    assert gist(job.report) == [("rank_stalled", "sleep", [1])]


def test_workers_that_torchrun_forks_are_recorded(job):
    options = ["--run-path", "--start-method=fork", "--hang-timeout=2"]
    assert job.run("loop.py", "allowed", options=options).wait() == [0]
    assert "HANG" not in job.output
    assert [rank.steps for rank in job.report.ranks] == [12, 12]


def test_the_variable_alone_works_under_plain_torchrun(job):
    assert job.start(*TORCHRUN, LOOP, "kill", STEPWATCH_DIR=job.record).wait() == [1]
    (death,) = job.report.findings
    assert (death.kind, death.ranks, death.step) == ("rank_died", [1], 5)
    assert job.output.count("stepwatch: recording to") == 1
    # The last thing that it did before the SIGKILL.
    last = job.report.operations(1)[-1]
    assert (last.seq, last.step, last.state) == (6, 5, "finished")
    assert death.location.line == line_of("loop.py", "the recorded call")


def test_the_variable_alone_works_with_only_slurms_variables_and_a_folder_is_reused(job):
    for attempt in (1, 2):
        (job.folder / "store").unlink(missing_ok=True)  # torch may leave it, with old addresses
        for rank in (0, 1):
            slurm = {"SLURM_PROCID": rank, "SLURM_NTASKS": 2, "SLURM_NNODES": 1, "SLURM_JOB_ID": 5}
            job.start(sys.executable, LOOP, "none", "3", STEPWATCH_DIR=job.record, **slurm)
        assert set(job.wait()) == {0}
        report = stepwatch.read(job.record)
        assert (report.attempt, [rank.steps for rank in report.ranks]) == (attempt, [3, 3])


@pytest.mark.parametrize("when", [{}, {"INIT_LATE": 1}], ids=["before joining", "after joining"])
def test_init_finds_a_stall_and_ends_the_job(job, when):
    job.record = job.folder / "dossier d'été"
    statuses = job.run_by_hand("loop.py", "sleep", INIT_DIR=job.record, **when).wait()
    assert 0 not in statuses
    assert gist(job.report) == [("rank_stalled", "sleep", [1])]
    assert job.report.findings[0].location.line == line_of("loop.py", "the stall")


def test_ranks_that_the_script_starts_itself_are_recorded_with_their_exceptions(job):
    script = TESTS / "scripts" / "spawning.py"
    assert job.start(sys.executable, script, STEPWATCH_DIR=job.record).wait() == [1]
    assert gist(job.report) == [("rank_died", "exception", [1])]
    assert job.report.findings[0].location.line == line_of("spawning.py", "the fault")


def test_the_record_outlives_ranks_launcher_and_monitor(job):
    job.run("loop.py", "sleep", options=["--warn-after=1"]).wait_for_output("POSSIBLE HANG")
    wait_until(lambda: stepwatch.read(job.record).findings, "the flush")
    for pid in job.live_pids("stepwatch.monitor") + job.live_pids():
        os.kill(pid, signal.SIGKILL)
    job.wait()
    assert gist(job.report) == [("rank_stalled", "sleep", [1])]
    assert [rank.steps for rank in job.report.ranks] == [6, 5]


def test_without_ptrace_rights_it_says_what_it_could_not_see(job):
    prefix = ("setpriv", "--bounding-set=-sys_ptrace") if os.geteuid() == 0 else ()
    options = ["--warn-after=1", "--hang-timeout=3"]
    assert job.run("loop.py", "sleep", options=options, prefix=prefix, HIDDEN=1).wait() == [70]
    warning = job.output.partition("POSSIBLE HANG")[2].partition("\nHANG")[0]
    assert f"after loop.py:{line_of('loop.py', 'the recorded call')}" in warning
    assert "not seen: its live stack" in warning
    assert "SYS_PTRACE" in warning
    # Once the job is to be ended, the rank may be asked for its stack itself.
    (stall,) = job.report.findings
    assert (stall.ranks, stall.location.line) == ([1], line_of("loop.py", "the stall"))
