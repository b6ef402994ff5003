"""Translates all of a rank's segments ahead, on fake tensors, and puts regions in the place of their light calls."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from operator import getitem
from typing import Any, NamedTuple

import torch
from onnx import ModelProto, ValueInfoProto
from torch import Tensor, fx

from ortsweep.ir.dims import BATCH_SIZE, COUNTED, LENGTH, TOKENS, size_of, sizes_at
from ortsweep.runtime.torch.operators.registry import DTYPES
from ortsweep.runtime.torch.regions.cutting import Cut, Group, bytes_of
from ortsweep.runtime.torch.regions.region import TRACING, region_for
from ortsweep.runtime.torch.regions.signature import Signature
from ortsweep.runtime.torch.rehearsal import Rehearsal
from ortsweep.runtime.torch.translate import Translation

MOST_REGIONS = 16  # each takes a second or two to compile. One is the loss's
_BYTES_OF_A_LAUNCH = 2**23  # what a GPU could move in the time of one more kernel
_LEAST_SHARE = 0.002  # of what all regions save, for one to be compiled

# Two values of each size, without a common factor. How a tensor differs between them shows what it depends on.
_TRIED = {BATCH_SIZE: (8, 37), TOKENS: (4096, 4099), COUNTED: (2048, 2053)}
_LONGEST_TRIED = 32  # and one less, so that lengths which are a few longer or shorter have no common factor either


class _Candidate(NamedTuple):
    calls: list[fx.Node]  # with the views that they read
    inputs: list[fx.Node]
    outputs: list[fx.Node]
    key: tuple[Hashable, Signature | None]
    gain: int  # in bytes


def fuse_segments(
    segments: Sequence[ModelProto],
    translate: Callable[..., Translation],
    context: int,
    device: torch.device,
    deterministic: bool,
) -> list[tuple[Translation, fx.GraphModule]]:
    """Returns each segment's translation, and a module that takes the same inputs and calls regions.

    `translate` takes a segment's number, its examples, and the context in which to call operators.
    """
    with TRACING:
        found = list(_rehearsed(segments, translate, context, device))
    cuts = [Cut(translation.module.graph, *examples) for translation, examples in found]
    candidates = [
        {group: _candidate(cut, group, examples) for group in cut.groups}
        for cut, (_, examples) in zip(cuts, found, strict=True)
    ]
    gains, functions = Counter[tuple[Hashable, Signature | None]](), dict[Hashable, Callable[..., Any]]()
    for each in (each for own in candidates for each in own.values()):
        gains[each.key] += each.gain
        if each.key not in functions:
            functions[each.key] = _module(each).forward
    for key, gain in gains.most_common(MOST_REGIONS - 1):
        if gain > _LEAST_SHARE * gains.total() and (signature := key[1]):
            functions[key] = region_for(key[0], functions[key], signature, device, deterministic).run
    return [
        (translation, _rebuilt(translation.module.graph, cut, own, functions))
        for (translation, _), cut, own in zip(found, cuts, candidates, strict=True)
    ]


def _rehearsed(
    segments: Sequence[ModelProto], translate: Callable[..., Translation], context: int, device: torch.device
) -> Iterator[tuple[Translation, list[dict[fx.Node, Any]]]]:
    """Yields each translation, and its nodes' results for both tried sizes."""
    length = min(context - context % 2, _LONGEST_TRIED)
    tried = _TRIED | {LENGTH: (length, length - 1) if length > 2 else (context, context)}
    rehearsal, known = Rehearsal(), [dict[str, Tensor](), dict[str, Tensor]()]

    def example(declared: ValueInfoProto, side: int) -> Tensor:
        tensor, sizes = declared.type.tensor_type, {name: both[side] for name, both in tried.items()}
        with rehearsal.faking():
            shape = sizes_at(map(size_of, tensor.shape.dim), sizes)
            return torch.empty(shape, dtype=DTYPES[tensor.elem_type], device=device)

    for number, segment in enumerate(segments):
        for side, own in enumerate(known):
            own |= {each.name: example(each, side) for each in segment.graph.input if each.name not in own}
        translation = translate(number, known[0], rehearsal.faking)
        results = [rehearsal.run(translation, [own[name] for name in translation.fed]) for own in known]
        for own, found in zip(known, results, strict=True):
            own.update(zip(translation.made, found[translation.module.graph.output_node()], strict=True))
        yield translation, results


def _candidate(cut: Cut, group: Group, examples: Sequence[Mapping[fx.Node, Any]]) -> _Candidate:
    inputs, outputs, calls = cut.inputs(group), cut.outputs(group), dict[fx.Node, None]()

    def add(node: fx.Node) -> None:
        for view in (each for each in node.all_input_nodes if cut.base_of(each) is not each and each not in calls):
            add(view)
        calls[node] = None

    for call in group.calls:
        add(call)
    numbers = {node: f"%{number}" for number, node in enumerate([*inputs, *calls])}
    code = [(node.target, repr(fx.map_arg((node.args, node.kwargs), numbers.__getitem__))) for node in calls]
    key = (*code, *map(numbers.__getitem__, outputs))

    def moved(nodes: Sequence[fx.Node]) -> int:
        return bytes_of([examples[0][each] for each in nodes])

    kernels = [node for node in group.calls if node.target is not getitem]
    apart = sum(
        moved([node, *node.all_input_nodes]) + _BYTES_OF_A_LAUNCH * max(len(node.all_input_nodes) - 1, 1)
        for node in kernels
    )
    signature = Signature.of(*([each[node] for node in inputs] for each in examples))
    gain = max(apart - moved([*inputs, *outputs]) - _BYTES_OF_A_LAUNCH, 0) if signature else 0
    return _Candidate(list(calls), inputs, outputs, (key, signature), gain)


def _module(candidate: _Candidate) -> fx.GraphModule:
    graph = fx.Graph()
    copies = {node: graph.placeholder(f"x{number}") for number, node in enumerate(candidate.inputs)}
    for node in candidate.calls:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(map(copies.__getitem__, candidate.outputs)))
    return fx.GraphModule(torch.nn.Module(), graph)


def _rebuilt(
    source: fx.Graph, cut: Cut, candidates: Mapping[Group, _Candidate], functions: Mapping[Hashable, Callable[..., Any]]
) -> fx.GraphModule:
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    due = {group.place: each for group, each in candidates.items() if group.calls}

    def copy_of(node: fx.Node) -> fx.Node:
        if node not in copies:  # a view, which is made when it is first needed
            copies[node] = graph.node_copy(node, copy_of)
        return copies[node]

    for place, node in enumerate(source.nodes):
        if each := due.get(place):
            call = graph.call_function(_caller(functions[each.key]), tuple(map(copy_of, each.inputs)))
            copies |= {node: graph.call_function(getitem, (call, slot)) for slot, node in enumerate(each.outputs)}
        elif node not in cut.group_of and cut.base_of(node) is node:
            copy_of(node)
    return fx.GraphModule(torch.nn.Module(), graph)


def _caller(function: Callable[..., Any]) -> Callable[..., Any]:
    """fx writes code that names each function, which it cannot do for a method."""

    def region(*inputs: Any) -> Any:
        return function(*inputs)

    return region
