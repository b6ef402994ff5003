"""Models that exercise one thing each."""

import torch
from torch import nn


def linear(outputs=1, zero=False):
    layer = nn.Linear(5, outputs)
    if zero:
        nn.init.zeros_(layer.weight)
        nn.init.zeros_(layer.bias)
    return layer


class OwnLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(5, 3)

    def forward(self, x, labels):
        return nn.functional.cross_entropy(self.layer(x), labels)


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(5, 3), nn.Linear(2, 3)

    def forward(self, first, second, unused=None):
        return self.left(first) + self.right(second), self.left(first).relu()


class Mixed(nn.Module):
    """A scalar weight, a weight that its author froze, and a buffer."""

    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(5, 4), nn.Linear(4, 3)
        self.body.bias.requires_grad_(False)
        self.temperature = nn.Parameter(torch.tensor(1.5))
        self.register_buffer("shift", torch.arange(5.0))

    def forward(self, x):
        return self.head(self.body(x - self.shift).tanh()) * self.temperature


class DropoutEverywhere(nn.Module):
    """On a tensor whose second axis is the batch, on one that merges it with another, and on a weight."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.dropout = nn.Linear(5, 4), nn.Linear(4, 3), nn.Dropout(0.3)

    def forward(self, x):
        hidden = self.dropout(self.first(x).transpose(0, 1)).transpose(0, 1)
        hidden = self.dropout(hidden.reshape(-1, 2)).reshape(-1, 4)
        return hidden @ self.dropout(self.second.weight).T + self.second.bias


def with_example():
    return nn.Linear(5, 3), torch.zeros(2, 5)


def broken():
    raise RuntimeError("no weights today")


def not_a_module():
    return "model"
