"""The points that the section `sweep` stands for: its grid, samples, layouts and seeds."""

import hashlib
import itertools
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

from ortsweep.config.search import MOST_POINTS, Sample, Sweep
from ortsweep.config.values import flatten, show, typed
from ortsweep.errors import UserError, suggest

Point = dict[str, Any]  # dotted key: value
LAYOUT_SIZES = ("data_parallel_size", "horizontal_parallel_size", "pipeline_parallel_size")
_DISTRIBUTIONS = ("uniform", "log_uniform", "integer", "choice")
_DIGITS = 3  # of a sampled number, so that people can read and retype it


def points_of(sweep: Sweep, pinned: Mapping[str, Any], with_stage_3: bool = False) -> list[Point]:
    """Every combination of one point from each part of the section, less the keys in `pinned`.

    The layouts have ZeRO's stages up to 2, or `with_stage_3` all.
    """
    stages = range(4 if with_stage_3 else 3)
    grid = flatten(sweep.grid)
    for key, values in grid.items():
        if not isinstance(values, list) or not values:
            raise UserError(f"{show(f'sweep.grid.{key}', values)} is not valid: it must be a list of values to try.")
    _check_size(sweep, math.prod(map(len, grid.values())), stages)
    parts: dict[str, list[Point]] = {
        "sweep.trials": list(map(flatten, sweep.trials)),
        "sweep.grid": [_grid_point(grid, each) for each in itertools.product(*grid.values())],
        "sweep.sample": _sampled(sweep.sample),
        "sweep.layouts": _layouts_with(pinned, sweep.layouts, stages),
        "sweep.seeds": [{"seed": seed} for seed in sweep.seeds],
    }
    owners: dict[str, str] = {}
    for part, key, value in ((name, *item) for name in parts for point in parts[name] for item in point.items()):
        if owners.setdefault(key, part) != part:
            raise UserError(f"{show(key, value)} in `{part}` is also in `{owners[key]}`. Keep one.")
        if key.partition(".")[0] in ("sweep", "output_dir"):
            raise UserError(f"{show(key, value)} cannot be swept, since all trials share it. Set it outside `sweep`.")
    return [
        {key: value for point in combination for key, value in point.items() if key not in pinned}
        for combination in itertools.product(*(points or [{}] for points in parts.values()))
    ]


def _grid_point(grid: Mapping[str, Any], values: tuple[Any, ...]) -> Point:
    """A value may be a mapping, whose keys another line of the grid may set too."""
    point: Point = {}
    for line, given in zip(grid, values, strict=True):
        for key, value in flatten({line: given}).items():
            if key in point:
                raise UserError(
                    f"{show(key, value)} is one of two values that `sweep.grid` sets at once. Keep one list."
                )
            point[key] = value
    return point


def _check_size(sweep: Sweep, grid_size: int, stages: range) -> None:
    every_layout = (layout for ranks in sweep.layouts for layout in _layouts(ranks, stages))
    layouts = sum(1 for _ in itertools.islice(every_layout, MOST_POINTS + 1))
    factors = (grid_size, len(sweep.trials), sweep.sample.count, layouts, len(sweep.seeds))
    size = math.prod(factor or 1 for factor in factors)
    if size > MOST_POINTS:
        raise UserError(
            f"The sweep has over {MOST_POINTS:,} points, which is more than `sweep.max_trials` can allow. "
            "Draw a few hundred with `sweep.sample`, or list fewer values."
        )
    if size > sweep.max_trials:
        raise UserError(
            f"The sweep has {size:,} points, which is more than {show('sweep.max_trials', sweep.max_trials)}. "
            "Draw some with `sweep.sample` in place of a grid, or raise the limit."
        )


def _divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


def _layouts(ranks: int, stages: range) -> Iterator[Point]:
    for replicas in reversed(_divisors(ranks)):
        for height in _divisors(ranks // replicas):
            sizes = dict(zip(LAYOUT_SIZES, (replicas, height, ranks // replicas // height), strict=True))
            yield from (sizes | {"deepspeed_zero.stage": stage} for stage in (stages if replicas > 1 else [0]))


def _layouts_with(pinned: Mapping[str, Any], ranks: list[int], stages: range) -> list[Point]:
    """Replacing one size in every layout would change its number of ranks."""
    every = [layout for count in ranks for layout in _layouts(count, stages)]
    fixed = {key: typed(value) for key, value in pinned.items() if every and key in every[0]}
    fitting = [layout for layout in every if all(layout[key] == value for key, value in fixed.items())]
    if every and not fitting:
        wanted = " and ".join(map(show, fixed, fixed.values()))
        raise UserError(f"None of {show('sweep.layouts', ranks)} has {wanted}, which --config gives. Change one.")
    return fitting


def _sampled(sample: Sample) -> list[Point]:
    space = dict(sorted(_distributions(sample.space)))
    if bool(space) != bool(sample.count):
        raise UserError("`sweep.sample` needs both a `space` and a `count`. Give the other.")
    primes = (number for number in itertools.count(2) if len(_divisors(number)) == 2)
    bases = dict(zip(space, primes, strict=False))

    def fraction(key: str, number: int) -> float:
        if sample.method == "random":
            return _uniform(sample.seed, key, number)
        return (_uniform(sample.seed, key, -1) + _mirrored(number, bases[key])) % 1

    return [
        flatten({key: _drawn(*space[key], fraction(key, number)) for key in space}) for number in range(sample.count)
    ]


def _distributions(space: Mapping[str, Any]) -> Iterator[tuple[str, tuple[str, list[Any]]]]:
    names = [key.rpartition(".")[0] for key in flatten(space)]
    for key, given in flatten(space).items():
        setting, (name, _, kind) = show(f"sweep.sample.space.{key}", given), key.rpartition(".")
        if kind not in _DISTRIBUTIONS or not name:
            raise UserError(
                f"{setting} names no distribution, as `{{uniform: [0, 1]}}` does. {suggest(kind, _DISTRIBUTIONS)}"
            )
        if names.count(name) > 1:
            raise UserError(f"{setting} is one of several distributions for `{name}`. Keep one.")
        if not isinstance(given, list) or not given:
            raise UserError(f"{setting} is not valid: it must be a list.")
        if kind == "choice":
            yield name, (kind, sorted(given, key=_place_among_choices))
            continue
        bounds, types = typed(given), (int,) if kind == "integer" else (int, float)
        are_numbers = len(bounds) == 2 and all(type(each) in types and math.isfinite(each) for each in bounds)
        if not are_numbers or bounds[0] > bounds[1] or (kind == "log_uniform" and bounds[0] <= 0):
            numbers = {"integer": "whole numbers", "log_uniform": "numbers above 0"}.get(kind, "numbers")
            raise UserError(f"{setting} is not valid: it must be two {numbers}, the lower first.")
        yield name, (kind, bounds)


def _place_among_choices(value: Any) -> tuple[float, str]:
    """The same for any order and spelling in the file."""
    plain = json.dumps(typed(value), sort_keys=True, default=str)
    return (typed(value), "") if type(typed(value)) in (int, float) else (math.inf, plain)


def _uniform(seed: int, key: str, number: int) -> float:
    """From the key's name, so that the order of the file does not matter."""
    return int.from_bytes(hashlib.sha256(f"{seed} {key} {number}".encode()).digest()[:6]) / 2**48


def _mirrored(number: int, base: int) -> float:
    """The number's digits, mirrored at the point."""
    return (number % base + _mirrored(number // base, base)) / base if number else 0.0


def _drawn(kind: str, values: list[Any], fraction: float) -> Any:
    if kind == "choice":
        return values[int(fraction * len(values))]
    low, high = values
    if kind == "integer":
        return low + int(fraction * (high - low + 1))
    exact = low * (high / low) ** fraction if kind == "log_uniform" else low + (high - low) * fraction
    # A narrow range, such as 0.99 to 0.999, needs more digits.
    digits = _DIGITS + (max(0, math.floor(math.log10(abs(high) / (high - low)))) if high and high > low else 0)
    return min(max(float(f"{exact:.{digits}g}"), low), high)
