"""A small convolutional network with BatchNorm, for images of shape [channels, height, width]."""

import itertools
from collections.abc import Sequence

from torch import nn


def cnn(
    input_shape: Sequence[int], num_outputs: int, channels: Sequence[int] = (16, 32), dropout: float = 0.0
) -> nn.Module:
    """Returns a convolutional network. Each entry of `channels` is a block that halves the height and width."""
    depth, height, width = input_shape
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise([depth, *channels]):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs)]
        layers += [nn.ReLU(), nn.MaxPool2d(2)]
        depth, height, width = outputs, height // 2, width // 2
    return nn.Sequential(*layers, nn.Flatten(), nn.Dropout(dropout), nn.Linear(depth * height * width, num_outputs))
