"""Makes a bfloat16 graph multiply by its FP8 weights as they are held, where a GPU has the units for that."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from onnx import ModelProto, NodeProto, TensorProto

from ortsweep.ir.edit import Nodes, attribute, is_plain_gemm, optional_input, reads, remove_unused, replace_all
from ortsweep.ir.links import Links
from ortsweep.ir.program import TORCH_DOMAIN, half_copy, packed_parts
from ortsweep.runtime.narrow_weights import Packing

_MULTIPLE = 16  # of which both sizes of a weight must be, for the kernel


def has_fp8_units(device: torch.device) -> bool:
    """torch has kernels with a scale for each row from Ada to Blackwell."""
    return (
        device.type == "cuda" and not torch.version.hip and (8, 9) <= torch.cuda.get_device_capability(device) < (13,)
    )


def multiply_in_fp8(model: ModelProto, weights: Mapping[str, Packing], undoes_rounding: bool) -> None:
    """Makes the products with these weights' 16-bit copies read codes and scales, for `read_packed_weights` to declare.

    With `undoes_rounding`, the same kernels run, but each result gets back what rounding the other operand has cost.
    It is then as exact as one in bfloat16, which lets the guard keep that type's tolerance.
    """
    links, n = Links(model), Nodes("ortsweep/fp8")
    fitting = {half_copy(name): name for name, each in weights.items() if not any(x % _MULTIPLE for x in each.shape)}
    for node in model.graph.node:
        joined = links.producer(node.input[1], "Joined") if _is_plain_product(node) else None
        parts = joined.input if joined else node.input[1:2]
        if _is_plain_product(node) and all(name in fitting for name in parts):
            names = [fitting[name] for name in parts]
            _replace(node, names, weights[names[0]], n, undoes_rounding)
        else:
            n.made.append(node)
    replace_all(model.graph.node, n.made)
    remove_unused(model)


def _is_plain_product(node: NodeProto) -> bool:
    return is_plain_gemm(node) or node.op_type == "TwoProducts"


def _replace(node: NodeProto, weights: Sequence[str], packing: Packing, n: Nodes, undoes_rounding: bool) -> None:
    codes, scales = (
        n.Joined(*parts, axis=0, domain=TORCH_DOMAIN) if parts[1:] else parts[0]
        for parts in zip(*map(packed_parts, weights), strict=True)
    )
    x = rounded = node.input[0]
    if is_backward := bool(attribute(node, "transB")) == packing.is_transposed:
        rounded, codes = n.several("BackwardOperands", 2, x, codes, scales, domain=TORCH_DOMAIN)
    x_scales = n.RowScales(rounded, domain=TORCH_DOMAIN)
    outer = n.constant(np.ones((packing.shape[1], 1), np.float32)) if is_backward else scales
    operands = n.InFp8(rounded, x_scales, domain=TORCH_DOMAIN), x_scales, codes, outer
    term = node.input[2:4] if node.op_type == "TwoProducts" else []
    bias, options = optional_input(node, 2 + len(term)), {"transD": attribute(node, "transD", 0)}
    result = n.ScaledProduct(*operands, bias, *term, **options, domain=TORCH_DOMAIN)
    if undoes_rounding:
        result = n.Add(result, n.LostInRounding(x, *operands, *[scales] * is_backward, domain=TORCH_DOMAIN))
    if attribute(node, "widens"):
        n.Cast(result, to=TensorProto.FLOAT)
    n.made[-1].output[0] = node.output[0]


def round_early(model: ModelProto) -> None:
    """Moves each rounding to where its operand is made, so that they are fused although an adapter reads that first."""
    links, following, ordered = Links(model), defaultdict[str, list[NodeProto]](list), dict[str, NodeProto]()
    for node in (node for node in model.graph.node if node.op_type == "InFp8"):
        source = node.input[0]
        while maker := links.producer(source, "BackwardOperands", "Reshape", "Identity"):
            source = maker.input[0]
        following[source].append(node)

    def place(node: NodeProto) -> None:
        if (key := "".join(node.output)) not in ordered:
            for maker in filter(None, map(links.producer, reads(node))):
                place(maker)
            ordered[key] = node

    for node in model.graph.node:
        for each in (node, *(rounding for name in node.output for rounding in following.get(name, ()))):
            place(each)
    replace_all(model.graph.node, ordered.values())
