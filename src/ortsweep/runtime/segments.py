"""Cuts a stage's graph into the segments that run between its collectives, and at the edges of its blocks."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from onnx import ModelProto, NodeProto, ValueInfoProto, helper

from ortsweep.ir.edit import Nodes, producers, reads, replace_all
from ortsweep.ir.facts import data_dependent, dependents, element_types
from ortsweep.ir.links import Links
from ortsweep.ir.program import (
    RANKS_DOMAIN,
    TO_PREVIOUS,
    first_term_of_gradient,
    forms_of,
    gradient_of,
    gradient_so_far,
)
from ortsweep.ir.schedule import schedule
from ortsweep.objectives.two_passes import OUTPUT_GRADIENT
from ortsweep.runtime.blocks import find_blocks
from ortsweep.runtime.recomputation import recompute

# Kernels that add a further input to a result: the operator, its number of inputs without that, and the result.
_TAKE_AN_ADDEND = (("MatrixProduct", 3, 0), ("ExpertWeightGrad", 3, 0), ("ChunkedCrossEntropy", 8, 2))


@dataclass
class Segment:
    """A graph that an executor runs in one call, and the communication that follows it."""

    model: ModelProto = field(default_factory=ModelProto)
    all_reduce: str | None = None  # an output that the tensor-parallel ranks then sum in place
    finishes: str | None = None  # the gradient that was asked to end a segment
    is_backward: bool = True
    phase: int = 0  # under ZeRO stage 3, the weights for all segments of one phase are gathered together
    weights: list[str] = field(default_factory=list)  # the inputs that it then needs gathered
    writes_gradients: bool = True  # known to be false only then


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
        is_alone = len(gradients) == 1 and gradients[0] not in read
        if is_alone and add_within(node, gradients[0], gradient_so_far(weight_of[gradients[0]])):
            continue
        node.output[:] = [f"{name}/new" if name in outputs else name for name in node.output]
        for name in gradients:
            nodes.Add(gradient_so_far(weight_of[name]), f"{name}/new", output=name)
    replace_all(graph.node, nodes.made)
    graph.input.extend(
        helper.make_value_info(gradient_so_far(weight_of[name]), each.type) for name, each in outputs.items()
    )


def write_tied_terms_in_place(model: ModelProto, weights: Collection[str]) -> None:
    """Has the native loss write its part of a tied embedding's gradient where that gradient lies. Changes the model.

    The embedding's rows are then added to it, and no second table exists. Call it after `accumulate`.
    """
    links, weight_of = Links(model), {gradient_of(name): name for name in weights}
    outputs = {each.name: each for each in model.graph.output}
    for node in model.graph.node:
        if node.op_type != "EmbeddingGrad" or len(node.input) != 5 or node.output[0] not in weight_of:
            continue
        loss, weight = links.producer(term := node.input[4], "ChunkedCrossEntropy"), weight_of[node.output[0]]
        if loss and loss.output[2] == term and links.only_consumer(term, "EmbeddingGrad"):
            if node.input[3] == gradient_so_far(weight):
                loss.input.append(node.input[3])
            loss.output[2] = node.input[3] = first_term_of_gradient(weight)
            del node.input[4]
            model.graph.output.append(helper.make_value_info(loss.output[2], outputs[node.output[0]].type))


def add_within(node: NodeProto, gradient: str, so_far: str) -> bool:
    """Makes the node add its output `gradient` to `so_far`, if it can, and returns whether it does."""
    if node.op_type == "Gemm" and len(node.input) == 2:
        node.input.append(so_far)
        replace_all(node.attribute, (each for each in node.attribute if each.name != "beta"))
    elif (node.op_type, len(node.input), list(node.output).index(gradient)) in _TAKE_AN_ADDEND:
        node.input.append(so_far)
    elif node.op_type == "EmbeddingGrad":
        node.input[3] = so_far
    else:
        return False
    return True


def put_in_order(model: ModelProto, gradients: Sequence[str]) -> list[str]:
    """Arranges the nodes as they are to run, and returns the outputs of the forward pass.

    A loss that reads OUTPUT_GRADIENT is not among those, since that is known only afterwards.
    """
    outputs, written = [each.name for each in model.graph.output], set(gradients)
    sent_back = [name for name in outputs if name.startswith(TO_PREVIOUS)]
    others, late = [x for x in outputs if x not in written and x not in sent_back], dependents(model, [OUTPUT_GRADIENT])
    schedule(model, [*sorted(others, key=late.__contains__), *gradients, *sent_back])
    return [name for name in others if name not in late]


def cut(
    model: ModelProto,
    gradients: Sequence[str],
    ends: Collection[str],
    forward_apart: bool,
    weights: Collection[str] = (),
    *,
    recomputes: bool = False,
    gathers: bool = False,
    deterministic: bool = True,
    merges_copies: bool = True,
) -> list[Segment]:
    """Cuts a stage's graph into segments, at its collectives. Changes the model.

    The gradients are written in the order given, and those in `ends` end a segment. What follows from the trained and
    frozen `weights` alone is computed again in each segment that reads it.

    With `forward_apart`, the first segments compute the outputs of the forward pass, and nothing else.

    Two options cut further, at the edges of blocks. With
    `recomputes`, the backward pass runs each block again. With `gathers`, the segments of one `phase` read only one
    block's weights, and hand on nothing that is computed from weights alone. Recomputation needs its
    cuts only for that, or for an executor that `merges_copies` of a node.
    """
    graph = model.graph
    if ends:
        _write_one_at_a_time(model, gradients)
    forward, written = put_in_order(model, gradients), set(gradients)
    by_blocks = recomputes or gathers
    if not (ends or forward_apart or by_blocks) and all(node.domain != RANKS_DOMAIN for node in graph.node):
        return [Segment(model)]

    weights = {form for name in weights for form in forms_of(name)}
    blocks = find_blocks(model, _nodes_up_to(model, forward), weights) if by_blocks else []
    block_of = {name: number for number, block in enumerate(blocks) for node in block.nodes for name in node.output}
    starts: set[str] = set()
    if recomputes:
        runs = recompute(model, blocks, _varying(model, weights), not forward_apart, deterministic)
        starts = {name for run in runs[1:] for name in run[0].output if name and (merges_copies or gathers)}
        replace_all(graph.node, [node for run in [*(block.nodes for block in blocks), *runs] for node in run])
    phases = _Phases(weights if gathers else (), block_of)
    segments, groups = _group(model, _varying(model, weights), starts, ends, forward if forward_apart else [], phases)
    _fill(model, [segment.model for segment in segments], groups)
    for segment in segments if gathers else ():
        segment.weights = [each.name for each in segment.model.graph.input if each.name in weights]
        segment.writes_gradients = any(each.name in written for each in segment.model.graph.output)
    return segments


def _nodes_up_to(model: ModelProto, outputs: Collection[str]) -> list[NodeProto]:
    nodes, wanted = list(model.graph.node), set(outputs)
    return nodes[: max((count for count, node in enumerate(nodes, 1) if wanted.intersection(node.output)), default=0)]


def _varying(model: ModelProto, weights: Collection[str]) -> set[str]:
    """The tensors that depend on the other inputs, on chance, or on another rank."""
    summed = [node.output[0] for node in model.graph.node if node.domain == RANKS_DOMAIN]
    return data_dependent(model, [*(each.name for each in model.graph.input if each.name not in weights), *summed])


class _Phases:
    """Follows the nodes in order, and starts a new phase where they turn to another block's weights."""

    def __init__(self, weights: Iterable[str], block_of: Mapping[str, int]) -> None:
        self._behind = {name: {name} for name in weights}
        self._block_of = block_of
        self._home: dict[str, int] = {}  # the block that reads a weight first
        self._present: set[int] = set()
        self.number = 0

    def follow(self, node: NodeProto, is_free: bool) -> None:
        weights = {weight for name in reads(node) for weight in self._behind.get(name, ())}
        if is_free:
            self._behind |= dict.fromkeys(filter(None, node.output), weights)
            return
        block = self._block_of.get(next(filter(None, node.output)), -1)
        if not (needed := {self._home.setdefault(name, block) for name in weights}) <= self._present:
            self.number += bool(self._present)
            self._present = needed

    def end(self) -> None:
        self.number, self._present = self.number + 1, set()


def _group(
    model: ModelProto,
    varying: set[str],
    starts: set[str],
    ends: Collection[str],
    forward: Collection[str],
    phases: _Phases,
) -> tuple[list[Segment], list[list[NodeProto]]]:
    """The segments, still without graphs, and the nodes of each."""
    outputs, waiting = {each.name for each in model.graph.output}, set(forward)
    segments, groups = list[Segment](), list[list[NodeProto]]()
    is_closed = True
    for node in model.graph.node:
        # What is free to compute is repeated in each segment that needs it, so that it need not be kept or copied.
        is_free = (node.op_type == "Reshape" or varying.isdisjoint(node.output)) and outputs.isdisjoint(node.output)
        phases.follow(node, is_free)
        is_closed |= not starts.isdisjoint(node.output)
        if is_free:
            continue
        if is_closed or phases.number != segments[-1].phase:
            segments.append(Segment(is_backward=not waiting, phase=phases.number))
            groups.append([])
        segment = segments[-1]
        if node.domain == RANKS_DOMAIN:
            segment.all_reduce = node.output[0]
            node.CopyFrom(helper.make_node("Identity", node.input, node.output))
        segment.finishes = next((name for name in node.output if name in ends), None)
        groups[-1].append(node)
        waiting.difference_update(node.output)
        if turns_round := not (segment.is_backward or waiting):
            phases.end()  # other micro-batches come between
        is_closed = bool(segment.all_reduce or segment.finishes or turns_round)
    return segments, groups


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
