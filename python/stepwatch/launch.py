"""What the launcher's environment variables say about this process and its job."""

import hashlib
import os
import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)
_SCHEDULERS_JOB_VARIABLES = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID")
_JOB_VARIABLES = (*_SCHEDULERS_JOB_VARIABLES, "TORCHELASTIC_RUN_ID")
_MPIRUN_VARIABLES = ("OMPI_COMM_WORLD_RANK", "MPI_LOCALRANKID")
_LAUNCH_VARIABLES = (
    *_JOB_VARIABLES,
    "SLURM_STEP_ID",
    "SLURM_RESTART_COUNT",
    "MASTER_PORT",
)


@dataclass(frozen=True)
class Place:
    """A process's place in its job."""

    rank: int
    world_size: int


class Meeting(NamedTuple):
    """The address of the job's own store."""

    host: str
    port: int

    @classmethod
    def from_environment(cls) -> "Meeting | None":
        host, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT", "")
        return cls(host, int(port)) if host and port.isdecimal() else None


@dataclass(frozen=True)
class Launch:
    """One start of a job, as seen from one node."""

    key: str  # equal on all its nodes
    node: str  # safe as a file name
    is_only_node: bool
    pid_namespace: int

    @classmethod
    def of(cls, environment: Mapping[str, str], world_size: int) -> "Launch":
        facts = [world_size, *(environment.get(name) for name in _LAUNCH_VARIABLES)]
        # Ranks in separate containers cannot see each other's processes, so each needs a monitor.
        container = Path("/proc/self/ns/pid").stat().st_ino
        node = _file_name(f"{host_name()}-{environment.get('GROUP_RANK', container)}")
        if local_size := environment.get("LOCAL_WORLD_SIZE"):
            is_only_node = local_size == str(world_size)
        else:
            is_local = environment.get("MASTER_ADDR") in ("localhost", "127.0.0.1", "::1")
            is_only_node = world_size == 1 or is_local or environment.get("SLURM_NNODES") == "1"
        if is_only_node:  # the agents of several nodes count their restarts differently
            facts.append(environment.get("TORCHELASTIC_RESTART_COUNT"))
        return cls(digest_of(facts), node, is_only_node, container)


def host_name() -> str:
    """The scheduler's name for this machine, if it gives one: a container has a name of its own."""
    # mpirun may pass the first node's variables on to the others.
    is_copied = any(name in os.environ for name in _MPIRUN_VARIABLES)
    by_slurm = "" if is_copied else os.environ.get("SLURMD_NODENAME")
    return by_slurm or _on_kubernetes("NODE_NAME") or socket.gethostname()


def job_id() -> str:
    ids = filter(None, map(os.environ.get, _SCHEDULERS_JOB_VARIABLES))
    return next(ids, "") or _on_kubernetes("JOB_NAME")


def pod_name() -> str:
    return _on_kubernetes("POD_NAME", socket.gethostname())


def _on_kubernetes(variable: str, default: str = "") -> str:
    """Elsewhere, these names mean other things."""
    return os.environ.get(variable, default) if "KUBERNETES_SERVICE_HOST" in os.environ else ""


def place_from_environment() -> Place | None:
    for rank, size in _RANK_VARIABLES:
        if os.environ.get(rank, "").isdecimal() and os.environ.get(size, "").isdecimal():
            return Place(int(os.environ[rank]), int(os.environ[size]))
    return None


def is_surely_a_rank() -> bool:
    """Launchers inherit RANK or SLURM_PROCID too, but only their workers get LOCAL_RANK."""
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))


def default_directory(name_without_job: str) -> Path:
    jobs = (os.environ.get(name) for name in _JOB_VARIABLES)
    name = next((f"job-{job}" for job in jobs if job not in (None, "", "none")), name_without_job)
    return Path("stepwatch-runs", _file_name(name)).absolute()


def digest_of(facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]


def _file_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", text)[:100]
