"""All-reduces in a loop, with a fault chosen by name on the last rank in step 5."""

import contextlib
import ctypes
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import stepwatch

PR_SET_DUMPABLE = 4
fault = sys.argv[1]
steps = int(sys.argv[2]) if len(sys.argv) > 2 else 12

if "INIT_DIR" in os.environ and "INIT_LATE" not in os.environ:
    stepwatch.init(os.environ["INIT_DIR"], hang_timeout="3s")
if "RETRY" in os.environ and os.environ["RANK"] == "0":
    with contextlib.suppress(Exception):
        dist.init_process_group("gloo", "nowhere://", rank=0, world_size=2)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    dist.destroy_process_group()
if "SLURM_PROCID" in os.environ:
    rank, size = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])
    dist.init_process_group(
        "gloo", f"file://{Path('store').absolute()}", rank=rank, world_size=size
    )
else:
    dist.init_process_group("gloo")
if "INIT_LATE" in os.environ:
    stepwatch.init(os.environ["INIT_DIR"], hang_timeout="3s")
if "HIDDEN" in os.environ:
    ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0)
if "EXIT_ON_SIGTERM" in os.environ:
    signal.signal(signal.SIGTERM, lambda *_: (print("handled SIGTERM", flush=True), os._exit(0)))

is_first_start = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0"
for step in range(steps):
    with stepwatch.step():
        time.sleep(0.05)
        dist.all_reduce(torch.ones(4))  # the recorded call
        if step == 5 and dist.get_rank() == dist.get_world_size() - 1 and is_first_start:
            if fault == "sleep":
                time.sleep(3600)  # the stall
            elif fault == "nap":
                time.sleep(4)
            elif fault == "allowed":
                with stepwatch.phase("eval", timeout="1h"):
                    time.sleep(4)
            elif fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            elif fault == "exit":
                sys.exit(7)
            elif fault == "raise":
                raise ValueError("bad \x1b[31m[bold]sample\udcff é")
    if dist.get_rank() == 0:
        print(f"finished step {step}", flush=True)
dist.destroy_process_group()
