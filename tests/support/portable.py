"""What the graphs that are meant for any ONNX Runtime may contain."""

import onnx

from support.targets import targets_of, training_graph

IN_EVERY_STOCK_BUILD = {("com.microsoft", "FusedMatMul")}


def training_only_operators(trial):
    graphs = [training_graph(trial, "cpu"), training_graph(trial, "cuda"), targets_of(trial).evaluation("onnxruntime")]
    nodes = [node for graph in graphs for node in graph.graph.node]
    return {(each.domain, each.op_type) for each in nodes if not onnx.defs.has(each.op_type, each.domain)}.difference(
        IN_EVERY_STOCK_BUILD
    )
