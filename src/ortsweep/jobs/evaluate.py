"""The evaluation rule: the figures of the weights in a trial's `model.onnx`."""

import math
from typing import Any

from ortsweep.config.metrics import on_validation_data
from ortsweep.errors import OutOfGpuMemory
from ortsweep.evaluation.evaluator import Evaluator
from ortsweep.ir.model_file import read_weights
from ortsweep.ir.program import Program
from ortsweep.jobs.attempts import full_gpu_mark
from ortsweep.runtime.device import choose_machine
from ortsweep.runtime.local_gpus import least_busy_gpus_first
from ortsweep.runtime.out_of_memory import explaining_lack_of_memory
from ortsweep.store import hashes, records
from ortsweep.sweep.trial import Trial


def evaluate(trial: Trial, threads: int = 1) -> None:
    training = records.read(trial.folder / records.TRAINING)
    result = {"status": training["status"], "reason": training["reason"], "samples": 0}
    result["update"] = training.get("exported_update", 0)
    if trial.watched_folder and training["status"] == "completed":
        full_gpu_mark(trial).unlink(missing_ok=True)
        try:
            with least_busy_gpus_first(trial.settings), explaining_lack_of_memory(trial):
                result |= _measure(trial, threads)
        except OutOfGpuMemory:
            full_gpu_mark(trial).touch()
            raise
        for name in ("validation_loss", "test_loss"):
            if not math.isfinite(result.get(name, 0)):
                result |= {"status": "diverged", "reason": f"the {name.replace('_', ' ')} is {result[name]}"}
    records.write(trial.folder / records.EVALUATION, result | {"hashes": hashes.of_held_out_data(trial)})


def _measure(trial: Trial, threads: int) -> dict[str, Any]:
    program = Program.load(trial.artifacts_folder)
    machine = choose_machine(trial.settings, program.stages, threads)
    weights = read_weights(trial.folder / records.MODEL, program)
    found: dict[str, Any] = {}
    if trial.validation_folder:
        figures = Evaluator(trial, trial.validation_folder, program, machine).measure(weights)
        found |= {on_validation_data(name): value for name, value in figures.items()}
    if trial.test_folder:
        evaluator = Evaluator(trial, trial.test_folder, program, machine)
        totals = evaluator.totals(weights)
        found |= {"samples": len(evaluator.feed), **evaluator.figures(totals), "confusion": evaluator.confusion(totals)}
    return found
