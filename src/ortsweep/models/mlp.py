"""A multilayer perceptron."""

import itertools
import math
from collections.abc import Sequence

from torch import nn


def mlp(
    input_shape: Sequence[int], num_outputs: int, hidden: Sequence[int] = (128,), dropout: float = 0.0
) -> nn.Module:
    """Returns a network that flattens its input, and has a dense layer with ReLU for each size in `hidden`."""
    sizes = [math.prod(input_shape), *hidden]
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs, outputs in itertools.pairwise(sizes):
        layers += [nn.Linear(inputs, outputs), nn.ReLU(), nn.Dropout(dropout)]
    return nn.Sequential(*layers, nn.Linear(sizes[-1], num_outputs))
