"""A training loop around `Replicas`, with made-up gradients in place of a backward pass."""

import math

import torch

from ortsweep.optim.flat import FlatOptimizer, Range
from ortsweep.optim.rules import make_rule
from ortsweep.parallel import launch
from ortsweep.parallel.data_parallel.replicas import Replicas

# Very different sizes and scales, so that slices cut through tensors and a trust ratio per slice would show.
SHAPES = {0: (3,), 1: (40, 50), 2: (50,), 3: (1,), 4: (70, 110), 5: (17, 3), 6: (30, 40), 7: (33,)}
SCALES = {0: 1.0, 1: 1e-3, 2: 30.0, 3: 0.1, 4: 1.0, 5: 1e-2, 6: 5.0, 7: 1e-4}
DECAYS = [0.01 * (len(shape) > 1) for shape in SHAPES.values()]
RATE = 0.02


def on_threads(function, ranks):
    return launch(function, ranks=ranks, backend="in_memory", timeout=60)


def noise(tensor, *seed):
    """Its magnitude rises along the tensor, so that no slice is like the whole."""
    length = math.prod(SHAPES[tensor])
    generator = torch.Generator().manual_seed(hash((tensor, *seed)) % 2**32)
    return torch.randn(length, generator=generator) * torch.linspace(0.1, 2, length) * SCALES[tensor]


def initial_weights():
    return {tensor: noise(tensor) for tensor in SHAPES}


def gradient(tensor, weights, update, sample):
    """Depends on the weights, so that a stale copy of them shows."""
    return noise(tensor, update, sample).to(weights.dtype) + 0.3 * weights


def lay_out(lengths):
    ranges, size = [], 0
    for tensor, length in lengths.items():
        ranges.append(Range(size, length, tensor))
        size += length + -length % 16
    return ranges, size


class Trainer:
    def __init__(self, group, options, rule="lamb", tensors=tuple(SHAPES), tied=None, sums_over=None, copies=()):
        self.group = group
        self.ranges, size = lay_out({tensor: math.prod(SHAPES[tensor]) for tensor in tensors})
        self.flat = torch.zeros(size)
        self.weights = {span.tensor: self.flat.narrow(0, *span[:2]).copy_(noise(span.tensor)) for span in self.ranges}
        self.half = self.flat.half()
        self.replicas = Replicas(
            group, self.flat, self.ranges, options, half_weights=self.half, tied=tied, shapes=SHAPES
        )
        optimizer_view = self.replicas.optimizer_view
        sums_over = sums_over or (group if self.replicas.is_sliced else None)
        self.optimizer = FlatOptimizer(
            make_rule(rule),
            optimizer_view.weights,
            optimizer_view.gradients,
            optimizer_view.ranges,
            [0.0] * len(SHAPES) if rule == "sgd" else DECAYS,
            half_weights=optimizer_view.half_weights,
            all_reduce=sums_over and sums_over.all_reduce,
            counted_elsewhere=copies,
        )

    def update(self, update, global_batch, scale=1.0, gradient=gradient, last=False):
        replicas, loss_scale = self.replicas, torch.tensor([scale])
        samples = range(self.group.rank, global_batch, self.group.size)
        accumulate = len(samples) > 1
        replicas.begin(loss_scale, accumulate=accumulate)
        for sample in samples:
            for count, bucket in enumerate(replicas.buckets, 1):
                for tensor in bucket.tensors:
                    part = gradient(tensor, self.weights[tensor], update, sample) * (scale / global_batch)
                    memory = replicas.gradient_of[tensor]
                    memory.copy_(memory + part if accumulate and tensor in replicas.accumulated else part)
                replicas.ready(count, last_micro_batch=sample == samples[-1])
        replicas.before_step()
        self.optimizer.step(RATE, loss_scale)
        replicas.after_step(update, self.optimizer.grad_norm, last_update=last)

    def train(self, updates, global_batch, **options):
        for update in range(1, updates + 1):
            self.update(update, global_batch, last=update == updates, **options)
        return self


def distance(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()
