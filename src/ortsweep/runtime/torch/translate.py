"""Turns an ONNX graph into a `torch.fx` graph.

Each node runs once on example inputs. That gives every shape, so all arithmetic on shapes is folded away, and the
result reads nothing back from the device. If shapes vary, the host does that arithmetic once for each new shape.
"""

import functools
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from operator import getitem
from typing import Any, NamedTuple

import numpy as np
import torch
from onnx import ModelProto, NodeProto
from torch import Tensor, fx

from ortsweep.ir.edit import reads
from ortsweep.ir.rewrite import Op
from ortsweep.runtime.torch.constants import Constants, can_be_folded
from ortsweep.runtime.torch.operators import OPERATORS
from ortsweep.runtime.torch.operators.registry import Cost, KernelOptions, Operator

_ON_THE_DEVICE: tuple[str, ...] = (
    "Expand",
    "Slice",
    "Reshape",
    "Unsqueeze",
    "Transpose",
    "Gather",
    "Where",
    "Trilu",
    "Add",
    "Mul",
)
_ON_THE_DEVICE += ("And", "Or", "Not", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
_KEPT = {"numbers": 64, "tensors": 2}  # for so many of the latest shapes
# Keys of a call's `meta`: its operator's `Cost`, and whether the host computes "numbers" or "tensors" from shapes.
COST, ON_HOST = "ortsweep.cost", "ortsweep.on_host"


class Translation(NamedTuple):
    """A graph as a torch module. `module(*fed tensors, *bound)` writes into the buffers, and returns the rest."""

    module: fx.GraphModule
    fed: list[str]
    bound: list[Tensor]  # buffers and constants
    made: list[str]


class _Value(NamedTuple):
    """A tensor; or a Python value, which then stands in both places."""

    node: Any
    example: Any


def translate(
    model: ModelProto,
    buffers: Mapping[str, Tensor],
    examples: Mapping[str, Tensor],
    constants: Constants,
    options: KernelOptions,
    shapes_vary: bool = False,
    trying: Callable[[], AbstractContextManager[Any]] = nullcontext,
) -> Translation:
    """Turns an ONNX graph into a `torch.fx` module for the shapes of one batch, or with `shapes_vary` for any.

    Changes neither `buffers` nor `examples`, which holds the other inputs. Operators run on those within `trying`.
    """
    return _Translator(model, buffers, constants, options, trying).run(examples, shapes_vary)


def write(buffer: Tensor, value: Tensor) -> None:
    """Puts a result into its buffer, unless it was computed there."""
    if value is not buffer:
        buffer.copy_(value if value.shape == buffer.shape else value.reshape(buffer.shape))


def _own_copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _sizes(x: Tensor, start: int | None, end: int | None) -> tuple[int, ...]:
    return tuple(x.shape[start:end])


def _remembered(function: Callable[..., Any], count: int) -> Callable[..., Any]:
    cached = functools.lru_cache(count)(function)

    def of_shapes(*shapes: Any) -> Any:
        return cached(*shapes)

    return of_shapes


class _Translator:
    def __init__(
        self,
        model: ModelProto,
        buffers: Mapping[str, Tensor],
        constants: Constants,
        options: KernelOptions,
        trying: Callable[[], AbstractContextManager[Any]],
    ) -> None:
        self._source, self._buffers, self._constants = model.graph, buffers, constants
        self._options, self._trying = options, trying
        self._graph, self._upload = fx.Graph(), functools.partial(torch.tensor, device=constants.device)
        self._values: dict[str, _Value] = {}
        self._bound: dict[int, _Value] = {}  # by the tensor's id, since one may have two names
        self._outputs = {each.name for each in self._source.output}
        self._reads_left = Counter(name for node in self._source.node for name in reads(node))
        self._last_placeholder: fx.Node | None = None
        self._shapes: dict[str, fx.Node] = {}  # the results of Shape and Size, if shapes vary
        self._sized: dict[str, frozenset[str]] = {}  # for each constant that follows from some of those, which
        self._derived: dict[tuple[str, bool], _Value] = {}  # such constants, as tensors or not

    def run(self, examples: Mapping[str, Tensor], shapes_vary: bool) -> Translation:
        source, self._shapes_vary = self._source, shapes_vary
        self._constants.add_initializers(source.initializer)
        fed = [each.name for each in source.input if each.name not in self._buffers and self._reads_left[each.name]]
        fed = [name for name in fed if name not in self._constants]
        for name in fed:
            self._values[name] = _Value(self._placeholder(), examples[name])
        for node in source.node:
            self._add(node)
            for name in reads(node):
                self._reads_left[name] -= 1
                if not self._reads_left[name] and name not in self._outputs:
                    self._values.pop(name, None)
        made = [each.name for each in source.output if each.name not in self._buffers]
        self._graph.output(tuple(self._tensor(name).node for name in made))
        for call in reversed(self._graph.nodes):  # some were needed only for their shape
            if call.op == "call_function" and not call.users and call.target is not write:
                self._graph.erase_node(call)
        bound = [each.example for each in self._bound.values()]
        return Translation(fx.GraphModule(torch.nn.Module(), self._graph), fed, bound, made)

    def _placeholder(self) -> fx.Node:
        last = self._last_placeholder
        with self._graph.inserting_after(last) if last else self._graph.inserting_before():
            self._last_placeholder = self._graph.placeholder(f"x{len(self._graph.nodes)}")
        return self._last_placeholder

    def _bind(self, tensor: Tensor) -> _Value:
        if id(tensor) not in self._bound:
            self._bound[id(tensor)] = _Value(self._placeholder(), tensor)
        return self._bound[id(tensor)]

    def _is_constant(self, name: str) -> bool:
        return name not in self._values and name in self._constants

    def _tensor(self, name: str) -> _Value:
        if name in self._values:
            return self._values[name]
        if name in self._sized:
            return self._from_shapes(name, as_tensor=True)
        return self._bind(self._constants.tensor(name) if name in self._constants else self._buffers[name])

    def _add(self, node: NodeProto) -> None:
        attributes = Op(node, {}).attributes if node.op_type != "Constant" else {}
        if node.op_type in ("Shape", "Size") and not self._is_constant(node.input[0]):
            x, result = self._tensor(node.input[0]), node.output[0]
            measure, span = (
                (torch.numel, ()) if node.op_type == "Size" else (_sizes, tuple(map(attributes.get, ("start", "end"))))
            )
            self._constants.add_value(result, np.array(measure(x.example, *span), np.int64))
            if self._shapes_vary and node.input[0] not in self._buffers:
                self._shapes[result] = self._graph.call_function(measure, (x.node, *span))
                self._shapes[result].meta[ON_HOST] = "numbers"
                self._sized[result] = frozenset([result])
        elif can_be_folded(node) and not any(name in self._values or name in self._buffers for name in reads(node)):
            self._constants.add_node(node)
            if shapes := frozenset[str]().union(*(self._sized.get(name, ()) for name in reads(node))):
                self._sized |= dict.fromkeys(node.output, shapes)
        elif not self._takes_shortcut(node, operator := OPERATORS[node.op_type], attributes):
            self._values |= self._call(node, operator, attributes)
        for name in node.output:
            if name in self._outputs and name in self._buffers:
                self._graph.call_function(write, (self._bind(self._buffers[name]).node, self._tensor(name).node))

    def _takes_shortcut(self, node: NodeProto, operator: Operator, attributes: dict[str, Any]) -> bool:
        if not (shortcut := operator.shortcut) or not all(map(self._is_constant, node.input)):
            return False
        if node.input[0] in self._sized:
            upload = self._upload
            call = self._on_host(
                node.input[0], lambda x: shortcut(x) or operator.function(upload(x), **attributes), "tensors"
            )
            for slot, name in enumerate(node.output):
                self._values[name] = _Value(self._graph.call_function(getitem, (call.node, slot)), call.example[slot])
            return True
        results = shortcut(*map(self._constants.array, node.input))
        self._values |= {name: _Value(each, each) for name, each in zip(node.output, results or (), strict=False)}
        return results is not None

    def _on_host(self, name: str, finish: Callable[[np.ndarray], Any], kind: str) -> _Value:
        sources = sorted(self._sized[name])
        compute = self._constants.function(name, self._sized, sources)
        function = _remembered(lambda *shapes: finish(compute(*shapes)), _KEPT[kind])
        call = self._graph.call_function(function, tuple(self._shapes[each] for each in sources))
        call.meta[ON_HOST] = kind
        return _Value(call, finish(compute(*map(self._constants.array, sources))))

    def _from_shapes(self, name: str, as_tensor: bool) -> _Value:
        """Large tensors, such as masks, grow out of small ones on the device."""
        if (name, as_tensor) not in self._derived:
            node = self._constants.producer(name)
            if not as_tensor:
                value = self._on_host(name, np.ndarray.tolist, "numbers")
            elif node and node.op_type in _ON_THE_DEVICE:
                value = self._call(node, OPERATORS[node.op_type], Op(node, {}).attributes)[name]
            else:
                value = self._on_host(name, self._upload, "tensors")
            self._derived[name, as_tensor] = value
        return self._derived[name, as_tensor]

    def _call(self, node: NodeProto, operator: Operator, attributes: dict[str, Any]) -> dict[str, _Value]:
        spared = (
            operator.spares(self._options, self._tensor(node.input[0]).example, **attributes) if operator.spares else ()
        )
        arguments = [
            self._argument(name, operator, slot) if name and slot not in spared else _Value(None, None)
            for slot, name in enumerate(node.input)
        ]
        wanted = [name in self._outputs or self._reads_left[name] > 0 for name in node.output]
        offered = {"options": self._options, "wanted": wanted}
        keywords = attributes | {key: value for key, value in offered.items() if key in operator.keywords}
        function, cost = operator.function, operator.cost
        first = node.output[0]
        if node.op_type == "Identity" and first in self._outputs and first not in self._buffers:
            function, cost = _own_copy, Cost.HEAVY  # a collective may change it in place
        with self._trying():
            results = function(*(each.example for each in arguments), **keywords)

        buffer = self._buffers.get(first) if first in self._outputs else None
        takes_buffer = "out" in operator.keywords and (cost == Cost.HEAVY or not self._options.fuses)
        if buffer is not None and takes_buffer and (results.shape, results.dtype) == (buffer.shape, buffer.dtype):
            keywords["out"] = self._bind(buffer).node
        call = self._graph.call_function(function, tuple(each.node for each in arguments), keywords)
        call.meta[COST] = cost
        if isinstance(results, Tensor):
            return {first: _Value(call, results)}
        made = ((slot, name) for slot, name in enumerate(node.output) if wanted[slot])
        return {name: _Value(self._graph.call_function(getitem, (call, slot)), results[slot]) for slot, name in made}

    def _argument(self, name: str, operator: Operator, slot: int) -> _Value:
        takes_number = operator.takes(slot, float) or operator.takes(slot, int)
        if not self._is_constant(name) or (operator.takes(slot, Tensor) and not takes_number):
            return self._tensor(name)
        if name in self._sized:
            return self._from_shapes(name, as_tensor=operator.takes(slot, Tensor))
        value = self._constants.array(name)
        if value.ndim and operator.takes(slot, Tensor):
            return self._bind(self._constants.tensor(name, value))
        return _Value(value.tolist(), value.tolist())
