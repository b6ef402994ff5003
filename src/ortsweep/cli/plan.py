"""`ortsweep plan`: ranks every layout and micro-batch for some number of ranks, without running any of them."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ortsweep.config import keys
from ortsweep.config.search import MOST_RANKS
from ortsweep.console.lines import aligned, figure
from ortsweep.errors import UserError
from ortsweep.forecasting.forecast import Forecast, forecast
from ortsweep.forecasting.links import Link
from ortsweep.jobs.forecast import measure_network, seating_here, seating_on_site, tried_for_mixing
from ortsweep.jobs.prepare import prepare
from ortsweep.logs import progress, terminal
from ortsweep.memory.capacity import Capacity
from ortsweep.memory.prediction import in_words, predict
from ortsweep.report.layouts import label_of
from ortsweep.slurm.geometry import geometry_of
from ortsweep.slurm.site import Site
from ortsweep.sweep.expand import plan_sweep
from ortsweep.sweep.points import LAYOUT_SIZES, divisors
from ortsweep.sweep.trial import Trial

_MOST_ROWS = 20
_CHOSEN = (*LAYOUT_SIZES, "deepspeed_zero.stage", "batch_size")


def plan(
    recipe: Trial,
    ranks: int,
    cores: int,
    shares_cores: bool,
    site: Site | None,
    gigabits: float | None,
    shows_all: bool,
) -> list[Forecast]:
    """Prints the ways to train `recipe` on so many ranks, the fastest first, and returns them.

    Without `shares_cores`, ranks beyond this machine's `cores` are taken to have machines of their own. `gigabits`
    takes the place of the measured speed between machines.
    """
    is_at_hand = not site and (shares_cores or ranks <= cores)
    capacity = site.capacity if site else replace(Capacity.of_this_machine(), is_cluster=not is_at_hand)
    real_output = Path(recipe.settings.output_dir)
    with tempfile.TemporaryDirectory(prefix="ortsweep-plan-") as scratch:
        candidates = [trial.moved(Path(scratch)) for trial in candidates_for(recipe, ranks, site)]
        obstacles = {}
        for trial in {each.inputs.artifacts: each for each in candidates}.values():
            settings = trial.settings
            progress.info(
                "Compiling for TP%d PP%d.", settings.horizontal_parallel_size, settings.pipeline_parallel_size
            )
            if obstacle := prepare(trial, real_output, cores).obstacle:
                obstacles[trial.inputs.artifacts] = obstacle
        possible = [trial for trial in candidates if trial.inputs.artifacts not in obstacles]
        if not (fitting := [trial for trial in possible if capacity.holds(trial.settings, trial.footprint)]):
            reason = "None fits in memory. Try more ranks, or `recompute_activations: true`."
            raise UserError(f"No layout of {ranks} ranks can run. {reason if possible else obstacles.popitem()[1]}")
        network = measure_network(fitting, cores, real_output, is_at_hand)
        seating_of = partial(seating_on_site, site) if site else partial(seating_here, cores, is_at_hand)
        if gigabits:
            network = replace(network, far=Link(network.far.latency, gigabits * 1e9 / 8, gigabits * 1e9 / 8))
            network = network if site else replace(network, near=network.far)
        found = forecast(fitting, network, seating_of)
        lines = _table(found if shows_all else found[:_MOST_ROWS], capacity)
        if tried_for_mixing(found[0].trial, cores):
            lines += ["This model's samples affect each other, so another micro-batch also gives other weights."]
    lines += [f"--all shows the {len(found) - _MOST_ROWS} slower ones."] * (len(found) > _MOST_ROWS and not shows_all)
    lines += [f"{len(possible) - len(fitting)} more do not fit in memory."] * (len(possible) > len(fitting))
    lines += [f"Impossible: {each}" for each in dict.fromkeys(obstacles.values())]
    where = "on this machine" if is_at_hand else "if each rank is as fast as it is alone on this machine"
    links = f"{network.near} within a node, and {network.far} between nodes" if site else str(network.near)
    lines += ["", f"These are forecasts, {where}. The link is taken to have {links}.", "For the fastest, set:"]
    settings_of_best = {key: keys.get(found[0].trial.config, key) for key in ("global_batch_size", *_CHOSEN)}
    terminal.info("%s", "\n".join([*lines, *_as_yaml(settings_of_best, found[0].trial)]))
    return found


def candidates_for(recipe: Trial, ranks: int, site: Site | None) -> list[Trial]:
    """The recipe in each layout and micro-batch that divide its global batch."""
    if not 1 <= ranks <= MOST_RANKS:
        raise UserError(f"--ranks {ranks} is not valid: it must be from 1 to {MOST_RANKS:,}.")
    derived = ("num_train_steps", "gradient_accumulation_steps", "pipeline_partition_cut_list", *_CHOSEN)
    sweep = {"layouts": [ranks], "grid": {"batch_size": divisors(int(recipe.settings.global_batch_size or 0))}}
    changes = dict.fromkeys(derived) | {"deepspeed_zero.stage": 3, "fit_memory": False, "sweep": sweep}
    config = keys.overridden(recipe.config, changes)
    return list(plan_sweep(config, check=partial(geometry_of, site) if site else None).trials.values())


def _table(forecasts: Sequence[Forecast], capacity: Capacity) -> list[str]:
    rows = [["#", "layout", "micro-batch", "seconds", "samples/s", "communicating", "memory of a rank"]]
    for place, each in enumerate(forecasts, 1):
        settings = each.trial.settings
        stages = predict(settings, each.trial.footprint, capacity.uses_gpus(settings))
        speed = [
            f"{each.seconds:.3g}",
            figure(each.samples_per_second),
            f"{each.seconds_communicating / each.seconds:.0%}",
        ]
        memory = in_words(max(stage.gpu or stage.host for stage in stages))
        rows.append([str(place), label_of(each.trial), str(settings.batch_size), *speed, memory])
    return aligned(rows)


def _as_yaml(values: Mapping[str, Any], trial: Trial) -> list[str]:
    changed = {key: value for key, value in values.items() if value != keys.DEFAULTS[key]}
    if trial.settings.deepspeed_zero.stage:  # which wants its backend named
        changed["sharding.communication_backend"] = trial.settings.backend
    parts = ((*key.partition("."), value) for key, value in changed.items())
    return [f"  {top}: {{{inner}: {value}}}" if inner else f"  {top}: {value}" for top, _, inner, value in parts]
