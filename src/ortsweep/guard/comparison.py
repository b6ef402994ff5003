"""Decides whether two sides' results differ by more than rounding."""

import math
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ortsweep.guard.case import LOSS, OUTPUT, Case, Results, Stored

Pass = Callable[[Case], Results]

_ATTEMPTS = 3
_TIMES_THE_ROUNDING = 6
_CANCELLED = 1e-4  # of the whole gradient's norm


@dataclass(frozen=True)
class Precision:
    """How exact one kind of arithmetic is."""

    tolerance: float  # the share of a tensor's norm by which it may always differ
    rounding: float  # the share by which moving every weight changes a result about as much as all roundings do


FLOAT32 = Precision(1e-3, 1e-6)
NARROW = {"tf32": Precision(2e-2, 2**-10), "float16": Precision(2e-2, 2**-10), "bfloat16": Precision(5e-2, 2**-7)}


def precision_of(narrow_type: str | None, allows_tf32: bool) -> Precision:
    """Returns that of a trial's training."""
    return NARROW.get(narrow_type or "tf32" * allows_tf32, FLOAT32)


@dataclass(frozen=True)
class Comparison:
    """The outcome of one case. A result that only the judge has, or in another shape, differs by infinity."""

    case: Case
    errors: dict[str, float]  # each result's difference, as a share of the judge's norm
    mismatches: list[str]  # the results for which that is more than rounding

    @property
    def largest_error(self) -> float:
        return max(self.errors.values(), default=0.0)


def compare(judge: Pass, judged: Pass, case: Case, precision: Precision) -> Comparison:
    """Runs the judge, and then the other side. Returns the first attempt without a mismatch, or else the last.

    A value may round to the other side of a kink or a step. That does not happen again at other weights, and a real
    fault does.
    """
    with tempfile.TemporaryDirectory() as scratch:
        for seed in range(_ATTEMPTS):
            comparison = _attempt(judge, judged, replace(case, seed=seed), precision, Path(scratch))
            if not comparison.mismatches:
                break
    return comparison


def _attempt(judge: Pass, judged: Pass, case: Case, precision: Precision, scratch: Path) -> Comparison:
    expected = Stored(judge(case), scratch)
    if case.jitter and not all(np.isfinite(expected[name]).all() for name in expected.keys() & {LOSS, OUTPUT}):
        return _attempt(judge, judged, replace(case, jitter=0.0), precision, scratch)  # a weight has left its domain
    norms = {name: _norm_where_finite(values, values) for name, values in expected.items()}
    # A gradient that is zero in exact arithmetic, such as that of attention's key bias, is all rounding.
    whole = math.hypot(*(norms.get(name, 0) for name in case.program.trainable))
    sizes = {name: max(norms[name], 1e-3 * whole if name in case.program.trainable else 1e-4, 1e-30) for name in norms}
    allowed = {name: precision.tolerance * size for name, size in sizes.items()}

    distances = _distances(expected, judged(case))
    if any(distances[name] > allowed[name] for name in expected):
        noise = _distances(expected, judge(replace(case, rounding=precision.rounding)))
        noise = {name: _TIMES_THE_ROUNDING * np.nan_to_num(each, posinf=0) for name, each in noise.items()}
        # Large terms that cancel, as in the bias of a softmax over tokens, leave their own rounding, which in 16 bits
        # is far more than the judge's. Unlike a gradient that is just small, the judge's then changes altogether.
        for name in noise.keys() & case.program.trainable:
            if norms[name] < min(_CANCELLED * whole, noise[name]):
                sizes[name] = max(sizes[name], whole * precision.rounding / 8 / precision.tolerance)
        allowed = {name: precision.tolerance * sizes[name] + noise[name] for name in noise}
    mismatches = [name for name in expected if distances[name] > allowed[name]]
    return Comparison(case, {name: distances[name] / sizes[name] for name in expected}, mismatches)


def _distances(expected: Mapping[str, np.ndarray], results: Results) -> dict[str, float]:
    """Where the judge's own value is not finite, anything agrees: that is the model's fault, and training shows it."""
    distances = {}
    for name, found in results:
        if name in expected and found.shape == (wanted := expected[name]).shape:
            with np.errstate(invalid="ignore", over="ignore"):
                distance = _norm_where_finite(found - wanted, wanted)
            distances[name] = distance if math.isfinite(distance) else math.inf
    return distances | {name: math.inf if expected[name].size else 0.0 for name in expected if name not in distances}


def _norm_where_finite(values: np.ndarray, reference: np.ndarray) -> float:
    """`values` is not finite where `reference` is not, so a finite norm needs no second look."""
    return norm if math.isfinite(norm := _norm(values)) else _norm(np.where(np.isfinite(reference), values, 0))


def _norm(values: np.ndarray) -> float:
    flat = values.reshape(-1)
    return math.sqrt(np.einsum("i,i", flat, flat, dtype=np.float64))  # which makes no wide copy
