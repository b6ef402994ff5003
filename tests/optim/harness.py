"""The backends under test, and an optimizer paired with the float64 reference."""

import ctypes
import functools
import itertools
import os
import random
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from ortsweep.extensions import build
from ortsweep.optim import native
from ortsweep.optim.fallback import TorchKernels
from ortsweep.optim.flat import FlatOptimizer, Range
from ortsweep.optim.kernels import Kernels
from ortsweep.optim.rules import make_rule
from support.reference import ReferenceOptimizer, as_float64

ROOT = Path(__file__).parents[2]
NAMES = ["sgd", "adam", "lamb"]
NARROW = [torch.float16, torch.bfloat16]
# Weights, gradients, moments.
TYPES = [*itertools.product([torch.float32], *[[torch.float32, *NARROW]] * 2), (torch.float64,) * 3]
PADDING = 7.0

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
BACKENDS = ["shim", *(f"{kind}-{device}" for kind in ("native", "torch") for device in DEVICES)]

HAS_COMPILER = shutil.which(os.environ.get("CXX", "c++").partition(" ")[0]) is not None
SHIM = native.operator_library(
    "ortsweep_shim",
    "cpu",
    Path(__file__).parent / "shim" / "shim.cpp",
    # A misaligned access is a fault on a GPU, so it must be one here.
    ("-O1", "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"),
)


class ShimState(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in ("launches", "launches_on_expected_stream", "expected_stream", "backwards", "block_limit")
    )


@dataclass(frozen=True)
class Backend:
    name: str
    kernels: Kernels
    device: str

    def tensor(self, values, dtype=torch.float64):
        return torch.as_tensor(values, dtype=dtype).to(self.device, copy=True)


@functools.cache
def load_backend(name):
    kind, _, device = name.partition("-")
    if kind == "torch":
        return Backend(name, TorchKernels(), device)
    if not HAS_COMPILER:
        pytest.skip("needs a C++ compiler")
    if kind == "shim":
        if sys.platform != "linux":
            pytest.skip("the shim needs Linux")
        return Backend(name, native.NativeKernels(build.load(SHIM)), "cpu")
    assert native.prepare(device) == "native"
    return Backend(name, native.kernels_for(device), device)


def type_names(types):
    return "-".join(str(dtype).removeprefix("torch.") for dtype in types)


def same_bits(first, second):
    return torch.equal(*(tensor.contiguous().view(-1).view(torch.uint8).cpu() for tensor in (first, second)))


def assert_rounded(actual, expected, scale):
    """Allows one rounding to the stored type, and arithmetic error relative to `scale`."""
    stored, arithmetic = torch.finfo(actual.dtype), torch.finfo(torch.promote_types(actual.dtype, torch.float32))
    atol = 32 * arithmetic.eps * scale + stored.smallest_normal * stored.eps
    torch.testing.assert_close(as_float64(actual), expected, rtol=stored.eps, atol=atol, equal_nan=True)


def largest(*tensors):
    return max(tensor.abs().nan_to_num(0, 0).max().item() for tensor in tensors)


class Problem:
    """Seeded tensors of very different scale, in shuffled order, at odd offsets, with padding between them."""

    def __init__(self, backend, name, sizes, *, seed=0, types=TYPES[0], half=None, decay=0.1, **rule_fields):
        self.random, self.generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.backend, self.ranges, end = backend, [], 0
        for tensor in self.random.sample(range(len(sizes)), len(sizes)):
            self.ranges.append(Range(end + self.random.randrange(4), sizes[tensor], tensor))
            end = self.ranges[-1].offset + sizes[tensor]
        self.ranges.sort(key=lambda span: span.tensor)
        self.is_padding = torch.ones(end + 9, dtype=torch.bool)
        for part in self.split(self.is_padding):
            part.fill_(False)

        padding = torch.full((end + 9,), PADDING)
        self.weights, self.gradients = backend.tensor(padding, types[0]), backend.tensor(padding, types[1])
        self.half_weights = backend.tensor(padding, half) if half else None
        self.randomize(self.weights)
        self.randomize(self.gradients)
        self.decays = [0.0 if name == "sgd" or tensor % 3 == 1 else decay for tensor in range(len(sizes))]
        self.optimizer = FlatOptimizer(
            make_rule(name, **rule_fields),
            self.weights,
            self.gradients,
            self.ranges,
            self.decays,
            half_weights=self.half_weights,
            moment_dtype=None if name == "sgd" else types[2],
            kernels=backend.kernels,
        )
        weights, decays = self.by_id(self.weights), dict(enumerate(self.decays))
        self.reference = ReferenceOptimizer(name, weights, decays=decays, **rule_fields)

    def split(self, flat):
        return [flat[span.offset : span.offset + span.length] for span in self.ranges]

    def by_id(self, flat):
        return dict(enumerate(self.split(as_float64(flat))))

    def randomize(self, flat, scale=1.0):
        for part in self.split(flat):
            values = torch.randn(len(part), generator=self.generator, dtype=torch.float64)
            part.copy_(values * scale * 10 ** self.random.uniform(-2, 0.5))

    def state(self):
        buffers = [self.weights, *self.optimizer.moments, self.optimizer.applied_updates, self.half_weights]
        return [buffer.clone() for buffer in buffers if buffer is not None]

    def has_state(self, state):
        return all(same_bits(*pair) for pair in zip(self.state(), state, strict=True))

    def step(self, learning_rate=0.1, loss_scale=None):
        """Steps both sides, and returns the reference's norm."""
        norm = self.reference.step(self.by_id(self.gradients), learning_rate, loss_scale or 1.0)
        self.optimizer.step(learning_rate, loss_scale and self.backend.tensor([loss_scale], torch.float32))
        return norm

    def check_step(self, learning_rate=0.1, loss_scale=None):
        """Steps both sides from the same state, so that only one step's rounding lies between them."""
        reference, optimizer = self.reference, self.optimizer
        buffers = dict(zip("wmv", (self.weights, *optimizer.moments), strict=False))
        before = {name: self.by_id(flat) for name, flat in buffers.items()}
        for name, tensors in before.items():
            setattr(reference, name, dict(tensors))
        norm = self.step(learning_rate, loss_scale)

        arithmetic = 32 * torch.finfo(self.weights.dtype).eps
        assert optimizer.grad_norm.item() == pytest.approx(norm, rel=arithmetic, abs=0)
        assert optimizer.applied_updates.item() == reference.t
        for tensor, ratio in reference.ratios.items():
            assert optimizer.trust_ratios[tensor].item() == pytest.approx(ratio, rel=arithmetic, abs=0, nan_ok=True)
        # LAMB's direction passes through the gradients' type, and arithmetic error is counted in the weights'.
        direction_rounding = torch.finfo(self.gradients.dtype).eps / arithmetic if reference.name == "lamb" else 0
        for name, flat in buffers.items():
            for tensor, actual in enumerate(self.split(flat.cpu())):
                old, new = before[name][tensor], getattr(reference, name)[tensor]
                if len(actual):
                    scale = largest(new - old) * (1 + direction_rounding) if name == "w" else largest(old, new)
                    assert_rounded(actual, new, scale)
        self._check_padding_and_half_copy()

    def _check_padding_and_half_copy(self):
        for flat in (self.weights, self.gradients):
            assert (flat.cpu()[self.is_padding] == PADDING).all()
        assert not any(flat.cpu()[self.is_padding].any() for flat in self.optimizer.moments)
        if self.half_weights is not None:
            assert same_bits(self.half_weights, self.weights.to(self.half_weights.dtype))
