"""The examples for Slurm and Kubernetes, as far as they can be tried without either."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from jobs import ON_LOOPBACK, STEPWATCH, TESTS, free_port

import stepwatch
from stepwatch.options import parse_duration

EXAMPLES = TESTS.parent / "examples" / "clusters"
FAKES = {
    "scontrol": 'if [ "$1" = show ]; then printf "n1\\nn2\\n"; else echo "scontrol $*"; fi',
    "srun": """echo "srun $* MASTER_ADDR=$MASTER_ADDR STEPWATCH_DIR=$STEPWATCH_DIR"
        if [ -n "$CANCEL" ]; then kill -TERM $PPID; fi
        exit $STATUS""",
    "sbatch": 'echo "sbatch $* $EARLIER_RELAUNCHES"',
    "stepwatch": 'echo "stepwatch $*"; exit 1',
}


@pytest.fixture
def slurm(tmp_path):
    """Runs a batch script, and returns its status and the commands that it ran."""
    for name, text in FAKES.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    run = tmp_path / "my run"
    (run / "record").mkdir(parents=True)
    (run / "record" / "exclude.txt").write_text("n2,n3\n")

    def submit(script="run_per_node.sbatch", **variables):
        given = {"PATH": f"{tmp_path}:{os.defpath}", "RUN": run, "SLURM_JOB_ID": 7}
        given |= {"SLURM_JOB_NODELIST": "n[1-2]", "SLURM_JOB_NUM_NODES": 2, **variables}
        environment = {name: str(value) for name, value in given.items()}
        result = subprocess.run(
            ["bash", script], cwd=EXAMPLES, env=environment, stdout=subprocess.PIPE, text=True
        )
        return result.returncode, result.stdout.splitlines()

    return submit


@pytest.mark.parametrize("status", [0, 1, 2, 70, 75, 77, 137])
def test_only_a_hung_or_preempted_job_is_requeued(slurm, status):
    exited, (launch, *after) = slurm(STATUS=status)
    assert "--rdzv-endpoint n1:29400 --rdzv-id 7 train.py" in launch
    assert (exited, after) == (status, ["scontrol requeue 7"] if status in (70, 75) else [])


def test_an_evicted_job_is_submitted_again_without_the_slow_hosts(slurm):
    assert slurm(STATUS=76)[1][1:] == ["sbatch --exclude=n2,n3 run_per_node.sbatch 1"]
    exited, commands = slurm(STATUS=76, EXCLUDED="n9", EARLIER_RELAUNCHES=2, SLURM_RESTART_COUNT=3)
    assert (exited, commands[1:]) == (
        76,
        ["sbatch --exclude=n9,n2,n3 run_per_node.sbatch 6"],
    )


@pytest.mark.parametrize(
    "why", [{"CANCEL": 1}, {"EARLIER_RELAUNCHES": 5, "SLURM_RESTART_COUNT": 15}]
)
def test_a_job_that_was_cancelled_or_keeps_failing_is_not_relaunched(slurm, why):
    for status in (75, 76):
        exited, commands = slurm(STATUS=status, **why)
        assert (exited, commands[1:]) == (status, [])


@pytest.mark.parametrize("status", [0, 3])
def test_a_task_per_gpu_gets_its_variables_and_keeps_its_status(slurm, tmp_path, status):
    exited, (launch, report) = slurm("task_per_gpu.sbatch", STATUS=status)
    record = tmp_path / "my run" / "record"
    assert launch.endswith(f"MASTER_ADDR=n1 STEPWATCH_DIR={record}")
    assert (exited, report) == (status, f"stepwatch report {record}")


def parse_yaml(path):
    code = "import json, sys, yaml; json.dump(list(yaml.safe_load_all(sys.stdin)), sys.stdout)"
    for python in filter(None, (sys.executable, shutil.which("python3", path=os.defpath))):
        result = subprocess.run(
            [python, "-c", code], input=path.read_text(), capture_output=True, text=True
        )
        if "No module named 'yaml'" not in result.stderr:
            assert result.returncode == 0, result.stderr
            return json.loads(result.stdout)
    return pytest.skip("no YAML parser is installed")


def test_the_manifest_agrees_with_itself():
    service, job = parse_yaml(EXAMPLES / "job.yaml")
    spec, pod = job["spec"], job["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    options = dict(argument.split("=") for argument in container["args"] if "=" in argument)
    assert int(options["--nnodes"]) == spec["completions"] == spec["parallelism"]
    assert (service["spec"]["clusterIP"], pod["subdomain"]) == ("None", service["metadata"]["name"])
    assert options["--master-addr"] == f"{job['metadata']['name']}-0.{pod['subdomain']}"
    assert parse_duration(options["--grace"]) < pod["terminationGracePeriodSeconds"]
    used = set(re.findall(r"\$\((\w+)\)", " ".join(container["args"])))
    assert {variable["name"] for variable in container["env"]} == used | {"NODE_NAME", "POD_NAME"}


@pytest.mark.soak
def test_the_script_trains_and_resumes_under_either_launcher(job, tmp_path):
    script = (str(EXAMPLES / "train.py"), f"--checkpoints={tmp_path / 'checkpoints'}")
    launch = ("run", f"--dir={job.record}", *ON_LOOPBACK, "--nproc-per-node=2")
    job.start(*STEPWATCH, *launch, *script, "--steps=5", CUDA_VISIBLE_DEVICES="")
    assert job.wait() == [0]
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    for rank in (0, 1):
        slurm = {"SLURM_PROCID": rank, "SLURM_LOCALID": rank, "SLURM_NTASKS": 2, "SLURM_NNODES": 1}
        variables = {"STEPWATCH_DIR": job.record, "CUDA_VISIBLE_DEVICES": "", **meeting, **slurm}
        job.start(sys.executable, *script, "--steps=8", **variables)
    assert set(job.wait()) == {0}
    attempts = stepwatch.read(job.record).attempts
    outcomes = [(one.ending, one.steps, one.checkpoint_step) for one in attempts]
    assert outcomes == [("finished", 5, 4), ("finished", 3, 7)]
