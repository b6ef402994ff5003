"""Cuts a stage's graph into the segments that run between its collectives."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from onnx import ModelProto, NodeProto, ValueInfoProto, helper

from ortsweep.ir.edit import Nodes, producers, reads, replace_all
from ortsweep.ir.facts import data_dependent, element_types
from ortsweep.ir.program import RANKS_DOMAIN, TO_PREVIOUS, gradient_of, gradient_so_far
from ortsweep.ir.schedule import schedule


@dataclass
class Segment:
    """A graph that an executor runs in one call, and the communication that follows it."""

    model: ModelProto = field(default_factory=ModelProto)
    all_reduce: str | None = None  # an output that the tensor-parallel ranks then sum in place
    finishes: str | None = None  # the gradient that was asked to end a segment
    is_backward: bool = True


def accumulate(model: ModelProto, weights: Collection[str]) -> None:
    """Adds each gradient to a new input, which is bound to the same memory as the output."""
    graph, nodes = model.graph, Nodes("ortsweep/accumulate")
    weight_of = {gradient_of(name): name for name in weights}
    outputs = {each.name: each for each in graph.output if each.name in weight_of}
    read = {name for node in graph.node for name in node.input}
    for node in graph.node:
        gradients = [name for name in node.output if name in outputs]
        nodes.made.append(node)
        node.input[:] = [f"{name}/new" if name in outputs else name for name in node.input]
        if gradients and gradients[0] not in read and _add_within(node, gradient_so_far(weight_of[gradients[0]])):
            continue
        node.output[:] = [f"{name}/new" if name in outputs else name for name in node.output]
        for name in gradients:
            nodes.Add(gradient_so_far(weight_of[name]), f"{name}/new", output=name)
    replace_all(graph.node, nodes.made)
    graph.input.extend(
        helper.make_value_info(gradient_so_far(weight_of[name]), each.type) for name, each in outputs.items()
    )


def _add_within(node: NodeProto, so_far: str) -> bool:
    if node.op_type == "Gemm" and len(node.input) == 2:
        node.input.append(so_far)
        replace_all(node.attribute, (each for each in node.attribute if each.name != "beta"))
    elif node.op_type == "EmbeddingGrad":
        node.input[3] = so_far
    else:
        return False
    return True


def cut(model: ModelProto, gradients: Sequence[str], ends: Collection[str], forward_apart: bool) -> list[Segment]:
    """Cuts a stage's graph into segments, at its collectives.

    The gradients are written in the order given, and those in `ends` end a segment.

    With `forward_apart`, the first segments compute all outputs that are no gradients, and nothing else.
    """
    graph = model.graph
    if ends:
        _write_one_at_a_time(model, gradients)
    sent_back = [each.name for each in graph.output if each.name.startswith(TO_PREVIOUS)]
    forward = [each.name for each in graph.output if each.name not in {*gradients, *sent_back}]
    schedule(model, [*forward, *gradients, *sent_back])
    if not ends and not forward_apart and all(node.domain != RANKS_DOMAIN for node in graph.node):
        return [Segment(model)]

    # What is free to compute is repeated in each segment that needs it, so that it need not be kept or copied.
    varying, outputs = data_dependent(model, [each.name for each in graph.input]), {each.name for each in graph.output}
    waiting = set(forward if forward_apart else [])
    segments, groups = [Segment(is_backward=not waiting)], [list[NodeProto]()]
    for node in graph.node:
        segment, is_free = segments[-1], node.op_type == "Reshape" or varying.isdisjoint(node.output)
        if is_free and outputs.isdisjoint(node.output):
            continue
        if node.domain == RANKS_DOMAIN:
            segment.all_reduce = node.output[0]
            node.CopyFrom(helper.make_node("Identity", node.input, node.output))
        segment.finishes = next((name for name in node.output if name in ends), None)
        groups[-1].append(node)
        waiting.difference_update(node.output)
        if segment.all_reduce or segment.finishes or not (segment.is_backward or waiting):
            segments.append(Segment(is_backward=not waiting))
            groups.append([])
    _fill(model, [segment.model for segment in segments], groups)
    return [segment for segment, group in zip(segments, groups, strict=True) if group]


def _write_one_at_a_time(model: ModelProto, gradients: Collection[str]) -> None:
    """A gradient's memory may be sent off, or given to another, as soon as its segment ends.

    So nothing may read it afterwards, and it may not be written early as another node's by-product.
    """
    graph, nodes, wanted = model.graph, Nodes("ortsweep/copy"), set(gradients)
    copied = {name for node in graph.node for name in node.input if name in wanted}
    copied |= {
        name for node in graph.node if len(node.output) > 1 or node.domain == RANKS_DOMAIN for name in node.output
    }
    copied &= wanted
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [f"{name}/early" if name in copied else name for name in names]
    for name in sorted(copied):
        nodes.Identity(f"{name}/early", output=name)
    graph.node.extend(nodes.made)


def _fill(whole: ModelProto, models: Sequence[ModelProto], groups: Sequence[Sequence[NodeProto]]) -> None:
    graph, types = whole.graph, element_types(whole)
    declared = {each.name: each for each in [*graph.value_info, *graph.input, *graph.output]}
    constants = {each.name: each for each in graph.initializer}
    placed = {name for group in groups for node in group for name in node.output}
    free = {name: node for name, node in producers(whole).items() if name not in placed}
    exported = {each.name for each in graph.output}

    def with_free_nodes(nodes: Iterable[NodeProto], found: dict[str, NodeProto]) -> dict[str, NodeProto]:
        for node in nodes:
            if (key := "".join(node.output)) not in found:
                with_free_nodes((free[name] for name in reads(node) if name in free), found)[key] = node
        return found

    def declaration(name: str) -> ValueInfoProto:
        return declared[name] if name in declared else helper.make_tensor_value_info(name, types.get(name, 0), None)

    for model, group in zip(reversed(models), reversed(groups), strict=True):
        nodes = with_free_nodes(group, {}).values()
        made = dict.fromkeys(name for node in nodes for name in node.output if name)
        read = dict.fromkeys(name for node in nodes for name in reads(node) if name not in made)
        inputs = [name for name in read if name not in constants and (name in placed or name in declared)]
        exported.update(inputs)
        model.ir_version = whole.ir_version
        model.opset_import.extend(each for each in whole.opset_import if each.domain != RANKS_DOMAIN)
        model.graph.name = graph.name
        model.graph.node.extend(nodes)
        model.graph.input.extend(map(declaration, inputs))
        model.graph.output.extend(declaration(name) for name in made if name in exported)
        model.graph.initializer.extend(constants[name] for name in read if name in constants)
        model.graph.value_info.extend(declared[name] for name in made if name in declared and name not in exported)
