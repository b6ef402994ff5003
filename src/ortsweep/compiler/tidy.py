"""Passes that make a gradient graph plain, so that later passes have fewer patterns to recognize."""

from functools import partial

import numpy as np
from onnx import ModelProto, NodeProto, numpy_helper

from ortsweep.ir.dims import is_fixed
from ortsweep.ir.edit import Nodes, arrange, declare, producers, remove_unused, replace_all
from ortsweep.ir.facts import Facts, declared_facts
from ortsweep.ir.links import Links, rename_tensors, sort_nodes
from ortsweep.ir.rewrite import Op, apply_rewrites
from ortsweep.ir.sizes import are_at_hand, is_sizes_tensor, provide_sizes, sizes_tensor


def tidy(model: ModelProto) -> None:
    """Computes shapes from the inputs' sizes, turns each Sum into additions, and removes nodes that do nothing."""
    _give_pooled_shapes(model)
    shapes_from_symbols(model, facts := declared_facts(model))
    apply_rewrites(model, {"Sum": partial(_chain_of_additions, model)}, facts)
    remove_identities(model)
    remove_unused(model)


def silence_empty_rows(model: ModelProto) -> None:
    """Gives no gradient to a row of attention in which every key is masked. Call it after fusing attention.

    Its softmax is NaN. PyTorch exports `Where(IsNaN(softmax), 0, softmax)`, which mends only the forward pass.
    """
    links = Links(model)
    for node in model.graph.node:
        if node.op_type in ("SoftmaxGrad_13", "RowSoftmaxGrad") and (guard := nan_guard(links, node.input[1])):
            node.input[1] = guard.output[0]
    sort_nodes(model)


def nan_guard(links: Links, tensor: str) -> NodeProto | None:
    """Returns the node `Where(IsNaN(tensor), ..., tensor)`, if there is one."""
    tests = [node.output[0] for node in links.consumers(tensor, "IsNaN")]
    return next((n for n in links.consumers(tensor, "Where") if n.input[0] in tests and n.input[2] == tensor), None)


def _give_pooled_shapes(model: ModelProto) -> None:
    """MaxPoolGrad gets the shape of its result as a third input."""
    made_by, nodes = producers(model), Nodes("ortsweep/pooled")
    for node in model.graph.node:
        if node.op_type == "MaxPoolGrad":
            node.input.append(nodes.Shape(made_by[node.input[1]].input[0]))
        nodes.made.append(node)
    arrange(model, nodes.made)


def shapes_from_symbols(model: ModelProto, facts: Facts) -> None:
    """Replaces each Shape node by arithmetic on the inputs' sizes, where that is possible.

    A tensor then need not live on, or be on this rank, for its shape alone.
    """
    names = {}
    for node in model.graph.node:
        if node.op_type == "Shape" and node.input[0] in facts and not is_sizes_tensor(node.output[0]):
            op = Op(node, facts)
            if is_fixed(sizes := op.shape()[op.get("start") : op.get("end")]):
                model.graph.initializer.append(numpy_helper.from_array(np.array(sizes, np.int64), op.node.output[0]))
                names[node.output[0]] = node.output[0]
            elif are_at_hand(sizes):
                names[node.output[0]] = sizes_tensor(sizes)
    arrange(model, (node for node in model.graph.node if node.output[0] not in names))
    rename_tensors(model.graph, names)
    provide_sizes(model)


def _chain_of_additions(model: ModelProto, op: Op, n: Nodes) -> str:
    """Add runs on several threads, and Sum on one."""
    total = op.x if len(op.inputs) > 1 else n.Identity(op.x)
    known = op.facts.get(op.x)
    are_alike = known and all(name in op.facts and op.facts[name].shape == known.shape for name in op.inputs)
    for term in op.inputs[1:]:
        if total != op.x and known and are_alike:
            model.graph.value_info.append(declare(total, known.dtype, known.shape))
        total = n.Add(total, term)
    return total


def share_constants(model: ModelProto) -> None:
    """Keeps one of each set of equal Constant nodes. Each node costs time and memory in every rank that loads it."""
    graph, firsts, names = model.graph, dict[bytes, str](), dict[str, str]()
    outputs = {each.name for each in graph.output}
    for node in (node for node in graph.node if node.op_type == "Constant" and node.output[0] not in outputs):
        if (first := firsts.setdefault(node.attribute[0].SerializeToString(), node.output[0])) != node.output[0]:
            names[node.output[0]] = first
    arrange(model, (node for node in graph.node if node.op_type != "Constant" or node.output[0] not in names))
    rename_tensors(graph, names)


def remove_identities(model: ModelProto) -> None:
    """Removes the Identity nodes that the graph can do without. Its outputs keep their names."""
    graph = model.graph
    outputs = {each.name for each in graph.output}
    fixed = outputs | {each.name for each in [*graph.input, *graph.initializer]}
    sources: dict[str, str] = {}
    promoted: dict[str, str] = {}  # to a graph's output, which their node then writes without a copy
    kept = []
    for node in graph.node:
        source = sources.get(node.input[0], node.input[0]) if node.op_type == "Identity" else None
        if source and node.output[0] not in outputs:
            sources[node.output[0]] = source
        elif source and source not in fixed and source not in promoted:
            promoted[source] = node.output[0]
        else:
            kept.append(node)
    arrange(model, kept)
    # What is known of a tensor may stand under either name.
    declared = {sources.get(each.name, each.name): each for each in graph.value_info}
    declared |= {each.name: each for each in graph.value_info if each.name not in sources}
    for name, each in declared.items():
        each.name = name
    fixed |= promoted.keys()
    replace_all(graph.value_info, (each for name, each in declared.items() if name not in fixed))
    rename_tensors(graph, {name: promoted.get(source, source) for name, source in sources.items()} | promoted)
