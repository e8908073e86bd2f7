"""Real jobs that are told to stop, under each kind of launcher."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time

import pytest
from jobs import ON_LOOPBACK, STEPWATCH, TESTS, free_port, gist, wait_until

import stepwatch

SCRIPT = TESTS / "scripts" / "stoppable.py"
TORCHRUN = (sys.executable, "-m", "torch.distributed.run", *ON_LOOPBACK, "--nproc-per-node=2")
# Far beyond what a loaded machine needs.
LONG_GRACE = "--grace=200"


def wait_for_training(job, ranks=2):
    job.wait_for_output("is training")
    wait_until(lambda: job.output.count("is training") >= ranks, "all ranks to train")


def pid_of(job, rank):
    return int(re.findall(rf"rank {rank} begins at step \d+ as (\d+)", job.output)[-1])


def agreed_step(job, verb, ranks=2):
    """The one step at which all ranks last did that."""
    steps = dict(re.findall(rf"rank (\d+) {verb} step (\d+)", job.output))
    assert len(steps) == ranks, job.output
    (step,) = set(steps.values())
    return int(step)


def saved_steps(job):
    return [int(path.name[5:13]) for path in sorted((job.folder / "checkpoints").glob("step-*"))]


def signal_every_process(job, number):
    for pid in job.live_pids():
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def stop(folder, wait="200"):
    command = (*STEPWATCH, "stop", folder, f"--wait={wait}")
    return subprocess.run(command, capture_output=True, text=True)


def final_weights(job):
    (weights,) = set(re.findall(r"ends with (.*)", job.output))
    return json.loads(weights)


def undisturbed_weights(steps):
    weights = [0.0] * 12
    for step in range(steps):
        weights = [weight * 0.99 + (step + place) for place, weight in enumerate(weights)]
    return weights


def start_nodes(job, hosts, *arguments, options=()):
    meeting = ("--master-addr=127.0.0.1", f"--master-port={free_port()}")
    launch = ("run", f"--dir={job.record}", f"--nnodes={len(hosts)}", *meeting, *options)
    for node, host in enumerate(hosts):
        job.start(
            *STEPWATCH, *launch, f"--node-rank={node}", SCRIPT, *arguments, SLURMD_NODENAME=host
        )
    return job


def test_slurms_warning_to_every_process_then_a_relaunch_that_is_stopped_by_hand(job):
    job.record.mkdir()
    assert stop(job.record, wait="0.1").returncode == 1  # and its request stays behind
    options = [LONG_GRACE, "--max-restarts=1", "--on-finding=cat >> findings.jsonl"]
    job.run("stoppable.py", "due", "--loader=fork", "--handler=notes", options=options)
    wait_for_training(job)
    signal_every_process(job, signal.SIGUSR1)
    assert job.wait() == [75]
    step = agreed_step(job, "saves")
    assert saved_steps(job) == [step]
    assert all(f"rank {rank} handled SIGUSR1" in job.output for rank in (0, 1))
    assert "Traceback" not in job.output
    assert (job.report.attempt, gist(job.report)) == (1, [("preempted", "signal", [])])
    assert (job.report.findings[0].step, job.report.checkpoint.step) == (step, step)
    paged = map(json.loads, (job.folder / "findings.jsonl").read_text().splitlines())
    assert [found["step"] for found in paged if found["kind"] == "preempted"] == [step]

    job.run("stoppable.py", "both", options=["--max-restarts=1"])
    wait_for_training(job, ranks=4)
    assert stop(job.record).returncode == 0
    assert job.wait() == [75, 77]
    assert f"rank 1 begins at step {step + 1} " in job.output
    last = agreed_step(job, "leaves after")
    assert saved_steps(job) == [step, last]
    report = stepwatch.read(job.record)
    assert (report.attempt, gist(report)) == (2, [("preempted", "request", [])])
    assert report.findings[0].step == last


def test_a_signal_to_one_rank_stops_all_with_no_launcher_and_no_monitor(job):
    job.run_by_hand("stoppable.py", "should_stop", STEPWATCH_GRACE=200)
    wait_for_training(job)
    job.processes[1].terminate()
    assert job.wait() == [0, 0]
    assert agreed_step(job, "leaves after") > 4


def test_plain_torchrun_signals_loader_workers_too_and_the_job_still_saves(job):
    script = (SCRIPT, "due", "--loader=fork")
    job.start(*TORCHRUN, *script, STEPWATCH_DIR=job.record, STEPWATCH_GRACE=200)
    wait_for_training(job)
    job.processes[0].terminate()
    job.wait()
    assert saved_steps(job) == [agreed_step(job, "saves")]
    assert gist(job.report) == [("preempted", "signal", [])]


def test_one_process_is_warned_of_a_short_grace_and_dies_after_it_even_with_no_gil(job):
    script = (SCRIPT, "due", "--every=2", "--steps=1000")
    job.start(sys.executable, *script, STEPWATCH_GRACE="100ms")
    job.wait_for_output("would not fit in --grace, which is 0.1 s")
    job.kill()
    (job.folder / "checkpoints").rename(job.folder / "old")
    script = (SCRIPT, "due", "--faults", "hang")
    job.start(sys.executable, *script, STEPWATCH_GRACE=1).wait_for_output("meeting a hang")
    job.processes[1].terminate()
    assert job.wait()[1] == -signal.SIGTERM


@pytest.mark.soak
def test_a_script_that_never_asks_is_not_stopped_and_dies_of_a_signal_at_once(job):
    job.run("stoppable.py", "neither", "--loader=fork", ranks=1, options=["--grace=1d"])
    wait_for_training(job, ranks=1)
    asked = stop(job.record)
    assert (asked.returncode, "has not called checkpoints.due()" in asked.stderr) == (0, True)
    job.processes[0].terminate()
    assert job.wait() == [75]
    assert gist(job.report) == [("preempted", "signal", [])]


def test_ending_a_hung_job_is_no_preemption_and_it_restarts_though_handlers_exit_with_0(job):
    options = ["--hang-timeout=3", "--max-restarts=1"]
    script = ("due", "--steps=9", "--handler=exits", "--faults", "nap")
    assert job.run("stoppable.py", *script, ranks=1, options=options).wait() == [0]
    assert job.output.count("handled SIGTERM") == 1
    assert final_weights(job) == undisturbed_weights(9)
    assert gist(stepwatch.read(job.record, attempt=1)) == [("rank_stalled", "sleep", [0])]


def test_stop_names_a_folder_that_is_not_there(tmp_path):
    result = stop(tmp_path / "missing")
    assert (result.returncode, "Give the job's own --dir" in result.stderr) == (2, True)


@pytest.mark.soak
def test_a_run_that_meets_a_hang_a_sigkill_and_a_preemption_finishes_unattended(job):
    options = [LONG_GRACE, "--hang-timeout=5", "--max-restarts=2"]
    script = ("due", "--steps=200", "--every=5", "--faults", "hang", "kill", "preemption")
    while job.run("stoppable.py", *script, options=options).wait()[-1] == 75:
        pass
    assert job.wait() == [75, 0]
    assert final_weights(job) == undisturbed_weights(200)
    attempts = [stepwatch.read(job.record, attempt=number) for number in (1, 2, 3, 4)]
    ends = [[f.kind for f in attempt.findings if not f.job_goes_on] for attempt in attempts]
    assert ends == [["rank_stalled"], ["rank_died"], ["preempted"], []]


@pytest.mark.soak
def test_a_slow_node_is_evicted_and_a_relaunch_without_it_resumes_on_resharded_state(job):
    hosts = ["first", "slow", "third"]
    job.record.mkdir()
    (job.record / "exclude.txt").write_text("earlier\n")
    options = ["--on-straggler=evict", "--evict-after=2", "--max-restarts=1"]
    script = ("due", "--sharded", "--slow-host=slow")
    assert start_nodes(job, hosts, *script, options=options).wait() == [76] * 3
    excluded = (job.record / "exclude.txt").read_text()
    assert excluded == "earlier,slow\n"
    step = agreed_step(job, "saves", ranks=3)
    assert gist(job.report) == [("preempted", "eviction", []), ("straggler", "compute", [1])]

    rest = [host for host in hosts if host not in excluded.strip().split(",")]
    start_nodes(job, rest, *script, f"--steps={step + 10}", options=options)
    assert job.wait()[3:] == [0, 0]
    assert f"rank 1 begins at step {step + 1} " in job.output
    assert final_weights(job) == undisturbed_weights(step + 10)


@pytest.mark.soak
def test_a_script_that_could_not_save_is_not_evicted(job):
    options = ["--on-straggler=evict", "--evict-after=1"]
    start_nodes(job, ["quick", "slow"], "neither", "--slow-host=slow", options=options)
    job.wait_for_output("not evicting slow: the script has not called checkpoints.due()")
    assert not (job.record / "exclude.txt").exists()
    assert [process.poll() for process in job.processes] == [None, None]


@pytest.mark.soak
def test_a_signal_to_one_launcher_stops_every_node_though_their_monitors_are_dead(job):
    options = [LONG_GRACE, "--max-restarts=1"]
    start_nodes(job, ["a", "b"], "both", "--handler=notes", options=options)
    wait_for_training(job)
    for monitor in job.live_pids("stepwatch.monitor"):
        os.kill(monitor, signal.SIGKILL)
    job.processes[1].terminate()
    assert job.wait() == [75, 75]
    assert saved_steps(job) == [agreed_step(job, "leaves after")]
    assert re.findall("rank . handled SIGTERM", job.output) == ["rank 1 handled SIGTERM"]


@pytest.mark.soak
def test_a_request_in_one_nodes_own_folder_stops_an_elastic_job(job):
    meeting = ("--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}")
    for node in (0, 1):
        launch = (f"--dir=record-{node}", "--nnodes=2", "--max-restarts=1", *meeting)
        own = ("--local-addr=127.0.0.1", f"--rdzv-conf=is_host={int(node == 0)}")
        job.start(*STEPWATCH, "run", *launch, *own, SCRIPT, "due")
    wait_for_training(job)
    assert stop(job.folder / "record-1").returncode == 0
    assert job.wait() == [77, 77]
    assert saved_steps(job) == [agreed_step(job, "saves")]


@pytest.mark.soak
def test_a_job_that_cannot_reach_its_step_is_ended_after_the_grace(job):
    job.run("stoppable.py", "due", "--faults", "hang", options=["--grace=2", "--max-restarts=1"])
    job.wait_for_output("meeting a hang")
    job.processes[0].terminate()
    assert job.wait() == [75]
    assert (job.report.attempt, job.report.findings[-1].kind) == (1, "preempted")
    assert "rank_died" not in [finding.kind for finding in job.report.findings]


@pytest.mark.soak
def test_plain_torchrun_restarts_no_job_that_stopped_and_spawned_workers_are_spared(job):
    script = (SCRIPT, "due", "--loader=spawn")
    job.start(*TORCHRUN, "--max-restarts=1", *script, STEPWATCH_GRACE=200)
    wait_for_training(job)
    os.killpg(pid_of(job, 1), signal.SIGTERM)
    assert job.wait() == [0]
    assert job.output.count("begins at step") == 2
    assert saved_steps(job) == [agreed_step(job, "saves")]


@pytest.mark.soak
@pytest.mark.parametrize("calls", ["due", "both"])
def test_workers_that_torchrun_forks_stop_in_order(job, calls):
    options = [LONG_GRACE, "--run-path", "--start-method=fork"]
    wait_for_training(job.run("stoppable.py", calls, options=options))
    signal_every_process(job, signal.SIGTERM)
    assert job.wait() == [75]
    assert saved_steps(job) == [agreed_step(job, "saves")]
    assert gist(job.report) == [("preempted", "signal", [])]


@pytest.mark.soak
def test_a_stop_whose_last_save_fails_is_a_failure(job):
    job.run("stoppable.py", "due", "--faults", "save", ranks=1)
    wait_for_training(job, ranks=1)
    assert stop(job.record).returncode == 0
    assert job.wait() == [1]


@pytest.mark.soak
def test_slurms_warning_to_a_launcher_that_waits_for_other_nodes_is_a_preemption(job):
    meeting = ("--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}")
    for node, worker in enumerate(["sleep 1000", "echo finished"]):
        launch = ("run", *meeting, f"--node-rank={node}", "--no-python")
        job.start(*STEPWATCH, *launch, "sh", "-c", worker)
    job.wait_for_output("finished")
    time.sleep(2)  # for the launcher to see that
    job.processes[1].send_signal(signal.SIGUSR1)
    assert job.processes[1].wait() == 75
