"""Which nodes the torch executor cannot run."""

from onnx import ModelProto, NodeProto
from torch import Tensor

from ortsweep.ir.facts import data_dependent
from ortsweep.ir.program import BOUND_INPUTS, RANKS_DOMAIN, TORCH_DOMAIN
from ortsweep.ir.rewrite import Op
from ortsweep.runtime.torch.operators import OPERATORS


def untranslatable(model: ModelProto) -> list[NodeProto]:
    """Returns the nodes that the torch executor cannot run.

    What does not depend on the data does not count: ONNX Runtime computes it, once.
    """
    varying = data_dependent(model, [each.name for each in model.graph.input if each.name not in BOUND_INPUTS])
    running = (node for node in model.graph.node if varying.intersection(node.output) and node.domain != RANKS_DOMAIN)
    return [node for node in running if not _has_translation(node, varying)]


def _has_translation(node: NodeProto, varying: set[str]) -> bool:
    operator, attributes = OPERATORS.get(node.op_type), Op(node, {}).attributes
    if operator is None or node.domain not in ("", "ai.onnx", "com.microsoft", TORCH_DOMAIN):
        return False
    takes_inputs = all(operator.takes(slot, Tensor) for slot, name in enumerate(node.input) if name in varying)
    takes_attributes = attributes.keys() <= operator.keywords and (not operator.accepts or operator.accepts(attributes))
    return takes_inputs and takes_attributes
