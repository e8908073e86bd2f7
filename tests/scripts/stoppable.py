"""Trains weights that are sharded over the ranks, resumes, and stops when it is told to.

It meets each fault in FAULTS once, however often it is launched.
"""

import argparse
import ctypes
import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist

import stepwatch

FAULTS = {6: "nap", 7: "hang", 14: "kill", 22: "preemption"}


def tell(text):
    os.write(1, f"{text}\n".encode())


def parse():
    parser = argparse.ArgumentParser()
    parser.add_argument("calls", choices=["due", "should_stop", "both", "neither"])
    parser.add_argument("--steps", type=int, default=10**6)
    parser.add_argument("--every", type=int, default=10**6)
    parser.add_argument("--loader", choices=["fork", "spawn"])
    parser.add_argument("--handler", choices=["notes", "exits"])
    parser.add_argument("--faults", nargs="*", default=[])
    parser.add_argument("--sharded", action="store_true")
    parser.add_argument("--slow-host")
    return parser.parse_args()


def install_handler(kind, number, rank):
    def handle(number, _):
        tell(f"rank {rank} handled {signal.Signals(number).name}")
        if kind == "exits":
            os._exit(0)

    signal.signal(number, handle)


def meet(fault):
    mark = Path(f"met-{fault}")
    if not mark.exists():
        mark.touch()
        tell(f"meeting a {fault}")
        if fault == "hang":
            hold_the_gil()
        elif fault == "nap":
            time.sleep(3600)
        elif fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        else:
            os.kill(os.getppid(), signal.SIGTERM)


def hold_the_gil():
    while True:
        ctypes.PyDLL(None).sleep(3600)


def main():
    given = parse()
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    weights = own = torch.zeros(12 // size if given.sharded else 12, dtype=torch.float64)
    places = torch.arange(len(own)) + (rank * len(own) if given.sharded else 0)
    if given.sharded:
        from torch.distributed.tensor import DTensor, Shard, init_device_mesh

        weights = DTensor.from_local(own, init_device_mesh("cpu", (size,)), [Shard(0)])
    state = {"weights": weights}
    checkpoints = stepwatch.Checkpointer("checkpoints", every=given.every)
    last = checkpoints.load(state)
    steps = range(0 if last is None else last + 1, given.steps)
    tell(f"rank {rank} begins at step {steps.start} as {os.getpid()}")
    if given.loader:
        steps = torch.utils.data.DataLoader(
            steps, batch_size=None, num_workers=1, multiprocessing_context=given.loader
        )
    if given.handler:
        install_handler(given.handler, signal.SIGTERM, rank)

    for count, step in enumerate(steps):
        with stepwatch.step():
            is_slow = os.environ.get("SLURMD_NODENAME", "") == given.slow_host
            time.sleep(0.1 if is_slow else 0.05)
            if FAULTS.get(step) in given.faults and rank == size - 1:
                meet(FAULTS[step])
            gradient = torch.tensor(float(step), dtype=torch.float64)
            if size > 1:
                dist.all_reduce(gradient)
            own.mul_(0.99).add_(gradient / size + places)
        if count == 2 and given.handler:  # after signals have begun to be held
            install_handler(given.handler, signal.SIGUSR1, rank)
        if given.calls in ("due", "both") and checkpoints.due(step):
            checkpoints.save(
                step, state | {"bad": lambda: None} if "save" in given.faults else state
            )
            tell(f"rank {rank} saves step {step}")
        if given.calls in ("should_stop", "both") and stepwatch.should_stop():
            tell(f"rank {rank} leaves after step {step}")
            break
        if count == 4:
            tell(f"rank {rank} is training")
    else:
        final = weights.full_tensor() if given.sharded else weights
        tell(f"rank {rank} ends with {final.tolist()}")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
