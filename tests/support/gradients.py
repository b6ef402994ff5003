"""One batch's gradients, as the training loop computes them."""

import shutil
from unittest import mock

from ortsweep.store.programs import load_program
from ortsweep.training.learner import Learner
from support.project import prepare, write_shards
from support.targets import targets_on_a_cpu, training_graph


def torch_operators(trial):
    return {node.op_type for node in training_graph(trial, "torch").graph.node}


def learner_on(trial, target, threads=1):
    chosen = trial.settings.model_copy(update={"executor": "torch" if target == "torch" else "onnxruntime"})
    with mock.patch("ortsweep.training.stage_runner._target", return_value=target):
        return Learner(chosen, trial.inputs, load_program(trial.inputs.artifacts), threads)


def gradients_of(model_path, arrays, loss, threads=1, **settings):
    """For each graph but ONNX Runtime's for CUDA, the gradient of each trained weight over all of `arrays`."""
    shutil.rmtree("train", ignore_errors=True)
    write_shards("train", **arrays)
    samples = len(arrays["labels"])
    given = {"model": {}, "model_path": str(model_path), "loss": loss, "test_data_dir": None, "shuffle_data": False}
    trial = prepare(given | {"batch_size": samples, "global_batch_size": samples} | settings)
    found = {}
    for target in targets_on_a_cpu(trial):
        learner = learner_on(trial, target, threads)
        learner.compute_gradients(1)
        found[target] = {name: gradient.cpu().numpy() for name, gradient in learner.state.gradients.items()}
    return trial, found
