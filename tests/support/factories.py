"""Models that exercise one thing each."""

import torch
from torch import nn

from ortsweep.models.gpt import gpt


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


class Uneven(nn.Module):
    """A GPT with weights of very different size and scale, dropout, and a tensor that skips its middle."""

    def __init__(self, input_shape, num_outputs, dropout=0.1):
        super().__init__()
        self.gpt = gpt(input_shape, num_outputs, width=16, layers=3, heads=4, dropout=dropout, bias=True)
        with torch.no_grad():
            for number, weight in enumerate(self.gpt.parameters()):
                # Within a tensor too, so that a slice's norms are unlike the whole's.
                ramp = torch.logspace(-1.5, 0, weight.numel()).view(weight.shape)
                weight.add_(torch.randn(weight.shape) * ramp * [0.03, 0.3, 1][number % 3])

    def forward(self, input_ids):
        model = self.gpt
        x = first = model.dropout(model.tokens(input_ids) + model.positions)
        for block in model.blocks:
            x = block(x, model.causal_mask)
        return model.norm(x + first) @ model.tokens.weight.T


def with_large_vocabulary(input_shape):
    return gpt(input_shape, 1040, width=16, layers=12, heads=4, dropout=0.1)


class Wasteful(nn.Linear):
    """Takes 4 MB for each sample."""

    def __init__(self):
        super().__init__(5, 3)

    def forward(self, x):
        return (super().forward(x)[:, :, None] * torch.linspace(0, 1, 350_000)).tanh().mean(2)
