"""The forecast rule, which picks `sweep.best_layouts`, and what it shares with `ortsweep plan`."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ortsweep.forecasting.forecast import Forecast, Seating, forecast
from ortsweep.forecasting.links import Link, Network, measure_link
from ortsweep.parallel.launcher.local import launch
from ortsweep.slurm.geometry import geometry_of, uses_gpus
from ortsweep.slurm.site import Site
from ortsweep.store import records
from ortsweep.store.compiled import read_program
from ortsweep.sweep.plan import Plan
from ortsweep.sweep.recipes import rivals_for_speed
from ortsweep.sweep.trial import Trial

if TYPE_CHECKING:
    from ortsweep.parallel.backends.base import Backend

logger = logging.getLogger(__name__)

_MOST_RANKS_MEASURED = 4


def choose_layouts(plan: Plan, cores: int, site: Site | None) -> None:
    """Writes the plan's forecast file, which leaves out all but the fastest few of each recipe and number of ranks."""
    with plan.forecast_product().making():
        unranked = replace(plan, best_layouts=0)
        trials = [trial for trial in plan.trials.values() if not unranked.obstacle_of(trial)]
        network = measure_network(trials, cores, plan.output_dir) if trials else None
        seating = partial(seating_on_site, site) if site else partial(seating_here, cores, True)
        found = forecast(trials, network, seating) if network else []
        record = {"seconds": {each.trial.name: each.seconds for each in found}}
        records.write(
            plan.forecast_file, record | {"left_out": _left_out(found, plan.best_layouts, _mixing_of(trials, cores))}
        )


def _mixing_of(trials: Sequence[Trial], threads: int) -> dict[str, bool]:
    """Whether the samples of each recipe affect each other. The guard says so only of the layouts that are chosen."""
    recipes: dict[str, list[Trial]] = {}
    for trial in trials:
        recipes.setdefault(trial.identity.recipe, []).append(trial)
    found: dict[Path, bool] = {}
    for group in recipes.values():
        matters = len({each.settings.batch_size for each in group}) > 1 and not group[0].settings.is_perf_test
        if matters and group[0].inputs.verdict not in found:
            found[group[0].inputs.verdict] = tried_for_mixing(group[0], threads)
    return {recipe: found.get(group[0].inputs.verdict, False) for recipe, group in recipes.items()}


def tried_for_mixing(trial: Trial, threads: int) -> bool:
    """Runs the guard's test of whether the micro-batch's size changes what the trial learns.

    A Hugging Face model may be too large for this job, and mixes its samples through its buffers if at all.
    """
    if trial.settings.model.huggingface:
        return bool(read_program(trial.inputs.artifacts)["state"])
    from ortsweep.guard.mixing import Mixing

    settings = Trial.from_shared_settings(trial.shared_settings("guards")).settings
    return Mixing(settings, trial.inputs.artifacts, trial.inputs.data.train, threads).in_training()


def _left_out(forecasts: Sequence[Forecast], kept: int, mixing: Mapping[str, bool]) -> dict[str, str]:
    """All seeds of a point get the place of the first, so that they stay together."""
    rivals: dict[object, list[Forecast]] = {}
    for each in forecasts:
        recipe = rivals_for_speed(each.trial, mixing[each.trial.identity.recipe])
        rivals.setdefault((recipe, each.trial.settings.ranks), []).append(each)
    places: dict[str, tuple[int, float]] = {}
    for group in rivals.values():
        for place, each in enumerate(group, 1):
            places.setdefault(each.trial.identity.point, (place, each.seconds / group[0].seconds))
    return {
        each.trial.name: f"It is forecast to take {ratio:.2f} times as long as the fastest layout, which puts it in "
        f"place {place}, and `sweep.best_layouts` is {kept}."
        for each in forecasts
        for place, ratio in [places[each.trial.identity.point]]
        if place > kept
    }


def seating_here(cores: int, shares_cores: bool, trial: Trial) -> Seating:
    """All ranks are on one machine. Without `shares_cores`, each is taken to have a core however many they are."""
    ranks, on_gpus = trial.settings.ranks, bool(_gpus_for(trial))
    is_crowded = shares_cores and ranks > cores and not on_gpus
    return Seating(max(1, cores // ranks), ranks, cores if is_crowded else None, on_gpus)


def seating_on_site(site: Site, trial: Trial) -> Seating:
    """The ranks are where the trial's job would have them."""
    geometry = geometry_of(site, trial)
    return Seating(geometry.cpus_per_task, geometry.tasks_per_node, on_gpus=uses_gpus(site, trial))


def measure_network(trials: Sequence[Trial], cores: int, output_dir: Path, shares_cores: bool = True) -> Network:
    """Measures the link among ranks on this machine. That between nodes is the preflight's, if one has measured it."""
    largest = max(trials, key=lambda trial: trial.settings.ranks)
    gpus, backend = _gpus_for(largest), largest.settings.backend
    at_hand = gpus or (largest.settings.ranks if shares_cores else cores)
    ranks = max(2, min(largest.settings.ranks, at_hand, _MOST_RANKS_MEASURED))
    if backend == "nccl" and gpus < 2:
        logger.warning("NCCL cannot be timed without two GPUs, so gloo stands in for it, which is much slower.")
        backend = "gloo"
    near = launch(_measure, gpus, ranks=ranks, backend=backend)[0]
    far = records.read_if_whole(output_dir / "preflight.json").get("link")
    return Network(near, Link(**far) if far else near)


def _measure(backend: "Backend", gpus: int) -> Link:
    import torch

    if gpus:
        torch.cuda.set_device(backend.rank % gpus)
    return measure_link(backend, on_gpu=bool(gpus))


def _gpus_for(trial: Trial) -> int:
    import torch

    return 0 if trial.settings.device == "cpu" else torch.cuda.device_count()
