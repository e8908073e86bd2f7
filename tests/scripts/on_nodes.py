"""A rank of tests/cluster.py: on_nodes.py FAULT FOLDER [STORE]

FAULT is a drill or a function below. With STORE, the rank takes its place from Slurm's variables.
"""

import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch.distributed as dist

import stepwatch
from stepwatch.drills import DRILLS
from stepwatch.drills.job import Job

fault, folder, *store = sys.argv[1:]


class NodeJob(Job):
    def join(self, **options):
        if store:
            place = {"rank": self.rank, "world_size": self.world_size}
            options |= {"init_method": f"tcp://{store[0]}", **place}
        super().join(**options)
        while not (self.scratch / "go").exists():
            time.sleep(0.05)


def no_fault(job):
    for step in job.steps(10**6):
        job.compute()
        dist.all_reduce(job.ones(4))
        with (job.scratch / f"steps-{job.rank}").open("a") as log:
            print(step, time.time(), file=log)
        if step == 10:
            print("training", flush=True)


def many_collectives(job):
    """Two steps a second, of 50 collectives each."""
    job.join()
    pair, _ = dist.new_subgroups(2)
    for step in job.steps(10**6):
        for _ in range(49):
            job.compute(0.18)
            dist.all_reduce(job.ones(4), group=pair)
        dist.all_reduce(job.ones(4))
        if step == 10:
            print("training", flush=True)


def frozen_rank_zero(job):
    for _ in job.steps():
        job.compute()
        if job.is_due(0):
            signal.pthread_kill(threading.get_ident(), signal.SIGSTOP)
        dist.all_reduce(job.ones(4))


def hangs_once(job):
    job.join()
    checkpoints = stepwatch.Checkpointer(job.scratch / "checkpoints")
    state = {"sum": job.ones(1)}
    resumed = checkpoints.load(state)
    for step in range(0 if resumed is None else resumed + 1, 8):
        with stepwatch.step():
            if (step, job.rank, resumed) == (5, 1, None):
                job.plant()
                time.sleep(3600)
            dist.all_reduce(state["sum"])
        print(f"step {step} ended at {time.time()} with {state['sum'].item():.0f}", flush=True)
        if step == 3:
            checkpoints.save(step, state).wait()


if store:
    os.environ.update(RANK=os.environ["SLURM_PROCID"], WORLD_SIZE=os.environ["SLURM_NTASKS"])
body = DRILLS[fault].body if fault in DRILLS else globals()[fault]
body(NodeJob(Path(folder), "gloo", pause_seconds=4))
dist.destroy_process_group()
