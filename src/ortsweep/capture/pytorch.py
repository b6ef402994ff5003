"""Turns a PyTorch module into one ONNX model that holds both of its modes, and keeps every weight's name."""

from typing import NamedTuple

import numpy as np
import torch
from onnx import ModelProto, ValueInfoProto, numpy_helper

from ortsweep.capture.huggingface import Wrapper
from ortsweep.capture.lazy_weights import LazyWeight, skipping_products
from ortsweep.capture.probing import Findings, probe
from ortsweep.capture.sequence import free_sequence_axis
from ortsweep.capture.source import Source
from ortsweep.capture.tracing import trace
from ortsweep.compiler.fingerprints import fingerprint
from ortsweep.errors import UserError, list_some
from ortsweep.ir import exported
from ortsweep.ir.edit import replace_all
from ortsweep.ir.hollow import FEWEST_ELEMENTS, hollow, refer_to
from ortsweep.ir.program import PARAMETERS_KEY

_LARGEST_HEAD_BYTES = 64 << 20


class Exported(NamedTuple):
    """A model with hollow initializers, and the values of those that are no references: the module's own memory."""

    model: ModelProto
    weights: dict[str, np.ndarray]
    findings: Findings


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


def to_onnx_like(source: Source, miniature: Exported) -> Exported:
    """Traces a module without reading its lazy weights. All that only running it could tell comes from `miniature`."""
    small, findings = miniature.model, miniature.findings
    if exported.read_metadata(small, exported.LENGTH_KEY):
        source = source.for_trial_runs()
    with skipping_products():
        model = trace(source, True, findings)
        evaluation = trace(source, False, findings) if small.functions else None
    weights = _complete(model, evaluation, source, findings)
    for key in exported.OF_ITS_CODE:
        exported.write_metadata(model, key, exported.read_metadata(small, key))
    for own, other in zip(_ends(model), _ends(small), strict=False):
        for axis, like in zip(own.type.tensor_type.shape.dim, other.type.tensor_type.shape.dim, strict=False):
            if like.dim_param == exported.SEQUENCE:
                axis.dim_param = exported.SEQUENCE
    return Exported(model, weights, findings)


def _ends(model: ModelProto) -> list[ValueInfoProto]:
    return [*model.graph.input, *model.graph.output, *(each for x in model.functions for each in x.value_info)]


def _traced(source: Source, whole: Source, findings: Findings) -> Exported:
    """`whole` has the inputs that the model will train on, of which those of `source` may be shortened copies."""
    module = source.module
    model, evaluation = trace(source, True, findings), trace(source, False, findings)
    has_two_modes = fingerprint(model.graph, as_in_evaluation=True) != fingerprint(evaluation.graph)
    weights = _complete(model, evaluation, source, findings, has_two_modes)
    exported.write_metadata(model, exported.STATE_KEY, findings.state or None)
    exported.write_metadata(model, exported.BRANCHES_KEY, len(findings.value_reads) or None)
    exported.write_metadata(model, exported.OWN_LOSS_KEY, (isinstance(module, Wrapper) and module.adds_to_loss) or None)
    if exported.read_metadata(evaluation, exported.SIZES_KEY):
        exported.write_metadata(model, exported.SIZES_KEY, True)
    free_sequence_axis(source, whole, findings, model, evaluation)
    return Exported(model, weights, findings)


def _complete(
    model: ModelProto, evaluation: ModelProto | None, source: Source, findings: Findings, has_two_modes: bool = True
) -> dict[str, np.ndarray]:
    """Makes the trace of training mode a whole model. Returns the values of its hollow initializers."""
    declared = {each.name: each for mode in filter(None, (model, evaluation)) for each in mode.graph.input}
    stored, tensors = [*(name for name in declared if name not in source.inputs), *findings.state], source.tensors()
    weights = _add_initializers(model, {name: tensors[name].detach() for name in stored}, source)
    replace_all(model.graph.input, (declared[name] for name in source.inputs if name in declared))
    if evaluation and has_two_modes:
        exported.store_evaluation_graph(model, evaluation)
    named = source.module.named_parameters(remove_duplicate=False)
    exported.write_metadata(model, PARAMETERS_KEY, [name for name, weight in named if weight.requires_grad])
    exported.write_metadata(model, exported.VERSION_KEY, exported.VERSION)
    return weights


def _add_initializers(model: ModelProto, tensors: dict[str, torch.Tensor], source: Source) -> dict[str, np.ndarray]:
    """A pretrained model's new head stays in the graph, so that the file of the others is the same for all seeds."""
    fresh, in_files = (
        (source.module.fresh, source.module.in_files) if isinstance(source.module, Wrapper) else (set(), {})
    )
    if sum(tensors[name].nbytes for name in fresh & tensors.keys()) > _LARGEST_HEAD_BYTES:
        fresh = set()
    weights = {}
    for name, tensor in tensors.items():
        if name in in_files:
            model.graph.initializer.append(hollow(name, tensor.shape))
            refer_to(model.graph.initializer[-1], in_files[name])
            continue
        values = (tensor.now() if isinstance(tensor, LazyWeight) else tensor).numpy()
        if values.dtype == np.float32 and values.size >= FEWEST_ELEMENTS and name not in fresh:
            weights[name] = values
        model.graph.initializer.append(
            hollow(name, values.shape) if name in weights else numpy_helper.from_array(values, name)
        )
    return weights
