"""Rewrites what ONNX Runtime 1.19's graph optimizations get wrong, in training and in a user's default session."""

from onnx import ModelProto

from ortsweep.compiler.autodiff.expand import EXPANSIONS
from ortsweep.ir.edit import Nodes, attribute, remove_unused
from ortsweep.ir.facts import Facts
from ortsweep.ir.links import Links
from ortsweep.ir.rewrite import Op, apply_rewrites


def avoid_faults(model: ModelProto, facts: Facts, has_fixed_sizes: bool) -> bool:
    """Returns whether it changed the graph. `has_fixed_sizes` says that only the batch size may ever vary."""
    links = Links(model)
    has_transposes = any(node.op_type == "Transpose" for node in model.graph.node)

    def is_transposed(tensor: str) -> bool:
        node = links.producer(tensor, "Transpose", "Identity", "Cast")
        return node is not None and (node.op_type == "Transpose" or is_transposed(node.input[0]))

    def with_a_column(op: Op, n: Nodes) -> str | None:
        """A Transpose that is fused into a product with a vector is lost."""
        if not is_transposed(op.x) or len(op.shape(1)) != 1:
            return None
        return n.Squeeze(n.MatMul(op.x, n.Unsqueeze(op.inputs[1], [1])), [-1])

    def as_products(op: Op, n: Nodes) -> str | None:
        """A Transpose that is moved through a cubic Resize gives it axes that it cannot scale."""
        is_at_risk = attribute(op.node, "mode") == b"cubic" and has_transposes
        if not is_at_risk or not has_fixed_sizes or op.get("coordinate_transformation_mode") == "tf_crop_and_resize":
            return None
        return str(EXPANSIONS["Resize"](op, n))

    if changed := apply_rewrites(model, {"MatMul": with_a_column, "Resize": as_products}, facts, only=facts):
        remove_unused(model)
    return changed
