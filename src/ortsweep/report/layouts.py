"""Compares the layouts of one recipe with its single process."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ortsweep.ir.model_file import read_weight
from ortsweep.ir.program import Program
from ortsweep.report.results import Result
from ortsweep.report.tables import read_losses
from ortsweep.store.programs import load_program
from ortsweep.sweep.recipes import recipe_of, rivals_for_speed
from ortsweep.sweep.trial import Trial

MOST_ROWS = 48
_IN_UPDATES = ("compute", "communication", "optimizer", "data")


@dataclass(frozen=True)
class Layout:
    """A row of the report's comparison of layouts."""

    label: str
    result: Result
    ranks: int
    efficiency: float | None
    """Throughput for each GPU, or for each thread on CPUs, as a share of the single process's."""
    agrees_until: int | None
    """The last update before its loss first parts from the single process's."""
    distance: float | None
    """How far all its weights are from the single process's, relative to their norm."""
    shares: dict[str, float]
    """The share of an update's time that each activity takes."""


def compare_layouts(results: Sequence[Result]) -> list[Layout]:
    """Compares the trials of the best recipe that ran under several layouts or micro-batch sizes, fastest first."""
    recipes: dict[object, list[tuple[Trial, Result]]] = {}
    for result in results:
        if result.trial and result.status == "completed":
            recipes.setdefault(rivals_for_speed(result.trial), []).append((result.trial, result))
    compared = next((group for group in recipes.values() if len(group) > 1), [])
    compared.sort(key=lambda pair: -pair[1].found["samples_per_second"])
    single = next((pair for pair in compared if pair[0].settings.ranks == 1), None)
    varies = len({trial.settings.batch_size for trial, _ in compared}) > 1
    rows: list[Layout] = []
    for trial, result in compared[:MOST_ROWS]:
        seconds = {key: result.found["seconds"][key] for key in _IN_UPDATES}
        shares = {key: value / (sum(seconds.values()) or 1) for key, value in seconds.items()}
        efficiency = single and _speed_of_a_unit(trial, result) / (_speed_of_a_unit(*single) or math.nan)
        label = label_of(trial) + f", micro-batch {trial.settings.batch_size}" * varies
        if any(row.label == label for row in rows):
            label += f" ({trial.name[-4:]})"
        alike = single if single and recipe_of(trial) == recipe_of(single[0]) else None
        distance = alike and distance_between(_weights_of(trial), _weights_of(alike[0]))
        rows.append(
            Layout(
                label,
                result,
                trial.settings.ranks,
                efficiency,
                alike and _agrees_until(trial, alike[0]),
                distance,
                shares,
            )
        )
    return rows


def label_of(trial: Trial) -> str:
    """The trial's layout in a few words, such as "DP2 TP2 ZeRO-1"."""
    settings = trial.settings
    sizes = {"DP": settings.data_parallel_size, "TP": settings.horizontal_parallel_size}
    words = [f"{word}{size}" for word, size in (sizes | {"PP": settings.pipeline_parallel_size}).items() if size > 1]
    words += [f"ZeRO-{settings.deepspeed_zero.stage}"] * bool(settings.deepspeed_zero.stage)
    words += ["recomputing"] * settings.recompute_activations
    words += [settings.sharding.compression_method] * settings.sharding.enable_gradient_compression
    return " ".join(words) or "one process"


def _speed_of_a_unit(trial: Trial, result: Result) -> float:
    found = result.found
    return float(
        found["samples_per_second"] / trial.settings.ranks / (1 if found["device"] == "cuda" else found["threads"])
    )


def _agrees_until(trial: Trial, single: Trial) -> int:
    own, reference = read_losses(trial.folder).align(read_losses(single.folder), join="inner")
    agrees = np.isclose(own, reference, 1e-3, 0) | np.isclose(reference, own, 1e-3, 0)
    return int(max(own.index[np.logical_and.accumulate(agrees)], default=0))


def _weights_of(trial: Trial) -> tuple[Path, Program]:
    return trial.paths.weights, load_program(trial.inputs.artifacts)


def distance_between(*sides: tuple[Path, Program]) -> float:
    """The distance between two models' trained weights, relative to the second's norm. Reads a tensor at a time."""
    apart = size = 0.0
    for name in sides[1][1].trainable:
        own, reference = (read_weight(*side, name).astype(np.float64) for side in sides)
        apart, size = apart + np.square(own - reference).sum(), size + np.square(reference).sum()
    return math.sqrt(apart / size) if size else 0.0
