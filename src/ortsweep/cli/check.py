"""`ortsweep check`: every stage before training, run in a temporary output folder."""

import math
import tempfile
from collections.abc import Iterable
from pathlib import Path

from ortsweep.data.loader.feed import Feed
from ortsweep.data.shards.pb import listing
from ortsweep.data.shards.reader import Shards
from ortsweep.errors import UserError, list_some
from ortsweep.files import remove
from ortsweep.ir.program import Program, torch_obstacle
from ortsweep.jobs.prepare import prepare
from ortsweep.logs import terminal
from ortsweep.store.description import read_description
from ortsweep.sweep.plan import Plan
from ortsweep.sweep.trial import Trial


def check(plan: Plan, threads: int) -> int:
    """Runs every stage before training, prints what would train, and returns how many trials can."""
    sharing: dict[Path, list[Trial]] = {}
    for trial in plan.trials.values():
        sharing.setdefault(trial.inputs.artifacts, []).append(trial)
    for each in plan.skipped:
        terminal.info("Skipped  %s", each.reason)
    possible, obstacle = 0, None
    with tempfile.TemporaryDirectory(prefix="ortsweep-check-") as scratch:
        for group in sharing.values():
            try:
                obstacle = _check_group(group, Path(scratch), threads)
            except UserError as error:
                # The temporary folder is gone by the time the message is read.
                message = str(error).replace(scratch, group[0].settings.output_dir)
                raise UserError(f"{message} (In the trial {group[0].name}.)" if len(sharing) > 1 else message) from None
            possible += 0 if obstacle else len(group)
    if not possible:
        raise UserError(f"No trial can run. {obstacle}")
    return possible


def _check_group(group: list[Trial], scratch: Path, threads: int) -> str | None:
    """The trials share their artifacts, but those need not say which test shards each trial has."""
    moved = [trial.moved(scratch) for trial in group]
    program = prepare(moved[0], Path(group[0].settings.output_dir), threads)
    tests = {folder: Shards(folder) for trial in moved if (folder := trial.inputs.data.test)}
    validations = {folder: Shards(folder) for trial in moved if (folder := trial.inputs.data.validation)}
    for shards in (tests | validations).values():
        Feed(shards, program.inputs).check_whole_numbers()
    if lacking := torch_obstacle(program.stages):
        if any(trial.settings.is_bound_to_torch for trial in group):
            raise UserError(lacking)
        if any(trial.settings.executor == "auto" and trial.settings.device != "cpu" for trial in group):
            terminal.warning("On a GPU this model needs `--sdm conda`. %s", lacking)
    for trial in {each.inputs.verdict: each for each in moved}.values():
        _guard_here(trial, threads)
    remove(moved[0].inputs.artifacts)
    if not program.obstacle:
        terminal.info("\n".join(_describe(moved[0], program, tests.values(), [trial.name for trial in group])))
    return program.obstacle


def _guard_here(trial: Trial, threads: int) -> None:
    """On the CPU, since this may be a login node. The workflow repeats it where the trials run."""
    from ortsweep.jobs.guard import guard

    guard(Trial(trial.settings.model_copy(update={"device": "cpu"})), threads)


def _describe(trial: Trial, program: Program, tests: Iterable[Shards], names: list[str]) -> list[str]:
    def weights(shapes: dict[str, list[int]]) -> str:
        return f"{sum(map(math.prod, shapes.values())):,} weights in {len(shapes)} tensors: {list_some(shapes, 4)}"

    train = Shards(trial.inputs.data.train)
    rows = [
        ("Model", f"{trial.settings.model_name}, with the loss {trial.settings.loss}"),
        ("Trained", weights(program.trainable)),
        ("Frozen", program.frozen and weights(program.frozen)),
        ("Train", f"{len(train):,} samples of {listing(train.features)}"),
        ("Test", ", ".join(f"{len(shards):,} samples" for shards in tests) or "none"),
        ("Classes", list_some(read_description(trial.inputs.data.converted).get("classes", []))),
        ("Trials", list_some(names)),
    ]
    return [f"{title:<8} {text}" for title, text in rows if text] + [""]
