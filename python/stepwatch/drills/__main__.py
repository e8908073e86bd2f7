"""One rank of a drill. Started by stepwatch.drills.runner."""

import pkgutil
import sys
from pathlib import Path

import torch.distributed as dist

from stepwatch.drills.job import Job

if __name__ == "__main__":
    address, scratch, backend, pause_seconds, fault = sys.argv[1:]
    job = Job(Path(scratch), backend, float(pause_seconds), has_fault=fault == "planted")
    pkgutil.resolve_name(address).body(job)
    if dist.is_initialized():
        dist.destroy_process_group()
