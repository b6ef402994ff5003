"""The judge of a PyTorch model: the module itself, with its own backward pass, on the CPU."""

import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import onnx
import torch
from torch import Tensor

from ortsweep.adapters.judging import collect_gradients, merged_weight, running_beside
from ortsweep.capture.draws import FixedDraws
from ortsweep.capture.huggingface import Wrapper
from ortsweep.capture.lazy_weights import LazyWeight, make_real, stored_form
from ortsweep.capture.module_state import owner_of
from ortsweep.capture.source import Source, blamed_on
from ortsweep.guard.branches import frozen_choice
from ortsweep.guard.case import LOSS, OUTPUT, Case, Results
from ortsweep.guard.limits import is_large
from ortsweep.ir.exported import OWN_LOSS_KEY, read_metadata
from ortsweep.ir.program import EVAL_MODEL
from ortsweep.ir.teacher import TARGETS
from ortsweep.objectives import objective_of

_WORTH_A_COLLECTION = 10**6  # weights. One takes a quarter of a second


class Loaded(NamedTuple):
    """The module with a case's weights."""

    source: Source
    inputs: dict[str, Tensor]
    beside: dict[str, Tensor]  # the matrices of the adapters that run beside their layers


class ModuleJudge:
    """Builds the module anew for each pass, and frees it afterwards."""

    description = "PyTorch"

    def __init__(self, build: Callable[[], Source], culprit: str, teacher: "ModuleJudge | None" = None) -> None:
        self._build, self._culprit, self._teacher = build, culprit, teacher

    @contextmanager
    def loaded(self, case: Case, training: bool) -> Iterator[Loaded]:
        """Yields the module with the case's weights, and its inputs. Its random draws are neutral meanwhile."""
        source = self._build()
        if not is_large(case.program.sizes["weights"]):
            make_real(source.module)
        tensors, beside, layers = source.tensors(), dict[str, Tensor](), ExitStack()
        for name in case.program.shapes_when_merged:
            weight, program = tensors[name], case.program
            if not (isinstance(weight, LazyWeight) and name in program.frozen and is_large(program.sizes["weights"])):
                weight.data = merged_weight(case, name, training)
            elif not case.has_as_stored(name, stored_form(weight)):
                weight.read_from(partial(merged_weight, case, name, training))
                beside |= layers.enter_context(_adapter_beside(case, name, source.module, weight, training))
            tensors[name].requires_grad_(name in case.program.trainable)
        inputs = source.inputs | {name: torch.tensor(x) for name, x in case.batch.items() if name in source.inputs}
        try:
            draws = FixedDraws(scales=not training or objective_of(case.program).rules.has_dropout)
            with layers, blamed_on(self._culprit, "fails in PyTorch itself"), draws:
                yield Loaded(source, inputs, beside)
        finally:
            del source, tensors
            if case.program.sizes["weights"] > _WORTH_A_COLLECTION:
                gc.collect()  # a module with hooks refers to itself

    def frozen_choice(self, case: Case) -> str | None:
        """Returns a place at which the user's own code chooses by the data, in a way that no graph follows."""
        with self.loaded(case, training=False) as (source, _, _):
            return frozen_choice(source)

    def training_pass(self, case: Case) -> Results:
        if self._teacher:
            ((_, logits),) = self._teacher.evaluation_pass(case.of_teacher)
            case = replace(case, batch=case.batch | {TARGETS: logits})
        with self.loaded(case, training=True) as (source, inputs, beside):
            of_adapters = collect_gradients(case, source.tensors(), beside)
            loss = _loss(source, inputs, case)
            if loss.requires_grad:
                loss.backward()
            tensors = source.tensors()
        yield LOSS, loss.detach().numpy()
        yield from of_adapters.items()
        for name in (name for name in case.program.trainable if name not in of_adapters):
            gradient = tensors[name].grad
            yield name, (torch.zeros_like(tensors[name]) if gradient is None else gradient).to_dense().detach().numpy()
        for name in case.program.state:
            yield name, tensors[name].detach().numpy()
        # A weight that the export lost would otherwise stay untrained in silence.
        for name, weight in source.module.named_parameters():
            is_known = any(tensors.get(other) is weight for other in case.program.shapes)
            if not is_known and weight.grad is not None and weight.grad.to_dense().any():
                yield name, weight.grad.to_dense().numpy()

    def evaluation_pass(self, case: Case) -> Results:
        with self.loaded(case, training=False) as (source, inputs, _):
            output = source.run(inputs, training=False)[0].detach()
        yield OUTPUT, output.numpy()


def _adapter_beside(
    case: Case, name: str, module: torch.nn.Module, merged: LazyWeight, training: bool
) -> AbstractContextManager[dict[str, Tensor]]:
    """Spares the merging where a layer's call is known to be one product with the weight. Yields its A and B then."""
    layer, last = owner_of(module, name)
    if type(layer) is not torch.nn.Linear or last != "weight" or "forward" in vars(layer):
        return nullcontext({})
    if not case.program.adapters.layers.get(name) or not (stored := case.as_stored(name)):
        return nullcontext({})

    def unmerged() -> Tensor | None:
        """There is none once the model's own code may have changed the weight."""
        return LazyWeight.of(stored) if layer.weight is merged and merged.origin.kept is None else None

    return running_beside(case, name, layer, unmerged, training)


def _loss(source: Source, inputs: dict[str, Tensor], case: Case) -> Tensor:
    if not read_metadata(onnx.load(case.artifacts / EVAL_MODEL), OWN_LOSS_KEY):
        return mean_loss(source.run(inputs, training=True)[0], case)
    assert isinstance(source.module, Wrapper), "no other export has the key"
    source.module.adds_to_loss = True
    logits, own_loss = source.run(inputs, training=True)
    return mean_loss(logits, case) + own_loss


def mean_loss(output: Tensor, case: Case) -> Tensor:
    """Returns the objective's reference for the model's output."""
    program, batch = case.program, {name: torch.tensor(values) for name, values in case.batch.items()}
    scores = output if program.class_axis == -1 else output.movedim(program.class_axis, -1)
    # Both sides divide by the plain count, since the few labels here may all weigh 0.
    return objective_of(program).reference(scores, batch, bool(program.ends_in_probabilities)) / case.counted_labels
