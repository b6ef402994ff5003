"""`ortsweep check`: every stage before training, run in a temporary output folder."""

import math
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ortsweep.cli.memory import describe_memory
from ortsweep.cli.sample import describe_sample
from ortsweep.cli.starts import check_starts
from ortsweep.compiler.targets.on_demand import Targets
from ortsweep.config import keys
from ortsweep.config.values import show
from ortsweep.data.context import NO_LIMIT, limit_key
from ortsweep.data.shards.pb import listing
from ortsweep.data.shards.reader import Shards
from ortsweep.errors import UserError, list_some
from ortsweep.files import remove
from ortsweep.ir.program import Program
from ortsweep.ir.teacher import unprefixed
from ortsweep.jobs.prepare import prepare
from ortsweep.logs import terminal
from ortsweep.memory.capacity import Capacity, expected_targets
from ortsweep.memory.remedies import memory_obstacle
from ortsweep.store.compiled import check_figures
from ortsweep.store.description import read_description
from ortsweep.store.programs import lengths_to_run, runs_unpadded
from ortsweep.sweep.plan import Plan
from ortsweep.sweep.trial import Trial


def check(plan: Plan, threads: int, capacity: Capacity) -> int:
    """Runs every stage before training, prints what would train and in how much memory, and counts those trials."""
    sharing: dict[Path, list[Trial]] = {}
    for trial in plan.trials.values():
        sharing.setdefault(trial.inputs.artifacts, []).append(trial)
    for each in plan.skipped:
        terminal.info("Skipped  %s", each.reason)
    obstacles: list[str | None] = []
    with tempfile.TemporaryDirectory(prefix="ortsweep-check-") as scratch:
        for group in sharing.values():
            try:
                obstacles += _check_group(group, Path(scratch), threads, capacity)
            except UserError as error:
                # The temporary folder is gone by the time the message is read.
                message = str(error).replace(scratch, group[0].settings.output_dir)
                raise UserError(f"{message} (In the trial {group[0].name}.)" if len(sharing) > 1 else message) from None
    if all(obstacles):
        raise UserError(f"No trial can run. {obstacles[-1]}")
    return obstacles.count(None)


def _check_group(group: list[Trial], scratch: Path, threads: int, capacity: Capacity) -> list[str | None]:
    """Returns each trial's obstacle. They share their artifacts, but need not share their test shards."""
    moved = [trial.moved(scratch) for trial in group]
    settings = [each.settings for each in group]
    program = prepare(moved[0], Path(group[0].settings.output_dir), threads, expected_targets(settings, capacity))
    for trial in moved:
        check_figures(trial.settings, trial.inputs.artifacts)
    tests = {folder: Shards(folder) for trial in moved if (folder := trial.inputs.data.test)}
    if not program.obstacle:
        check_starts(group, moved, program)
    may_use_torch = any(each.settings.executor != "onnxruntime" or each.settings.is_bound_to_torch for each in group)
    if may_use_torch and (lacking := Targets(moved[0].inputs.artifacts, program).torch_obstacle()):
        if any(trial.settings.is_bound_to_torch for trial in group):
            raise UserError(lacking)
        if any(trial.settings.executor == "auto" and trial.settings.device != "cpu" for trial in group):
            terminal.warning("On a GPU this model needs `--sdm conda`. %s", lacking)
    footprint, fitted = moved[0].footprint, {each.name: each.settings_on(capacity) for each in moved}
    too_large = {name: found for name, each in fitted.items() if (found := memory_obstacle(each, footprint, capacity))}
    obstacles = [program.obstacle or too_large.get(trial.name) for trial in group]
    for trial in {each.inputs.verdict: each for each in moved if each.name not in too_large}.values():
        _guard_here(trial, threads)
    memory = [*describe_memory(moved, footprint, capacity, too_large)]
    remove(moved[0].inputs.artifacts)
    if not program.obstacle:
        lines = _describe(moved[0], program, tests.values(), group)
        terminal.info("\n".join([*lines, *memory, ""]))
    return obstacles


def _guard_here(trial: Trial, threads: int) -> None:
    """On the CPU, since this may be a login node. The workflow repeats it where the trials run."""
    from ortsweep.jobs.guard import guard

    guard(Trial(trial.settings.model_copy(update={"device": "cpu"})), threads)


def _describe(trial: Trial, program: Program, tests: Iterable[Shards], group: list[Trial]) -> list[str]:
    def weights(shapes: dict[str, list[int]]) -> str:
        return f"{sum(map(math.prod, shapes.values())):,} weights in {len(shapes)} tensors: {list_some(shapes, 4)}"

    def count(shards: Shards) -> str:
        groups = f"{len(shards) // program.together:,} rows in " * (program.together > 1)
        return f"{groups}{len(shards):,} samples"

    train, description = Shards(trial.inputs.data.train), read_description(trial.inputs.data.converted)
    data = trial.settings.data
    rows = [
        ("Model", f"{trial.settings.model_name}, with the loss {trial.settings.loss}"),
        ("Chosen", _describe_choices(group)),
        ("Trained", weights(program.trainable)),
        ("Frozen", program.frozen and weights(program.frozen)),
        ("Teacher", program.teacher and f"{trial.settings.teacher}, with {weights(unprefixed(program.teacher))}"),
        ("Train", f"{count(train)} of {listing(train.features)}"),
        ("Context", data and data.has_automatic_context and _describe_context(description, "context")),
        ("Targets", _describe_context(description, "target_context")),
        ("Test", ", ".join(map(count, tests)) or "none"),
        ("Classes", list_some(description.get("classes", []))),
        *describe_sample(trial.inputs.data.converted, train),
        ("Padding", _describe_padding(program, trial.inputs.verdict)),
        ("Trials", list_some(each.name for each in group)),
    ]
    return [f"{title:<8} {text}" for title, text in rows if text]


def _describe_choices(group: list[Trial]) -> str:
    """The defaults that these trials got for their model."""
    chosen = (show(key, keys.get(trial.config, key)) for trial in group for key in trial.chosen)
    return ", ".join(dict.fromkeys(chosen))


def _describe_context(description: Mapping[str, Any], key: str) -> str | None:
    """What an automatic length came to."""
    if not (limit := description.get(limit_key(key))):
        return None
    bound = "The model sets no limit" if limit == NO_LIMIT else f"The limit is {limit:,}"
    return f"{description[key]:,} tokens, chosen from the data. {bound}."


def _describe_padding(program: Program, verdict: Path) -> str | None:
    if lengths_to_run(program, verdict):
        return f"skipped: texts run {'unpadded' if runs_unpadded(verdict) else 'in groups of similar length'}"
    if program.lengths and program.lengths.padding and verdict.exists():
        return "kept, since the guard could not confirm that the model trains alike without it"
    return None
