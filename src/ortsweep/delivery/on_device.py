"""Puts a transformers model on a device for generating, and a trial's adapters into it there."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ortsweep.capture.lazy_weights import LazyWeight, as_tensor, stored_form
from ortsweep.ir.adapters import adapter_of
from ortsweep.ir.model_file import weight_names
from ortsweep.ir.trained_weights import read_trained_weight
from ortsweep.store.blueprint import Roles
from ortsweep.store.paths import Inputs
from ortsweep.store.programs import load_program

_FEW_ROWS = 8


@contextmanager
def placed(model: Any, device: torch.device, dtype: torch.dtype) -> Iterator[Any]:
    """Moves the model a weight at a time, so that the host never holds it for a GPU. Afterwards it has no weights.

    Buffers keep their types: 16 bits would spoil the frequencies of rotary positions.
    """
    moved: dict[Tensor, torch.nn.Parameter] = {}
    try:
        for part in model.modules():
            for name, weight in part._parameters.items():
                if weight is not None:
                    if weight not in moved:  # tied weights stay so
                        moved[weight] = torch.nn.Parameter(_on(weight, device, dtype), requires_grad=False)
                    part._parameters[name] = moved[weight]
            part._buffers.update({name: each.to(device) for name, each in part._buffers.items() if each is not None})
            if device.type == "cpu" and type(part) is torch.nn.Linear:
                vars(part)["forward"] = partial(_linear, part._parameters)
        yield model
    finally:  # the process may live on, and only the garbage collector would free a model
        for part in model.modules():
            part._parameters.clear()
        moved.clear()
        if device.type == "cuda":
            torch.cuda.empty_cache()


def _on(weight: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    if not isinstance(weight, LazyWeight):
        return weight.detach().to(device, dtype)
    is_narrow = (stored := stored_form(weight)) and stored.kind == "bfloat16"
    values = as_tensor(stored.raw().view(np.int16)).view(torch.bfloat16) if stored and is_narrow else weight.now()
    return values.to(device, dtype, copy=True)  # the mapped file is read-only


def _linear(weights: dict[str, Any], inputs: Tensor) -> Tensor:
    """With a few rows, MKL is up to three times as fast if the weight is the left factor."""
    weight, bias = weights["weight"], weights["bias"]
    if inputs.numel() > _FEW_ROWS * inputs.shape[-1]:
        return torch.nn.functional.linear(inputs, weight, bias)
    result = (weight @ inputs.reshape(-1, inputs.shape[-1]).T).T.contiguous().view(*inputs.shape[:-1], len(weight))
    return result if bias is None else result + bias


def add_adapters(model: Any, inputs: Inputs, trained: Path) -> None:
    """Turns the placed pretrained model into that of a trial under LoRA. `trained` is the trial's file of weights."""
    program, roles, tensors = load_program(inputs.artifacts), Roles.load(inputs.blueprint), model.state_dict()
    adapters, read = program.adapters, partial(read_trained_weight, inputs.artifacts, program, trained)
    not_pretrained = {*weight_names(trained), *roles.of_the_task, *roles.resized, *adapters.tables}
    for name in program.shapes_when_merged:
        if name in not_pretrained:
            tensors[name].copy_(as_tensor(adapters.merged(name, read)))
        elif name in adapters.layers:
            a, b = (as_tensor(read(each)).to(tensors[name].device) for each in adapter_of(name))
            change = b @ (a * adapters.scale)
            tensors[name].add_(change if adapters.layers[name] else change.mT)
