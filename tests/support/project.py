"""Runs the workflow's stages in this process, on small generated data in the working directory."""

import csv
import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper

from ortsweep.config import keys
from ortsweep.data.shards.pb import ShardWriter
from ortsweep.ir.hollow import values_of
from ortsweep.ir.reading import read_model
from ortsweep.jobs.compile import build_artifacts
from ortsweep.jobs.convert import convert
from ortsweep.jobs.evaluate import evaluate
from ortsweep.jobs.export import export
from ortsweep.jobs.train import train
from ortsweep.parallel import RankError
from ortsweep.sweep.expand import plan_sweep
from ortsweep.training.learner import Learner

MLP = {
    "model": {"factory": "ortsweep.models.mlp:mlp", "args": {"hidden": [8]}},
    "train_data_dir": "train",
    "test_data_dir": "test",
    "batch_size": 8,
    "num_updates": 6,
}
# For a Hugging Face model, whose own defaults would move a tiny one too little, and amplify rounding.
PLAIN_SGD = {"training_optimizer_name": "SGD", "lr_params": {"initial_lr": 0.01}}
FOR_EVERY_TRIAL = {}  # the `executor` fixture fills it


def write_shards(folder, **arrays):
    ShardWriter(Path(folder)).write(arrays)
    return arrays


def classes(samples, shape=(5,), seed=0):
    """Three classes that can be learnt."""
    x = np.random.default_rng(seed).standard_normal((samples, *shape)).astype(np.float32)
    return {"x": x, "labels": x.reshape(samples, -1)[:, :3].argmax(1)}


def tokens(samples, length=6, seed=0):
    """Random text of 11 tokens, with ignored labels spread unevenly over the samples."""
    random = np.random.default_rng(seed)
    text = random.integers(0, 11, (samples, length + 1))
    ignored = random.random((samples, length)) < random.random((samples, 1))
    return {"input_ids": text[:, :-1], "labels": np.where(ignored, -100, text[:, 1:])}


def write_data(make=classes, **arguments):
    return write_shards("train", **make(40, **arguments)), write_shards("test", **make(21, seed=1, **arguments))


def trial_of(overrides=None, base=MLP):
    (trial,) = plan_sweep(keys.overridden(base, FOR_EVERY_TRIAL | (overrides or {}))).trials.values()
    return trial


def build(trial):
    if trial.inputs.data.converted:
        convert(trial)
    if trial.settings.model.factory:
        export(trial)
    build_artifacts(trial)
    trial.freeze()
    return trial


def prepare(overrides=None, base=MLP):
    return build(trial_of(overrides, base))


def run(overrides=None, base=MLP):
    trial = prepare(overrides, base)
    train(trial)
    evaluate(trial)
    return trial


class Crash(Exception):
    pass


def crash_at(trial, update):
    compute = Learner.compute_gradients

    def until_then(learner, number):
        if number == update:
            raise Crash
        return compute(learner, number)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(RankError if trial.settings.ranks > 1 else Crash):
        patch.setattr(Learner, "compute_gradients", until_then)
        train(trial)
    return trial


def weights_in(path):
    return {each.name: numpy_helper.to_array(each) for each in onnx.load(path).graph.initializer}


def exported_weights(trial):
    """An export may only refer to a pretrained model's weights, which `onnx` cannot follow."""
    return {each.name: np.array(values_of(each)) for each in read_model(trial.inputs.model, True).graph.initializer}


def final_weights(trial):
    return weights_in(trial.paths.weights)


def same_bits(one, other):
    return one.keys() == other.keys() and all(one[name].tobytes() == other[name].tobytes() for name in one)


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def load_into(module, weights):
    with torch.no_grad():
        for name, tensor in module.state_dict().items():
            if name in weights:
                tensor.copy_(torch.tensor(weights[name]))
    return module


def table(path):
    with Path(path).open(newline="") as stream:
        return list(csv.DictReader(stream))


def metrics(trial, column):
    return [float(row[column]) for row in table(trial.folder / "metrics.csv")]


def record(trial, name):
    return json.loads((trial.folder / name).read_text())


def updates_in(folder):
    return sorted(int(path.name.removeprefix("checkpoint_")) for path in folder.glob("checkpoint_*"))
