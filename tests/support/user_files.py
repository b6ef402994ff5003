"""ONNX files as a user might bring them, and plain SGD in PyTorch to compare their training with."""

import numpy as np
import onnx
import onnxruntime
import torch
from torch.nn import functional

PATH = "mine.onnx"
RATE, UPDATES, BATCH = 0.1, 4, 8
SETTINGS = {"model": {}, "model_path": PATH, "shuffle_data": False, "lr_params.initial_lr": RATE}
SETTINGS |= {"num_updates": UPDATES, "batch_size": BATCH}


def random_weights(**shapes):
    random = np.random.default_rng(0)
    return {name: random.standard_normal(shape, np.float32) / 2 for name, shape in shapes.items()}


def parsed(body, weights, opset=17, ir=8, inputs="float[n, 5] x", output="float[n, 3] y"):
    header = f'<ir_version: {ir}, opset_import: ["": {opset}, "own": 1]>'
    model = onnx.parser.parse_model(f"{header} g ({inputs}) => ({output}) {body}")
    if not model.functions:
        del model.opset_import[1:]
    model.graph.initializer.extend(onnx.numpy_helper.from_array(values, name) for name, values in weights.items())
    return model


def after_sgd(forward, weights, data, loss=functional.cross_entropy):
    """`forward` takes the inputs and the weights by name. The batches are those of SETTINGS."""
    leaves = {name: torch.tensor(values).double().requires_grad_() for name, values in weights.items()}
    optimizer = torch.optim.SGD(leaves.values(), RATE)
    for first in range(0, UPDATES * BATCH, BATCH):
        batch = {name: as_tensor(values[first : first + BATCH]) for name, values in data.items()}
        labels = batch.pop("labels")
        optimizer.zero_grad()
        loss(forward(**batch, **leaves), labels).backward()
        optimizer.step()
    return {name: leaf.detach().numpy() for name, leaf in leaves.items()}


def as_tensor(values):
    return torch.tensor(values).double() if values.dtype == np.float32 else torch.tensor(values)


def predictions(trial, data):
    session = onnxruntime.InferenceSession(trial.folder / "model.onnx")
    return session.run(None, {each.name: data[each.name] for each in session.get_inputs()})[0]


def export(module, *examples, **options):
    torch.onnx.export(module, examples, PATH, input_names=["x"], verbose=False, **options)
