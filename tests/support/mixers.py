"""Modules whose samples affect each other. They take the data of `modules.write_data`."""

import torch
from torch.nn import functional

from support.modules import Plain


class InBatchNegatives(Plain):
    def forward(self, x):
        scores = self.b(self.a(x)) @ x[:, :3].T
        return functional.cross_entropy(scores, torch.arange(x.shape[0]))


class OwnLoss(Plain):
    """Its samples mix only if some labels are ignored."""

    def forward(self, x, labels):
        return functional.cross_entropy(super().forward(x), labels)


class LessTheMean(Plain):
    def __init__(self, modes):
        super().__init__()
        self.modes = modes

    def middle(self, h):
        return (h - h.mean(0) if self.training in self.modes else h).relu()


class FourAtOnce(Plain):
    def middle(self, h):
        return torch.ones(4, 4).tril() @ h
