"""Trains with all that stepwatch could disturb, and prints each loss exactly."""

import os
import signal
import subprocess
import sys

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import stepwatch


def forward(model, batch):
    with stepwatch.step(), stepwatch.phase("forward", timeout="1m"):
        return model(batch).square().mean()


def main():
    signals = []
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    dist.init_process_group("gloo")
    signal.signal(signal.SIGUSR1, lambda number, _: signals.append(number))
    torch.manual_seed(dist.get_rank())
    layers = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
    model = torch.nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.AdamW(model.parameters())

    compiled = torch.compile(stepwatch.step(forward), fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        losses = [compiled(layers, torch.ones(8)).item().hex()]

    @stepwatch.step
    def train_step(batch):
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    for method in ("fork", "spawn"):
        loader = DataLoader(torch.randn(12, 8), 2, num_workers=1, multiprocessing_context=method)
        losses += [train_step(batch).item().hex() for batch in loader]
        os.kill(os.getpid(), signal.SIGTERM if method == "fork" else signal.SIGUSR1)
    if (child := os.fork()) == 0:
        stepwatch.step(lambda: None)()
        os._exit(0)
    assert os.waitpid(child, 0) == (child, 0)
    if dist.get_rank() == 0:
        subprocess.run(
            [sys.executable, "-c", "import torch, stepwatch; stepwatch.step(int)()"], check=True
        )
    assert signals == [signal.SIGTERM, signal.SIGUSR1]
    print(f"losses of rank {dist.get_rank()}: {losses}\n", end="", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
