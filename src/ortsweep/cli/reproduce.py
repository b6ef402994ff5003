"""`ortsweep reproduce`: trains a finished trial again, from its sources, and compares."""

import contextlib
import tempfile
from pathlib import Path
from typing import Any

from ortsweep.cli.finished import finished_trial
from ortsweep.config import keys
from ortsweep.config.values import flatten
from ortsweep.errors import UserError
from ortsweep.files import data_of
from ortsweep.ir.program import Program
from ortsweep.jobs.guard import guard
from ortsweep.jobs.prepare import prepare
from ortsweep.jobs.train import train
from ortsweep.logs import terminal
from ortsweep.report.layouts import distance_between
from ortsweep.store import records
from ortsweep.store.sources import check_sources
from ortsweep.sweep.trial import Trial

_COMPARED = ("hashes", "packages", "code", "hardware")


def reproduce(folder: Path, destination: Path | None, threads: int) -> bool:
    """Trains a finished trial again in `destination`, and returns whether the weights are identical."""
    original, start = finished_trial(folder)
    folder, before = folder.resolve(), records.read(folder / records.PROVENANCE)
    if destination and destination.exists() and any(destination.iterdir()):
        raise UserError(f"{destination} is not empty, and a rerun must start from nothing. Name a new folder.")
    with contextlib.ExitStack() as cleanup:
        output = destination or Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="ortsweep-reproduce-")))
        elsewhere = {"output_dir": str(output.resolve()), "checkpoints_dir": None, "log_dir": None}
        cleanup.enter_context(contextlib.chdir(start))
        trial = Trial.from_config(keys.overridden(original.config, elsewhere))
        check_sources(trial.settings, trial.paths)
        program = prepare(trial, Path(original.settings.output_dir), threads)
        if program.lengths and program.lengths.padding:
            guard(trial, threads)  # which decides whether the padding is skipped
        trial.freeze()
        train(trial, before["hardware"]["threads"] * trial.settings.ranks)
        after = records.read(trial.folder / records.PROVENANCE)
        of_weights = [trial.paths.weights.name, data_of(trial.paths.weights).name]
        if all(before["hashes"].get(name) == after["hashes"].get(name) for name in of_weights):
            terminal.info("The weights of %s are identical.", trial.name)
            return True
        terminal.info("The weights of %s differ%s.", trial.name, _by_how_much(folder, trial, program))
    differences = _differences(before, after, ["hardware.host", *(f"hashes.{name}" for name in of_weights)])
    terminal.info("%s", "\n".join(differences) or "Nothing that is recorded of the environment differs.")
    return False


def _by_how_much(folder: Path, trial: Trial, program: Program) -> str:
    earlier, new = folder / trial.paths.weights.name, trial.paths.weights
    if not earlier.is_file() or earlier.stat().st_size != new.stat().st_size:
        return ""
    return f", by {distance_between((new, program), (earlier, program)):.1e} of their norm"


def _differences(before: dict[str, Any], after: dict[str, Any], ignored: list[str]) -> list[str]:
    old, new = (flatten({key: record[key] for key in _COMPARED}) for record in (before, after))
    changed = (key for key in old | new if old.get(key) != new.get(key) and key not in ignored)
    return [f"  {key}: {old.get(key)} then, {new.get(key)} now" for key in changed]
