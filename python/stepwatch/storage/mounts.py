"""Tells folders that vanish with their node or container from those that stay."""

import functools
import os
import re
from pathlib import Path
from typing import NamedTuple

from stepwatch.messages import say

_IN_MEMORY = ("tmpfs", "ramfs", "devtmpfs", "rootfs")
_LAYERED = ("overlay", "aufs", "fuse.fuse-overlayfs")


class _Mount(NamedTuple):
    source: str  # which folder of the file system is mounted
    point: Path
    kind: str


def _mount_of(folder: Path, table: Path) -> _Mount:
    found = _Mount("/", Path("/"), "")
    try:
        lines = os.fsdecode(table.read_bytes()).splitlines()
    except OSError:
        return found
    folder = Path(os.path.realpath(folder))
    for fields in (line.split(" ") for line in lines):
        point = Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), fields[4]))
        # Of two mounts on one point, the later is on top.
        if folder.is_relative_to(point) and point.is_relative_to(found.point):
            found = _Mount(fields[3], point, fields[fields.index("-", 6) + 1])
    return found


def is_in_memory(folder: Path) -> bool:
    return _mount_of(folder, Path("/proc/self/mountinfo")).kind in _IN_MEMORY


def why_it_vanishes(folder: Path, table: Path = Path("/proc/self/mountinfo")) -> str:
    """Empty where nothing says that it does."""
    mount = _mount_of(folder, table)
    if "kubernetes.io~empty-dir" in mount.source:
        return "is in a Kubernetes emptyDir, and will vanish with the pod"
    if mount.kind in _IN_MEMORY:
        return f"is in memory ({mount.kind}), and will vanish with the node or container"
    if mount.kind in _LAYERED and mount.point == Path("/"):
        return "is on a container's own file system, and will vanish with the container"
    scratch, job = os.environ.get("SLURM_TMPDIR"), os.environ.get("SLURM_JOB_ID")
    is_jobs_own_mount = job and f"/{job}/.{job}" in mount.source  # job_container/tmpfs
    if is_jobs_own_mount or (scratch and folder.is_relative_to(scratch)):
        return "is in Slurm's scratch space for this job, and will vanish with the job"
    return ""


@functools.cache
def warn_if_it_vanishes(folder: Path, contents: str) -> None:
    if why := why_it_vanishes(folder):
        say(f"{folder} {why}. To keep {contents}, use a mounted volume or a URL such as s3://")
