"""The graphs that training runs, one list of them for each kind of machine."""

from collections.abc import Collection
from pathlib import Path

from onnx import ModelProto, helper

from ortsweep.graph import precision
from ortsweep.graph.edit import Nodes, copy_of, replace_all
from ortsweep.graph.lower import lower
from ortsweep.graph.native.rewrite import with_native_kernels
from ortsweep.graph.program import gradient_of, gradient_so_far
from ortsweep.graph.tidy import schedule


def write_segments(
    gradients: ModelProto, trainable: Collection[str], narrow_type: str | None, folder: Path
) -> dict[str, list[str]]:
    graphs = {"cuda": lower(gradients)}
    narrow_tensors = precision.narrow(graphs["cuda"], narrow_type, trainable) if narrow_type else set()
    graphs["cpu"] = copy_of(graphs["cuda"])
    if narrow_type:
        precision.compute_in_float32(graphs["cpu"], narrow_type, narrow_tensors)
    else:
        graphs["native"] = lower(with_native_kernels(gradients))
    for target, graph in graphs.items():
        schedule(graph)
        (folder / f"train_{target}.onnx").write_bytes(graph.SerializeToString())
    return {target: [f"train_{target}.onnx"] for target in graphs}


def accumulate(model: ModelProto, trainable: Collection[str]) -> None:
    """Adds each gradient to a new input, which is bound to the same memory as the output."""
    graph, nodes = model.graph, Nodes("ortsweep/accumulate")
    weight_of = {gradient_of(name): name for name in trainable}
    outputs = {each.name: each for each in graph.output if each.name in weight_of}
    read = {name for node in graph.node for name in node.input}
    for node in graph.node:
        gradients = [name for name in node.output if name in outputs]
        nodes.made.append(node)
        if gradients and node.op_type == "Gemm" and len(node.input) == 2 and gradients[0] not in read:
            node.input.append(gradient_so_far(weight_of[gradients[0]]))
            replace_all(node.attribute, (each for each in node.attribute if each.name != "beta"))
            continue
        if gradients and node.op_type == "EmbeddingGrad" and gradients[0] not in read:
            node.input[3] = gradient_so_far(weight_of[gradients[0]])
            continue
        for field in (node.input, node.output):
            replace_all(field, (f"{name}/new" if name in outputs else name for name in field))
        for name in gradients:
            nodes.Add(gradient_so_far(weight_of[name]), f"{name}/new", output=name)
    replace_all(graph.node, nodes.made)
    graph.input.extend(
        helper.make_value_info(gradient_so_far(weight_of[name]), each.type) for name, each in outputs.items()
    )
