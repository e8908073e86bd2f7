"""What the ranks of a drill have in common."""

import json
import os
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import stepwatch

STEP_SECONDS = 0.05
FAULT_STEP = 5


class Job:
    def __init__(
        self, scratch: Path, backend: str, pause_seconds: float, has_fault: bool = True
    ) -> None:
        self.scratch = scratch
        self.backend = backend
        self.pause_seconds = pause_seconds  # well past the limit on silence
        self.rank = int(os.environ["RANK"])
        self.world_size = int(os.environ["WORLD_SIZE"])
        self.has_fault = has_fault
        self.step = 0
        self._has_planted = False
        self.device = torch.device("cpu")
        if backend == "nccl":
            self.device = torch.device("cuda", self.rank % torch.cuda.device_count())
            torch.cuda.set_device(self.device)
            if self.world_size > torch.cuda.device_count():
                _let_ranks_share_a_gpu(self.rank)

    def join(self, **options: Any) -> None:
        dist.init_process_group(self.backend, **options)

    def new_group(self, ranks: list[int], name: str, timeout_seconds: float | None = None) -> Any:
        timeout = None if timeout_seconds is None else timedelta(seconds=timeout_seconds)
        return dist.new_group(ranks, group_desc=name, timeout=timeout)

    def ones(self, *shape: int) -> torch.Tensor:
        return torch.ones(shape, device=self.device)

    def compute(self, steps: float = 1) -> None:
        """Sleeps, so that the drill means the same on a busy machine."""
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        time.sleep(steps * STEP_SECONDS)

    def steps(self, count: int = 12) -> Iterator[int]:
        """Marks each pass of the loop as a step, and joins the job first if need be."""
        if not dist.is_initialized():
            self.join()
        for self.step in range(count):
            with stepwatch.step():
                yield self.step

    def is_due(self, *culprits: int) -> bool:
        return self.step == FAULT_STEP and self.rank in culprits

    def plant(self, callers_up: int = 1) -> None:
        """Notes when the fault first struck, and that it is on the caller's next line."""
        if not self._has_planted:
            self._has_planted = True
            line = sys._getframe(callers_up).f_lineno + 1
            planted = {"time": time.time(), "step": self.step, "line": line}
            (self.scratch / f"planted-{self.rank}.json").write_text(json.dumps(planted))

    def suffers(self, rank: int | None = None, since: int = 0) -> bool:
        """Whether a lasting fault, of one rank or of all, is in force here. If so, plants it."""
        in_force = self.has_fault and rank in (None, self.rank) and self.step >= since
        if in_force:
            self.plant(callers_up=2)
        return in_force

    def share_of(self, loads: Sequence[float]) -> float:
        """This rank's load; with the fault removed, the same total spread evenly."""
        return loads[self.rank] if self.suffers() else statistics.fmean(loads)

    def pipe_that_stays_empty(self) -> Path:
        path = self.scratch / f"shard-{self.rank}.tar"
        os.mkfifo(path)
        os.open(path, os.O_RDWR)  # with a writer, open() succeeds and read() blocks
        return path

    def ddp(self) -> tuple[Any, Any]:
        """A model and its optimizer. Steps are inferred, as in an unchanged script."""
        self.join()
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 16).to(self.device))
        return model, torch.optim.SGD(model.parameters(), lr=0.01)


def _let_ranks_share_a_gpu(rank: int) -> None:
    """NCCL allows it only if it takes them for different hosts."""
    os.environ.update(
        NCCL_HOSTID=f"rank-{rank}",
        NCCL_SOCKET_IFNAME="lo",
        NCCL_NET="Socket",
        NCCL_NET_PLUGIN="none",
        NCCL_P2P_DISABLE="1",
        NCCL_SHM_DISABLE="1",
        NCCL_NVLS_ENABLE="0",
    )
