"""Training and evaluation on current stock onnxruntime, from artifacts that onnxruntime-training compiled."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ortsweep.store.programs import load_program
from support import project
from support.project import final_weights, metrics, record, relative_error, weights_in

STOCK = os.environ.get("ORTSWEEP_STOCK_RUNTIME")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not STOCK, reason="ORTSWEEP_STOCK_RUNTIME is not set; `make test-all` sets it"),
]

JOB = """
import importlib.util, json, sys
import onnxruntime
from ortsweep.sweep.trial import Trial
from ortsweep.jobs.evaluate import evaluate
from ortsweep.jobs.train import train

for trial in map(Trial.load, sys.argv[1:]):
    train(trial)
    evaluate(trial)
print(json.dumps([onnxruntime.__version__, bool(importlib.util.find_spec("onnxruntime.training"))]))
"""
# SGD, since Adam and LAMB amplify the rounding noise in a gradient that is truly zero.
COMMON = {"model": {}, "lr_params.initial_lr": 0.1, "gradient_accumulation_steps": 2, "num_updates": 10}
MODELS = {
    "gpt": ({"width": 16, "layers": 1, "dropout": 0.1}, {"make": project.tokens}),
    "cnn": ({"channels": [3], "dropout": 0.1}, {"shape": (1, 4, 4)}),
}
# The settings, and the tolerance. One step of float16 is 1e-3, and a last bit in float32 can tip a rounding.
PRECISIONS = [({}, 1e-4), ({"use_mixed_precision": True, "loss_scale": 128}, 1e-2)]


def on_stock_runtime(trials):
    library = Path(__file__).parents[2] / "src"
    command = [sys.executable, "-c", JOB, *(trial.paths.config for trial in trials)]
    environment = os.environ | {"PYTHONPATH": f"{STOCK}{os.pathsep}{library}"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    version, has_training = json.loads(done.stdout.splitlines()[-1])
    assert f"onnxruntime=={version}" in (library.parent / "envs/cpu.yaml").read_text().split()
    assert not has_training


@pytest.mark.parametrize("name", MODELS)
def test_the_same_weights_as_on_the_compilers_runtime(workdir, name):
    arguments, data = MODELS[name]
    project.write_data(**data)
    model = COMMON | {"model.factory": f"ortsweep.models.{name}:{name}", "model.args": arguments}
    references, trials = [], []
    for settings, _ in PRECISIONS:
        references.append(project.run(model | settings))
        trials.append(trial := project.trial_of(model | settings | {"output_dir": "stock"}))
        shutil.copytree(references[-1].inputs.artifacts, trial.inputs.artifacts)
        trial.freeze()
    on_stock_runtime(trials)

    for trial, reference, (_, tolerance) in zip(trials, references, PRECISIONS, strict=True):
        program = load_program(trial.inputs.artifacts)
        initial, found, expected = weights_in(reference.inputs.model), final_weights(trial), final_weights(reference)
        for key in program.trainable | program.state:
            assert relative_error(found[key] - initial[key], expected[key] - initial[key]) < tolerance, key
        assert metrics(trial, "loss") == pytest.approx(metrics(reference, "loss"), rel=tolerance / 10)
        test_loss = record(reference, "evaluation.json")["test_loss"]
        assert record(trial, "evaluation.json")["test_loss"] == pytest.approx(test_loss, rel=tolerance / 10)
