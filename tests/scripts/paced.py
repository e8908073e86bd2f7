"""Trains with a phase whose length is given in seconds, and says what a step does."""

import sys
import time

import torch
import torch.distributed as dist

import stepwatch

dist.init_process_group("gloo")
stepwatch.set_workload(tokens=4096, flops=2e9)
for _ in range(20):
    with stepwatch.step():
        with stepwatch.phase("forward"):
            time.sleep(0.03)
        with stepwatch.phase("loss \x1b[31m"):  # the phase that changes
            time.sleep(float(sys.argv[1]))
        dist.all_reduce(torch.ones(1000))
dist.destroy_process_group()
