"""Traces a loss to a graph that takes any batch and any length of text, and proves that it does."""

import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from onnx import GraphProto, ModelProto
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from ortsweep.capture.losses.contract import Probe, is_close, unusual_sizes
from ortsweep.capture.probing import Findings
from ortsweep.capture.source import Source, blamed_on
from ortsweep.capture.tracing import OUTPUT, trace, with_traced_lengths
from ortsweep.compiler.autodiff.expand import EXPANSIONS
from ortsweep.compiler.autodiff.expand.elementwise import DERIVATIVES
from ortsweep.compiler.frontend.loss_function import Example
from ortsweep.errors import UserError
from ortsweep.importing import is_installed
from ortsweep.ir.edit import NEWEST_IR_VERSION, remove_unused, subgraphs
from ortsweep.ir.exported import SEQUENCE
from ortsweep.ir.facts import dependents
from ortsweep.ir.gradient_path import BUILT_IN, nodes_between
from ortsweep.ir.links import rename_tensors
from ortsweep.ir.loss_function import FUNCTION_SCOPE, LOSSES, OUTPUTS, TARGETS, LossForm
from ortsweep.objectives.calling import Call
from ortsweep.runtime.onnxruntime import sessions

_SELECTING = (Tensor.__getitem__, Tensor.masked_select, torch.masked_select)


class _WithFixedShapes(TorchFunctionMode):
    """`x[mask]` has a size that depends on the data. Here it keeps all elements, and the mask goes along with them."""

    def __init__(self) -> None:
        super().__init__()
        self.masks = WeakIdKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        mask = args[1] if args[1:] and isinstance(args[1], Tensor) and args[1].dtype == torch.bool else None
        if mask is not None and func in _SELECTING:
            result = args[0].flatten(0, mask.ndim - 1)
            self.masks[result] = mask.flatten()
            return result
        if mask is not None and func is Tensor.__setitem__:
            target, _, value = args
            value = value.view_as(target) if isinstance(value, Tensor) and value in self.masks else value
            target.copy_(torch.where(mask[(..., *[None] * (target.ndim - mask.ndim))], value, target))
            return None
        result = func(*args, **kwargs or {})
        selected = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor) and each in self.masks]
        for each in tree_leaves(result) if selected else ():
            if isinstance(each, Tensor) and each.ndim:
                self.masks[each] = self.masks[selected[0]]
        return result


class _Module(torch.nn.Module):
    def __init__(self, call: Call) -> None:
        super().__init__()
        self._call = call

    def forward(self, outputs: Tensor, labels: Tensor) -> Tensor:
        with _WithFixedShapes() as mode:
            losses = self._call(outputs, labels)
        return torch.where(mode.masks[losses], losses.flatten(), 0.0) if losses in mode.masks else losses


def trace_loss(call: Call, example: Example, form: LossForm) -> ModelProto:
    """Returns the graph from OUTPUTS and TARGETS to LOSSES. Raises UserError if none can stand for the function."""
    if isinstance(call.function, torch.nn.Module) and any(each.requires_grad for each in call.function.parameters()):
        raise UserError(f"{call.culprit} has weights of its own, which would not train. Move them into the model.")
    samples, length, other = unusual_sizes(example)[:3]
    outputs, labels = _inputs(Probe(example, samples, length), form)
    inputs = {"outputs": outputs.requires_grad_(), "labels": labels}
    along = {key: {x.shape.index(length): SEQUENCE} for key, x in inputs.items() if length in x.shape}
    module = sys.modules.get(getattr(call.function, "__module__", None) or "")
    is_own = module and not is_installed(Path(getattr(module, "__file__", None) or __file__))
    with blamed_on(call.culprit, "cannot be exported"):
        with with_traced_lengths(vars(module)) if is_own else nullcontext():
            source = Source(_Module(call), inputs, subject=call.culprit, free_axes=along)
            model = trace(source, False, Findings([], [], []))
        _tidy(model)
        _refuse_operators(call, model)
        session = sessions.open_session(model, 1, optimize=False)
    for probe in (Probe(example, 2, other), Probe(example, other, samples)):
        outputs, labels = _inputs(probe, form)
        with blamed_on(call.culprit, "gives a graph that fails at another size"):
            found = sessions.run(session, {OUTPUTS: outputs.numpy(), TARGETS: labels.numpy()})[LOSSES]
        if found.size != (len(labels) if form.is_per_sample else labels.numel()) or not is_close(
            torch.tensor(found).sum(), call(outputs, labels).sum()
        ):
            raise UserError(
                f"{call.culprit} gives other results than its graph at another batch size or length. The likely cause "
                "is a loop over samples, `int()` of a size, or NumPy. Write it with torch's operators on whole tensors."
            )
    return model


def _inputs(probe: Probe, form: LossForm) -> tuple[Tensor, Tensor]:
    labels = probe.with_ignored() if form.sees_ignored and form.allows_ignored else probe.labels
    return probe.outputs(), labels if form.label_shape is None else labels.reshape(-1, *form.label_shape)


def _tidy(model: ModelProto) -> None:
    """Gives everything a name that no model has."""
    names = {"outputs": OUTPUTS, "labels": TARGETS, OUTPUT: LOSSES}

    def name_nodes(graph: GraphProto) -> None:
        for node in graph.node:
            for name in filter(None, node.output):
                node.name = names.setdefault(name, f"{FUNCTION_SCOPE}/{len(names)}")
            for inner in subgraphs(node):
                name_nodes(inner)

    remove_unused(model)
    name_nodes(model.graph)
    rename_tensors(model.graph, names)
    del model.graph.value_info[:], model.metadata_props[:]
    model.graph.output[0].type.tensor_type.ClearField("shape")
    model.ir_version = NEWEST_IR_VERSION


def _refuse_operators(call: Call, model: ModelProto) -> None:
    of_the_data = dependents(model, [OUTPUTS, TARGETS])
    if any(node.op_type in ("NonZero", "Unique") and node.input[0] in of_the_data for node in model.graph.node):
        raise UserError(
            f"{call.culprit} makes a tensor whose size depends on the data, as `nonzero` does. "
            "Keep all elements, and choose with `torch.where`."
        )
    for node in nodes_between(model, [OUTPUTS], LOSSES):
        if node.op_type not in {*BUILT_IN, *EXPANSIONS, *DERIVATIVES, "If", "SequenceAt", "ConcatFromSequence"}:
            raise UserError(
                f"{call.culprit} cannot be differentiated, since no gradient flows through its operator "
                f"{node.op_type}. Write that part with operators that docs/operators.md lists."
            )
