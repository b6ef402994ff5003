"""The judge of an ONNX file: autograd through its forward graph, translated into torch operators, on the CPU."""

from pathlib import Path

import numpy as np
import torch

from ortsweep.compiler.targets.on_demand import Targets, lacking_in_torch
from ortsweep.data.loader.augmentation.mixup import unmixed
from ortsweep.errors import list_some
from ortsweep.guard.case import LOSS, OUTPUT, Case, Results
from ortsweep.guard.compiled import delivered_output, neutral_keys
from ortsweep.guard.module_judge import mean_loss
from ortsweep.ir.loss_function import OUTPUTS
from ortsweep.ir.program import LOSS_WEIGHT, OBJECTIVE, Program
from ortsweep.ir.teacher import prefixed
from ortsweep.runtime.onnxruntime import sessions
from ortsweep.runtime.torch.constants import Constants
from ortsweep.runtime.torch.operators.registry import KernelOptions
from ortsweep.runtime.torch.translate import translate


class GraphJudge:
    """In evaluation mode it runs the delivered file as it is written, with none of ONNX Runtime's optimizations."""

    description = "autograd through the ONNX graph"

    def __init__(self, threads: int, calls_the_loss: bool = True) -> None:
        """With `calls_the_loss`, a loss that the user wrote runs itself, in place of its graph."""
        self._threads, self._calls_the_loss = threads, calls_the_loss

    @staticmethod
    def obstacle(artifacts: Path, program: Program) -> str | None:
        """Says why it cannot judge these artifacts' gradients. Returns None if it can."""
        if lacking := lacking_in_torch(Targets(artifacts, program).judge()):
            return f"torch cannot run {list_some(lacking, 4)}"
        return None

    def training_pass(self, case: Case) -> Results:
        program, size = case.program, len(next(iter(case.batch.values())))
        arrays = unmixed(case.batch) | neutral_keys(size)
        arrays |= {LOSS_WEIGHT: np.array(1 / case.counted_labels, np.float32)}
        values = {name: torch.tensor(each) for name, each in arrays.items()}
        values |= {name: torch.from_numpy(case.weight(name)) for name in program.shapes}
        teacher = case.of_teacher
        values |= prefixed({name: torch.from_numpy(teacher.weight(name)) for name in teacher.program.frozen})
        model, constants = Targets(case.artifacts, program).judge(), Constants(torch.device("cpu"))
        graph = translate(model, {}, values, constants, KernelOptions())
        weights = [values[name].requires_grad_() for name in program.trainable]
        outputs = dict(zip(graph.made, graph.module(*map(values.get, graph.fed), *graph.bound), strict=True))
        if program.loss_form and self._calls_the_loss:
            outputs[OBJECTIVE] = mean_loss(outputs[OUTPUTS], case)
        gradients = torch.autograd.grad(outputs[OBJECTIVE], weights, materialize_grads=True)
        yield LOSS, outputs[OBJECTIVE].detach().numpy()
        yield from zip(program.trainable, (each.numpy() for each in gradients), strict=True)
        yield from ((name, outputs[following].detach().numpy()) for name, following in program.next_state.items())

    def evaluation_pass(self, case: Case) -> Results:
        yield OUTPUT, delivered_output(case, lambda path: sessions.open_session(path, self._threads, optimize=False))
