"""What the graphs that are meant for any ONNX Runtime may contain."""

import onnx

from ortsweep.ir.program import Program

IN_EVERY_STOCK_BUILD = {("com.microsoft", "FusedMatMul")}


def training_only_operators(trial):
    (stage,) = Program.load(trial.inputs.artifacts).stages
    files = [stage.graphs["cpu"], stage.graphs["cuda"], "eval_model.onnx"]
    nodes = [node for file in files for node in onnx.load(trial.inputs.artifacts / file).graph.node]
    return {(each.domain, each.op_type) for each in nodes if not onnx.defs.has(each.op_type, each.domain)}.difference(
        IN_EVERY_STOCK_BUILD
    )
