"""The nodes between the weights and the loss, and the refusal of any whose gradient is not known to be right."""

from collections.abc import Collection, Iterator

from onnx import ModelProto, NodeProto, TensorProto

from ortsweep.errors import UserError
from ortsweep.ir.edit import attribute, label, reads
from ortsweep.ir.experts import EXPERTS_DOMAIN
from ortsweep.ir.exported import stops_gradient

# Operators whose gradient in onnxruntime-training the tests confirm. All others are rewritten, registered or refused.
BUILT_IN = {
    *("Abs", "Add", "Clip", "Cos", "Div", "Erf", "Exp", "Log", "Mul", "Neg", "Pow", "Reciprocal", "Sin", "Sqrt", "Sub"),
    *("FastGelu", "Gelu", "LeakyRelu", "LogSoftmax", "Relu", "Sigmoid", "Softmax", "Tanh", "Where"),
    *(
        "Cast",
        "Concat",
        "Expand",
        "Gather",
        "GatherElements",
        "Identity",
        "Pad",
        "Reshape",
        "Slice",
        "Split",
        "Transpose",
    ),
    *("BatchNormalization", "Conv", "ConvTranspose", "Gemm", "LayerNormalization", "MatMul", "MaxPool", "ReduceSum"),
    "ScatterElements",  # with the reduction "add". The others have been rewritten
}

# How many leading inputs carry a gradient, where not all do.
_DIFFERENTIABLE_INPUTS = dict.fromkeys(
    [
        *("Shape", "Size", "ConstantOfShape", "Range", "OneHot", "EyeLike", "NonZero", "ArgMax", "ArgMin", "Route"),
        *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf"),
        *("Floor", "Ceil", "Round", "Sign", "RandomNormalLike", "RandomUniformLike", "Bernoulli"),
    ],
    0,
)
_DIFFERENTIABLE_INPUTS |= dict.fromkeys(("Dropout", "Resize", "Pad", "CastLike", "Gather", "GatherElements"), 1)
_DIFFERENTIABLE_INPUTS |= {"BatchNormalization": 3}
FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)
_WAYS_OUT = {
    "If": "Compute both branches and choose with `where`",
    "Loop": "Unroll the loop, as tracing a Python loop does",
    "Scan": "Unroll the loop, as tracing a Python loop does",
} | dict.fromkeys(("QuantizeLinear", "DynamicQuantizeLinear"), "The model is quantized. Train its float32 original")


def gradient_inputs(node: NodeProto) -> list[str]:
    """Returns the node's inputs to which a gradient can flow back."""
    if stops_gradient(node) or (node.op_type == "Cast" and attribute(node, "to") not in FLOAT_TYPES):
        return []
    return list(reads(node))[: _DIFFERENTIABLE_INPUTS.get(node.op_type)]


def _gradient_outputs(node: NodeProto) -> list[str]:
    return list(node.output[: 1 if node.op_type in ("TopK", "MaxPool", "Dropout") else None])


def influences(model: ModelProto, output: str, through_stops: bool = False) -> set[str]:
    """The tensors with respect to which `output` has a gradient, or would have one without any `detach()`."""
    found = {output}
    for node in reversed(model.graph.node):
        if found.intersection(_gradient_outputs(node)):
            found.update(node.input if through_stops and stops_gradient(node) else gradient_inputs(node))
    return found


def nodes_between(model: ModelProto, weights: Collection[str], output: str) -> Iterator[NodeProto]:
    """The nodes through which the gradient of `output` flows to these weights."""
    upstream, downstream = influences(model, output), set(weights)
    for node in model.graph.node:
        if downstream.intersection(gradient_inputs(node)) and upstream.intersection(_gradient_outputs(node)):
            downstream.update(_gradient_outputs(node))
            yield node


def refuse_unknown_gradients(model: ModelProto, weights: Collection[str], output: str, known: Collection[str]) -> None:
    """Raises UserError if the gradient must flow through an operator that is not in `known`.

    The gradient builder passes over some operators without a word, which would leave a gradient partial.
    """
    for node in nodes_between(model, weights, output):
        is_standard = node.domain in ("", "ai.onnx") or node.op_type in ("Gelu", "FastGelu")
        if (node.op_type not in known or not is_standard) and node.domain != EXPERTS_DOMAIN:
            way_out = _WAYS_OUT.get(node.op_type, "Replace it with operators that docs/operators.md lists")
            raise UserError(
                f"No gradient flows through {label(node)}. "
                f"{way_out}, or freeze the weights before it with `weights_not_to_train`."
            )
