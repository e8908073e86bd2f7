"""DDP with rebuilt buckets, join() and evaluation. In the last epoch rank 1 swaps two sums."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
layers = torch.nn.Sequential(
    torch.nn.Linear(16, 16), torch.nn.BatchNorm1d(16), torch.nn.Linear(16, 16)
)
model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=0.001)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def train():
    model(torch.randn(4, 16)).mean().backward()
    optimizer.step()


def sum_losses():
    dist.all_reduce(torch.ones(1))


def sum_tokens():
    dist.all_reduce(torch.ones(1))  # too early, once


for epoch in range(4):
    with model.join():
        for _ in range(20 + (1, 15)[epoch // 2] * (rank == epoch % 2)):
            train()
    for _ in range(3):
        dist.all_reduce(torch.ones(1))

for batch in range(30):
    is_swapped = rank == 1 and batch == 25
    for run in (sum_tokens, sum_losses) if is_swapped else (sum_losses, sum_tokens):
        run()
    train()
dist.destroy_process_group()
