"""A small job that resumes, saves when that is due, and stops when told. See docs/clusters.md."""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn

import stepwatch

WIDTH = 256
BATCH = 64
# torchrun sets the former, and srun the latter.
SLURMS_NAMES = {"RANK": "SLURM_PROCID", "WORLD_SIZE": "SLURM_NTASKS", "LOCAL_RANK": "SLURM_LOCALID"}


def join_the_job() -> torch.device:
    for name, slurms in SLURMS_NAMES.items():
        if name not in os.environ:
            os.environ[name] = os.environ[slurms]
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    return device


def batch_for(step: int) -> torch.Tensor:
    """It follows from the step, so a resumed job has no place in its data to restore."""
    generator = torch.Generator().manual_seed(step * dist.get_world_size() + dist.get_rank())
    return torch.randn(BATCH, WIDTH, generator=generator)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoints", required=True, help="a shared folder, or a URL")
    parser.add_argument("--steps", type=int, default=1_000_000)
    arguments = parser.parse_args()

    device = join_the_job()
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))
    model = nn.parallel.DistributedDataParallel(layers.to(device))
    optimizer = torch.optim.AdamW(model.parameters())

    checkpoints = stepwatch.Checkpointer(arguments.checkpoints, keep=3, every="10m")
    state = {"model": model, "optimizer": optimizer}
    last_step = checkpoints.load(state)
    for step in range(0 if last_step is None else last_step + 1, arguments.steps):
        batch = batch_for(step).to(device)
        loss = nn.functional.mse_loss(model(batch), batch.sin())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if checkpoints.due(step) or step == arguments.steps - 1:
            checkpoints.save(step, state)
        if stepwatch.should_stop():
            break
    checkpoints.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
