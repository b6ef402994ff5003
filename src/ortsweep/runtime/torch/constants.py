"""What does not depend on the data: shapes, masks and tables. ONNX Runtime computes each when it is read."""

import hashlib
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper
from torch import Tensor

from ortsweep.ir.edit import OPSET, attribute, declare, reads
from ortsweep.ir.facts import RANDOM_OPERATORS
from ortsweep.ir.links import rename_tensors
from ortsweep.runtime.onnxruntime import sessions


def can_be_folded(node: NodeProto) -> bool:
    """Whether the node can be computed ahead if its inputs are constant. numpy has no bfloat16."""
    is_bfloat16 = node.op_type == "Cast" and attribute(node, "to") == TensorProto.BFLOAT16
    return node.domain in ("", "com.microsoft") and node.op_type not in RANDOM_OPERATORS and not is_bfloat16


class Constants:
    """The tensors that do not depend on the data, computed when first needed. A graph's segments share them."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._values: dict[str, np.ndarray] = {}
        self._pending: dict[str, tuple[int, NodeProto]] = {}
        self._tensors: dict[str, Tensor] = {}
        self._sessions: dict[bytes, Any] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._values or name in self._pending

    def add_initializers(self, initializers: Iterable[TensorProto]) -> None:
        self._values |= {each.name: numpy_helper.to_array(each) for each in initializers if each.name not in self}

    def add_value(self, name: str, value: np.ndarray) -> None:
        self._values[name] = value

    def add_node(self, node: NodeProto) -> None:
        """Takes in a node whose inputs are all constants already."""
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            self._values[node.output[0]] = numpy_helper.to_array(node.attribute[0].t)
        for name in node.output:
            if name and name not in self:
                self._pending[name] = len(self._pending), node

    def array(self, name: str) -> np.ndarray:
        """Returns a constant on the host. A large one is not kept: it is either uploaded or never needed again."""
        if name in self._values:
            return self._values[name]
        value = self._computed(name)
        if value.size <= 64:
            self._values[name] = value
        return value

    def tensor(self, name: str, value: np.ndarray | None = None) -> Tensor:
        """Returns a constant on the device. Giving its `value` spares computing it again."""
        if name not in self._tensors:
            self._tensors[name] = torch.tensor(self.array(name) if value is None else value).to(self.device)
        return self._tensors[name]

    def function(self, name: str, varying: Collection[str], sources: Sequence[str]) -> Callable[..., np.ndarray]:
        """Returns what computes one of the tensors in `varying` from other values of the shapes in `sources`."""
        nodes, given = self._recipe(name, set(varying).difference(sources))
        names = {
            old: str(number) for number, old in enumerate([*given, *(x for node in nodes for x in node.output if x)])
        }
        constants = [numpy_helper.from_array(x, names[key]) for key, x in given.items() if key not in sources]
        inputs = [declare(names[key], np.int64, [None] * given[key].ndim) for key in sources]
        graph = helper.make_graph(nodes, "sizes", [], [ValueInfoProto(name=name)], constants)
        rename_tensors(graph, names)
        graph.input.extend(inputs)
        for node in graph.node:
            node.ClearField("name")
        if (key := hashlib.sha256(graph.SerializeToString()).digest()) not in self._sessions:  # layers repeat a few
            self._sessions[key] = _opened(graph)
        session, order = self._sessions[key], [names[key] for key in sources]

        def compute(*shapes: Any) -> np.ndarray:
            given = {key: np.array(shape, np.int64) for key, shape in zip(order, shapes, strict=True)}
            return sessions.run(session, given)[names[name]]

        return compute

    def producer(self, name: str) -> NodeProto | None:
        """Returns the node that computes a constant, if one does."""
        return self._pending[name][1] if name in self._pending else None

    def _computed(self, name: str) -> np.ndarray:
        nodes, given = self._recipe(name, ())
        inputs = [declare(key, value.dtype, value.shape) for key, value in given.items()]
        return sessions.run(_opened(helper.make_graph(nodes, name, inputs, [ValueInfoProto(name=name)])), given)[name]

    def _recipe(self, name: str, again: Collection[str]) -> tuple[list[NodeProto], dict[str, np.ndarray]]:
        """The nodes that lead to a tensor, and their inputs. Those in `again` are computed even if they are known."""
        nodes: dict[int, NodeProto] = {}
        given: dict[str, Any] = {}
        waiting, seen = [name], {name}
        while waiting:
            if (current := waiting.pop()) in self._values and current not in again:
                given[current] = self._values[current]
            elif current in self._pending:  # or else it is made within a subgraph
                node = self._pending[current][1]
                nodes[self._pending[next(filter(None, node.output))][0]] = node
                waiting += (unseen := set(reads(node)) - seen)
                seen |= unseen
        made = {output for node in nodes.values() for output in node.output}
        return [nodes[place] for place in sorted(nodes)], {key: x for key, x in given.items() if key not in made}


def _opened(graph: GraphProto) -> Any:
    opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid("com.microsoft", 1)]
    return sessions.open_session(helper.make_model(graph, opset_imports=opsets, ir_version=10), 1, optimize=False)
