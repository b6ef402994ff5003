"""The evaluation rule: the figures of the weights in a trial's `model.onnx`."""

import math

from ortsweep.config.trial import Trial
from ortsweep.graph.model_file import read_weights
from ortsweep.graph.program import Program
from ortsweep.training import records
from ortsweep.training.device import choose_gpu
from ortsweep.training.evaluator import Evaluator


def evaluate(trial: Trial, threads: int = 1) -> None:
    training = records.read(trial.folder / records.TRAINING)
    result = {"status": training["status"], "reason": training["reason"], "update": training["updates"], "samples": 0}
    if trial.test_folder and training["status"] == "completed":
        program = Program.load(trial.artifacts_folder)
        evaluator = Evaluator(trial, trial.test_folder, program, threads, choose_gpu(trial.settings))
        weights = read_weights(trial.folder / records.MODEL, program)
        figures = evaluator.measure(weights)
        result |= {"samples": len(evaluator.feed), **figures}
        if not math.isfinite(figures["test_loss"]):
            result |= {"status": "diverged", "reason": f"the test loss is {figures['test_loss']}"}
    records.write(trial.folder / records.EVALUATION, result)
