"""Turns a PyTorch module into one ONNX model that holds both of its modes, and keeps every weight's name."""

from typing import NamedTuple

import numpy as np
import torch
from onnx import ModelProto, numpy_helper

from ortsweep.capture.huggingface import Wrapper
from ortsweep.capture.probing import Findings, probe
from ortsweep.capture.sequence import free_sequence_axis
from ortsweep.capture.source import Source
from ortsweep.capture.tracing import trace
from ortsweep.compiler.fingerprints import fingerprint
from ortsweep.errors import UserError, list_some
from ortsweep.ir import exported
from ortsweep.ir.edit import replace_all
from ortsweep.ir.hollow import FEWEST_ELEMENTS, hollow
from ortsweep.ir.program import PARAMETERS_KEY

_LARGEST_HEAD_BYTES = 64 << 20


class Exported(NamedTuple):
    """A model with hollow initializers, and their values, which are the module's own memory."""

    model: ModelProto
    weights: dict[str, np.ndarray]


def to_onnx(source: Source) -> Exported:
    """Traces the module in training and in evaluation mode, with the first axis of each input as a batch of any size.

    ir/exported.py describes the result. Its metadata also lists the weights that require a gradient.
    """
    findings = probe(short := source.for_trial_runs())
    tensors = source.tensors()
    if wrong := [name for name in findings.state if tensors[name].dtype != torch.float32]:
        raise UserError(f"`forward` changes {list_some(wrong)}, which is not float32. Make it so.")
    # Short texts give the same graph in far less time, if that graph proves to hold at the full length.
    made = _traced(short, source, findings)
    if short is not source and not exported.read_metadata(made.model, exported.LENGTH_KEY):
        made = _traced(source, source, findings)
    return made


def _traced(source: Source, whole: Source, findings: Findings) -> Exported:
    """`whole` has the inputs that the model will train on, of which those of `source` may be shortened copies."""
    module, tensors = source.module, source.tensors()
    model, evaluation = trace(source, True, findings), trace(source, False, findings)
    has_two_modes = fingerprint(model.graph, as_in_evaluation=True) != fingerprint(evaluation.graph)
    declared = {each.name: each for graph in (model.graph, evaluation.graph) for each in graph.input}
    stored = [*(name for name in declared if name not in source.inputs), *findings.state]
    weights = _add_initializers(model, {name: tensors[name].detach().numpy() for name in stored}, source)
    replace_all(model.graph.input, (declared[name] for name in source.inputs if name in declared))
    if has_two_modes:
        exported.store_evaluation_graph(model, evaluation)

    named = module.named_parameters(remove_duplicate=False)
    exported.write_metadata(model, PARAMETERS_KEY, [name for name, weight in named if weight.requires_grad])
    exported.write_metadata(model, exported.VERSION_KEY, exported.VERSION)
    exported.write_metadata(model, exported.STATE_KEY, findings.state or None)
    exported.write_metadata(model, exported.BRANCHES_KEY, len(findings.value_reads) or None)
    exported.write_metadata(model, exported.OWN_LOSS_KEY, (isinstance(module, Wrapper) and module.adds_to_loss) or None)
    if exported.read_metadata(evaluation, exported.SIZES_KEY):
        exported.write_metadata(model, exported.SIZES_KEY, True)
    free_sequence_axis(source, whole, findings, model, evaluation)
    return Exported(model, weights)


def _add_initializers(model: ModelProto, arrays: dict[str, np.ndarray], source: Source) -> dict[str, np.ndarray]:
    """Returns the values of those that it has made hollow.

    A pretrained model's new head stays in the graph, so that the file of the other weights is the same for all seeds.
    """
    fresh = source.module.fresh if isinstance(source.module, Wrapper) else set()
    if sum(arrays[name].nbytes for name in fresh & arrays.keys()) > _LARGEST_HEAD_BYTES:
        fresh = set()
    weights = {}
    for name, values in arrays.items():
        if values.dtype == np.float32 and values.size >= FEWEST_ELEMENTS and name not in fresh:
            weights[name] = values
        model.graph.initializer.append(
            hollow(name, values.shape) if name in weights else numpy_helper.from_array(values, name)
        )
    return weights
