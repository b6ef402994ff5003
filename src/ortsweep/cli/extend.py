"""`ortsweep extend`: a new trial that continues a finished one."""

import contextlib
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ortsweep import SNAKEFILE
from ortsweep.checkpoint.format import Checkpoint
from ortsweep.cli.finished import finished_trial
from ortsweep.config import keys
from ortsweep.config.metrics import shown_figures
from ortsweep.config.parse import parse
from ortsweep.console.lines import aligned, figure
from ortsweep.errors import UserError
from ortsweep.logs import terminal
from ortsweep.store import products, records
from ortsweep.store.compiled import is_language_model
from ortsweep.sweep.expand import plan_sweep
from ortsweep.sweep.extensions import extensions_of
from ortsweep.sweep.plan import Plan
from ortsweep.sweep.trial import Trial

_WARMUP = {"lr_params.warmup_ratio", "lr_params.warmup_updates"}


def extend(folder: Path, updates: int, changes: dict[str, Any], snakemake_options: Sequence[str]) -> bool:
    """Runs a new trial that continues the one in `folder` for `updates` more. Returns whether Snakemake succeeded.

    `changes` has dotted keys. The other settings stay as they were.
    """
    parent, start = finished_trial(folder)
    with contextlib.chdir(start):
        trial = extension_of(parent, updates, changes)
        trial.freeze()
    rates = trial.settings.lr_params
    warmup = "warmup_updates" if rates.warmup_updates else "warmup_ratio"
    terminal.info(
        "%s continues %s for %d updates, on a schedule of their own: %s.",
        *(trial.name, parent.name, updates),
        ", ".join(f"{key} {getattr(rates, key)}" for key in ("warmup_mode", "initial_lr", warmup, "min_lr")),
    )
    options = [*snakemake_options] or ["--cores", "all"]
    # Only this trial is the target, so the sweep's summary and winner stay.
    command = [sys.executable, "-m", "snakemake", "--snakefile", SNAKEFILE, "--configfile", str(trial.paths.config)]
    command += ["--rerun-incomplete", *options, "--", str(trial.folder / records.PRUNING)]
    snakemake = subprocess.Popen(command, cwd=start)
    while snakemake.poll() is None:
        with contextlib.suppress(KeyboardInterrupt):  # Snakemake gets it too, and must have time to save and unlock
            snakemake.wait()
    if snakemake.returncode == 0 and (evaluation := start / trial.folder / records.EVALUATION).exists():
        if reason := (outcome := records.read(evaluation))["reason"]:
            remedy = " --patience 0 turns that off." * (outcome["status"] == "completed")
            terminal.warning("%s did not make all of them: %s.%s", trial.name, reason, remedy)
        with contextlib.chdir(start):
            terminal.info("%s", "\n".join(_figures_beside(parent, trial)))
            terminal.info("Its results are in %s.", evaluation.parent)
            _add_to_report(trial)
    return snakemake.returncode == 0


def _figures_beside(parent: Trial, trial: Trial) -> list[str]:
    before, after = records.read(parent.folder / records.TRAINING), records.final_records(trial.folder)
    if not products.evaluation(parent).fault():  # or its figures are from other data or other code
        before = records.final_records(parent.folder)
    names = shown_figures(trial.settings.figures, is_language_model(trial.inputs.artifacts, trial.settings.model.task))
    names = ["updates", *(name for name in names if after.get(name) is not None)]
    return aligned([["", "before", "after"], *([x, figure(before.get(x)), figure(after[x])] for x in names)])


def _add_to_report(trial: Trial) -> None:
    from ortsweep.report.page import write_report

    plan = Plan.latest(Path(trial.settings.output_dir))
    report = plan.output_dir / "report.html"
    if report.exists() and any(each.trial.name == trial.name for each in extensions_of(plan)):
        write_report(plan)
        terminal.info("Report: %s", report.resolve())


def extension_of(parent: Trial, updates: int, changes: dict[str, Any]) -> Trial:
    """Returns a trial that starts from the parent's final checkpoint and makes `updates` more, with `changes`."""
    if updates < 1:
        raise UserError(f"--updates {updates} is not valid: it must be at least 1.")
    if not (parent.folder / records.TRAINING).is_file():
        raise UserError(f"{parent.name} is not in {parent.folder.parent}. Extend it where it was trained.")
    outcome = records.read(parent.folder / records.TRAINING)
    if outcome["status"] != "completed":
        raise UserError(f"{parent.name} {outcome['status']}, so there is nothing to continue. Name another trial.")
    final = Checkpoint.at(parent.paths.checkpoints, outcome["updates"])
    if damage := final.damage():
        raise UserError(
            f"{final.folder} cannot be used: {damage}. If `retention.keep_trials` removed it, give the trial's "
            "model.onnx as `model_path`, which continues without the optimizer's state."
            + " `ortsweep export` makes that file."
            * parent.paths.has_adapters
        )
    length = {"num_updates": final.update + updates, "num_train_steps": None, "num_epochs": None}
    if _WARMUP & changes.keys():  # either replaces the other
        changes = dict.fromkeys(_WARMUP) | changes
    config = keys.overridden(parent.config, length | {"checkpoint_to_load_path": str(final.folder)} | changes)
    if parse(config).lr_params.warmup_mode != "None":
        config = keys.overridden(config, {"lr_params.start_update": final.update})
    plan = plan_sweep(config)
    for warning in plan.warnings:
        terminal.warning("%s", warning)
    (trial,) = plan.trials.values()
    return trial
