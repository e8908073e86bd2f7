"""A single process whose optimizer, or whose whole marked step, is inside torch.compile."""

import sys

import torch

import stepwatch

model = torch.nn.Linear(4, 4)
optimizer = torch.optim.AdamW(model.parameters())


def train_step():
    model(torch.ones(4)).sum().backward()
    optimizer.step()


compiled = torch.compile(
    stepwatch.step(train_step) if sys.argv[1] == "marked" else train_step, backend="eager"
)
for _ in range(7):
    compiled()
