"""Starts its own ranks, so no variable names them, and torch catches their exceptions."""

from pathlib import Path

import torch
import torch.distributed as dist


def train(rank):
    dist.init_process_group("gloo", f"file://{Path('store').absolute()}", rank=rank, world_size=2)
    dist.barrier()
    if rank == 1:
        raise ValueError("a bad sample")  # the fault
    dist.barrier()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(train, nprocs=2, start_method="fork")
