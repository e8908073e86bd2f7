"""All ranks of the second node are slow."""

import os
import time

import torch
import torch.distributed as dist

import stepwatch

dist.init_process_group("gloo")
for _ in range(50):
    with stepwatch.step():
        time.sleep(0.07 if os.environ["GROUP_RANK"] == "1" else 0.05)
        dist.all_reduce(torch.ones(4))
dist.destroy_process_group()
