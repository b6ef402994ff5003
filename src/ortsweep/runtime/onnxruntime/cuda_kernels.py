"""Finds the nodes that ONNX Runtime would quietly run on the CPU in the middle of a GPU's step."""

import functools
from collections.abc import Iterator
from pathlib import Path

import yaml
from onnx import ModelProto, NodeProto, helper

from ortsweep.ir.edit import attribute, label
from ortsweep.ir.facts import data_dependent, element_types
from ortsweep.ir.program import RANKS_DOMAIN


@functools.cache
def _kernels() -> set[tuple[str, str]]:
    table = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text())
    return {
        (operator, dtype) for types, operators in table.items() for operator in operators for dtype in types.split()
    }


def nodes_on_the_host(model: ModelProto) -> list[NodeProto]:
    """Returns the nodes for which the CUDA provider has no kernel."""
    return [node for node, _ in _with_reasons(model)]


def nodes_without_cuda_kernel(model: ModelProto) -> list[str]:
    """Describes each node for which the CUDA provider has no kernel, and why, for a message."""
    return [f"{label(node)} {reason}" for node, reason in _with_reasons(model)]


def _with_reasons(model: ModelProto) -> Iterator[tuple[NodeProto, str]]:
    """Arithmetic on shapes does not count: it is done once, when the graph is opened."""
    varying = data_dependent(model, [each.name for each in model.graph.input])
    types = {name: helper.tensor_dtype_to_np_dtype(each).name for name, each in element_types(model).items() if each}
    for node in model.graph.node:
        if varying.intersection(node.output) and node.input and node.domain != RANKS_DOMAIN:
            dtype = types.get(node.input[node.op_type == "Where"], "an unknown type")
            if (node.op_type, dtype) not in _kernels():
                yield node, f"on {dtype}"
            elif node.op_type == "ConvTranspose" and _has_uneven_pads(node):
                yield node, "with uneven pads"


def _has_uneven_pads(node: NodeProto) -> bool:
    """As in the gradient of a SAME convolution with a stride of 2."""
    pads = attribute(node, "pads", [])
    return bool(pads[: len(pads) // 2] != pads[len(pads) // 2 :])
