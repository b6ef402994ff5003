"""Gives a signature's graphs the form that one executor and device runs."""

import logging
from pathlib import Path

import onnx
from onnx import ModelProto

from ortsweep.compiler import graph_files
from ortsweep.compiler.frontend.specialize import fold_constants
from ortsweep.compiler.fusions import fuse
from ortsweep.compiler.fusions.experts.lowering import lower_experts, lower_experts_for_torch
from ortsweep.compiler.garbage import without_collecting_garbage
from ortsweep.compiler.graph_files import Graphs
from ortsweep.compiler.infer import Memo
from ortsweep.compiler.targets import precision
from ortsweep.compiler.targets.native.rewrite import use_native_kernels
from ortsweep.compiler.targets.native.shapes import declare_results
from ortsweep.compiler.targets.standard import lower
from ortsweep.compiler.targets.torch.coverage import untranslatable
from ortsweep.compiler.targets.torch.judge import fit_to_autograd
from ortsweep.compiler.targets.torch.merging import merge_products
from ortsweep.compiler.targets.torch.torch_graph import expand_what_torch_lacks, finish_for_torch
from ortsweep.compiler.targets.wanted import LACKING_KEY, Wanted
from ortsweep.compiler.unpadding import unpad
from ortsweep.errors import first_line
from ortsweep.ir.attention import WITHIN_TEXTS_KEY
from ortsweep.ir.edit import label, producers, remove_unused
from ortsweep.ir.exported import write_metadata
from ortsweep.ir.facts import Facts, declare_facts, declared_facts
from ortsweep.ir.loss_function import OUTPUTS
from ortsweep.ir.schedule import outputs_by_depth, schedule

logger = logging.getLogger(__name__)


@without_collecting_garbage()
def build(folder: Path, wanted: Wanted) -> ModelProto:
    """Builds a graph from the compiler's files in `folder`. It still holds every symbol."""
    graphs = Graphs.read(folder)
    if wanted.target != "torch":
        return _training(folder, graphs, wanted)
    try:
        model = {"evaluate": _evaluation, "judge": _judge}.get(wanted.purpose, _training)(folder, graphs, wanted)
        lacking = list(map(label, untranslatable(model)))
    except (MemoryError, OSError):
        raise
    except Exception as error:  # which must not stop the trials that the other executor can take
        logger.info("The passes for the torch executor failed:", exc_info=True)
        model, lacking = ModelProto(), [f"this graph, on which its compiler failed with {first_line(error)}"]
    write_metadata(model, LACKING_KEY, lacking or None)
    return model


def _training(folder: Path, graphs: Graphs, wanted: Wanted) -> ModelProto:
    model, target = onnx.load(folder / graph_files.of_gradients(wanted.stage or 0)), wanted.target
    outputs = outputs_by_depth(model)
    if wanted.purpose == "train_unpadded" and target == "torch":
        write_metadata(model, WITHIN_TEXTS_KEY, True)
    facts = _fuse(model, target if target in ("native", "torch") else "standard")
    if wanted.purpose != "train":
        unpad(model, facts, graphs.weights)
    if target == "torch":
        merge_products(model, facts, [each.name for each in model.graph.input if each.name in graphs.weights])
        finish_for_torch(model, facts, graphs.narrow_type, graphs.trainable)
        lower_experts_for_torch(model, graphs.narrow_type)
    elif target == "native":
        use_native_kernels(model, facts)
        lower_experts(model, natively=True)
        model = lower(model)
    else:
        lower_experts(model, natively=False)
        model = lower(model)
        if graphs.narrow_type:
            narrow_tensors = precision.narrow(model, graphs.narrow_type, graphs.trainable)
            if target == "cpu":  # where ONNX Runtime lacks the kernels for mixed precision, so that it is simulated
                precision.compute_in_float32(model, graphs.narrow_type, narrow_tensors)
    schedule(model, outputs)  # which finishes the gradients layer by layer, and frees memory early
    return model


def _evaluation(folder: Path, graphs: Graphs, wanted: Wanted) -> ModelProto:
    model = onnx.load(folder / graph_files.of_evaluation(wanted.stage))
    if wanted.stage is None:
        _fold_and_expand(model, graphs)
    finish_for_torch(model, _fuse(model, "torch"), None, ())
    lower_experts_for_torch(model, None)
    return model


def _judge(folder: Path, graphs: Graphs, wanted: Wanted) -> ModelProto:
    """The forward graph in the operators that torch has, with none of them fused."""
    model = onnx.load(folder / graph_files.FORWARD)
    if OUTPUTS in producers(model):  # on which the guard calls the user's loss
        model.graph.output.add(name=OUTPUTS).type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    _fold_and_expand(model, graphs)
    fit_to_autograd(model)
    return model


def _fuse(model: ModelProto, kernels: str) -> Facts:
    if kernels == "torch":
        expand_what_torch_lacks(model)
    fuse(model, facts := declared_facts(model), kernels)
    declare_results(model, facts)
    return facts


def _fold_and_expand(model: ModelProto, graphs: Graphs) -> None:
    """An expansion can use operators that need one in turn."""
    runs, memo = graphs.blank_runs(), Memo()
    while True:
        declare_facts(model, fold_constants(model, runs, memo, graphs.symbols))
        if not expand_what_torch_lacks(model):
            return
        remove_unused(model)
