"""The evaluation rule: the figures of the weights in a trial's `model.onnx`."""

import math
from typing import Any

from ortsweep.config.metrics import on_validation_data
from ortsweep.errors import OutOfGpuMemory
from ortsweep.evaluation.evaluator import Evaluator
from ortsweep.ir.model_file import read_weights
from ortsweep.ir.program import Program
from ortsweep.runtime.device import choose_machine
from ortsweep.runtime.local_gpus import least_busy_gpus_first
from ortsweep.runtime.out_of_memory import explaining_lack_of_memory
from ortsweep.store import hashes, products, records
from ortsweep.sweep.trial import Trial


def evaluate(trial: Trial, threads: int = 1) -> None:
    """Measures a trained model on the validation and test data, and writes the trial's `evaluation.json`."""
    with products.evaluation(trial).making():
        held_out = hashes.of_held_out_data(trial.inputs.data)
        records.write(trial.folder / records.EVALUATION, _outcome(trial, threads) | {"hashes": held_out})


def _outcome(trial: Trial, threads: int) -> dict[str, Any]:
    training = records.read(trial.folder / records.TRAINING)
    result = {"status": training["status"], "reason": training["reason"], "samples": 0}
    result["update"] = training.get("exported_update", 0)
    if trial.inputs.data.watched and training["status"] == "completed":
        trial.paths.full_gpu_mark.unlink(missing_ok=True)
        try:
            with (
                least_busy_gpus_first(trial.settings),
                explaining_lack_of_memory(trial.name, trial.settings.gpu_mem_limit_in_gb),
            ):
                result |= _measure(trial, threads)
        except OutOfGpuMemory:
            trial.paths.full_gpu_mark.touch()
            raise
        for name in ("validation_loss", "test_loss"):
            if not math.isfinite(result.get(name, 0)):
                result |= {"status": "diverged", "reason": f"the {name.replace('_', ' ')} is {result[name]}"}
    return result


def _measure(trial: Trial, threads: int) -> dict[str, Any]:
    program = Program.load(trial.inputs.artifacts)
    machine = choose_machine(trial.settings, program.stages, threads)
    weights = read_weights(trial.folder / records.MODEL, program)
    batch_size = int(trial.settings.batch_size or 0)
    found: dict[str, Any] = {}
    if trial.inputs.data.validation:
        figures = Evaluator(trial.inputs, trial.inputs.data.validation, batch_size, program, machine).measure(weights)
        found |= {on_validation_data(name): value for name, value in figures.items()}
    if trial.inputs.data.test:
        evaluator = Evaluator(trial.inputs, trial.inputs.data.test, batch_size, program, machine)
        totals = evaluator.totals(weights)
        found |= {"samples": len(evaluator.feed), **evaluator.figures(totals), "confusion": evaluator.confusion(totals)}
    return found
