"""The guard rule: refuses a compiled model that differs from its original, on the hardware that will train it."""

import logging
from pathlib import Path
from typing import Any

from ortsweep.errors import UserError
from ortsweep.guard.findings import Verdict
from ortsweep.ir.program import Program
from ortsweep.jobs.options import export_options, teacher_options
from ortsweep.machine import cpu_has_bfloat16, gpus, has_gpu_driver
from ortsweep.stages import stage
from ortsweep.store import by_content, hashes, products, records
from ortsweep.store.programs import load_program
from ortsweep.sweep.trial import Trial

logger = logging.getLogger(__name__)

_VERDICT = "verdict.json"
_OF_THE_KERNELS = {
    "executor",
    "device",
    "torch_compile",
    "fused_regions",
    "cuda_graphs",
    "deterministic",
    "allow_tf32",
    "allow_mismatch",
}


def guard(trial: Trial, threads: int = 1) -> Verdict | None:
    """Judges the trial's artifacts, and records the verdict. A mismatch raises UserError, unless it is allowed.

    Returns None if the layout is impossible, so that there is nothing to judge.
    """
    with stage("Checking the compiled model"), products.verdict(trial).making():
        program = load_program(trial.inputs.artifacts)
        verdict = None if program.obstacle else _shared_verdict(trial, program, threads)
        records.write(trial.inputs.verdict, verdict._asdict() if verdict else {})
    return verdict


def judge(trial: Trial, threads: int) -> Verdict:
    """Compares the trial's program with its original, whatever has been found before."""
    from ortsweep.guard import judging  # which imports torch

    export = None if trial.settings.model_path else export_options(trial)
    inputs = trial.inputs
    return judging.judge(trial.settings, inputs.artifacts, inputs.data.train, export, threads, teacher_options(trial))


def _shared_verdict(trial: Trial, program: Program, threads: int) -> Verdict:
    """Other data, seeds and ranks have the same, unless the verdict says that it rests on its data."""

    def make(folder: Path) -> list[str]:
        _accept(verdict := judge(trial, threads), trial.settings.allow_mismatch)
        records.write(folder / _VERDICT, {"verdict": verdict._asdict()})
        return ["data"] * verdict.is_of_this_data

    inputs, data = trial.inputs, {"data": hashes.of_training_data(trial.inputs.data)}
    folder = inputs.verdict.with_name(f".{inputs.verdict.stem}")
    if by_content.obtain(inputs.output_dir, "verdicts", _key(trial, program), folder, make, data):
        logger.info("This program has been judged before, with these kernels.")
    return Verdict(**records.read(folder / _VERDICT)["verdict"])


def _key(trial: Trial, program: Program) -> list[Any]:
    """The program, the code that it is compared with, and what chooses the kernels."""
    settings = trial.settings
    original: list[object] | None = None
    if not settings.model_path:
        export = products.exported_model(trial).receipt()
        original = [settings.model.model_dump(), products.of_module(trial), export and export.also_read]
        original.append(products.of_teacher(trial))
    if program.loss_form and (compiled := products.artifacts(trial).receipt()):
        original = [original, products.of_loss(trial), compiled.also_read]
    kernels = [settings.model_dump(include=_OF_THE_KERNELS), has_gpu_driver() and gpus(), cpu_has_bfloat16()]
    padding = program.lengths and [program.lengths.padding, program.lengths.has_gaps]
    return [program.key, program.narrow_forms, padding, original, kernels]


def _accept(verdict: Verdict, allows_mismatch: bool) -> None:
    if verdict.difference:
        if not allows_mismatch:
            raise UserError(f"{verdict.difference} {verdict.cause} To train it as it is, set `allow_mismatch: true`.")
        logger.warning("%s It trains all the same, because of `allow_mismatch: true`.", verdict.difference)
    elif verdict.unchecked:
        logger.warning("The model's gradients are not checked, because %s.", verdict.unchecked)
    else:
        logger.info("The compiled model agrees with %s, to %.1g.", verdict.judge, verdict.largest_error)
