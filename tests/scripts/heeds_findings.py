"""Rank 1 is slow until rank 0 hears of it. Only rank 0 ever calls findings()."""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist

import stepwatch
from stepwatch.live import findings

dist.init_process_group("gloo")
rank = dist.get_rank()


def stragglers():
    return [finding.ranks for finding in findings() if finding.kind == "straggler"]


def train_until(is_done, seconds):
    done = torch.zeros(1)
    while not done.item():
        with stepwatch.step():
            time.sleep(seconds)
            done.fill_(rank == 0 and bool(is_done()))
            dist.all_reduce(done)


def count_in_a_child():
    if (child := os.fork()) == 0:
        os._exit(len(findings()))
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def tell(*facts):
    print(*facts, file=sys.stderr, flush=True)


train_until(stragglers, 0.02 * (1 + rank))
if rank == 0:
    tell("heard of", stragglers())
    while not Path("frozen").exists():
        time.sleep(0.05)
    with ThreadPoolExecutor() as threads:
        tell("on a thread", threads.submit(stragglers).result())
    tell("in a child", count_in_a_child())
    compiled = torch.compile(lambda x: x + len(findings()), fullgraph=True, backend="eager")
    tell("compiled", compiled(torch.zeros(())).item())
train_until(lambda: not stragglers(), 0.02)
dist.destroy_process_group()
