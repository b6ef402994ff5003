"""Mixed precision for the torch executor, whose fused kernels take 16 bits too, and whose sums can widen."""

from collections.abc import Collection

from onnx import ModelProto, NodeProto, TensorProto

from ortsweep.compiler.targets import precision
from ortsweep.compiler.tidy import remove_identities
from ortsweep.ir import experts
from ortsweep.ir.edit import attribute, remove_unused, set_attribute
from ortsweep.ir.links import Links, sort_nodes
from ortsweep.ir.program import TORCH_DOMAIN

_FIRST = (0,)
_FUSED = (
    *("ConvTransposeGrad", "FusedAttention", "FusedAttentionGrad", "DenseCrossEntropy"),
    *("TextAttention", "TextAttentionGrad", "TwoProducts"),
    *experts.PRODUCTS,
    *("Dispatch", "Reorder"),
)
_FOLLOWING = (
    *("Spread", "ByToken", "Combine"),
    *("Mul", "Neg", "Masked", "QuickGelu", "LeakyRelu", "CrossEntropy", "ImagePool", "BatchNormInternal"),
    *("ReluGrad", "GeluGrad", "FastGeluGrad", "QuickGeluGrad", "SigmoidGrad", "TanhGrad"),
    *("ImagePoolGrad", "BatchNormalizationGrad"),
)
_POLICY = precision.Policy(
    always=(*precision.PRODUCTS, *precision.CONVOLUTIONS, *_FUSED),
    following=(*precision.ELEMENTWISE, *_FOLLOWING),
    operands=dict.fromkeys(("Masked", "Spread", "CrossEntropy", "ImagePoolGrad", "BatchNormInternal"), _FIRST)
    | {"BatchNormalizationGrad": (0, 1), "DenseCrossEntropy": (0, 1, 2, 5, 6, 7)}
    | (dict.fromkeys(experts.MOVES, _FIRST) | dict.fromkeys(experts.PRODUCTS, (0, 1)))
    | {"FusedAttention": (0, 1, 2), "FusedAttentionGrad": (0, 1, 2, 8, 9)}
    | {"TextAttention": (0, 1, 2), "TextAttentionGrad": (0, 1, 2, 7, 8), "Gemm": (0, 1, 2)},
    results=dict.fromkeys(
        ("FusedAttention", "TextAttention", "ImagePool", "BatchNormInternal", "BatchNormalizationGrad"), _FIRST
    )
    | dict.fromkeys(("Combine", "ExpertWeightGrad"), ())
    | dict.fromkeys(("CrossEntropy", "DenseCrossEntropy"), (1,)),
    cast_before=("Reshape", "Masked", "Joined", "Diagonal", "ByToken"),
)


def narrow(model: ModelProto, dtype: str, weights: Collection[str]) -> None:
    """Makes the graph compute in `dtype` where that is safe. The gradients of `weights` stay float32."""
    for node in model.graph.node:
        if node.op_type == "AttentionMask":
            set_attribute(node, "to", precision.NARROW_TYPES[dtype])
    twins = precision.Narrowing(model, dtype, weights, _POLICY).run()
    _widen_within_sums(model, twins)
    _widen_within_products(model, set(twins.values()))
    remove_identities(model)
    remove_unused(model)


def _widen_within_sums(model: ModelProto, twins: dict[str, str]) -> None:
    links = Links(model)

    def is_widened(name: str) -> bool:
        cast = links.producer(name, "Cast")
        return cast is not None and cast.input[0] == twins.get(name)

    for node in model.graph.node:
        # A bias's gradient is the sum of the rounded tensor that the weight's gradient reads too.
        if node.op_type == "ReduceSum" and node.input[0] in twins:
            if is_widened(node.input[0]) or node.output[0] in links.outputs:
                node.input[0] = twins[node.input[0]]
                set_attribute(node, "widens", 1)
        elif node.op_type == "Add" and any(map(is_widened, node.input)):
            wide, other = sorted(node.input, key=is_widened)
            node.op_type, node.domain, node.input[:] = "AddNarrow", TORCH_DOMAIN, [wide, twins[other]]
    sort_nodes(model)
    remove_unused(model)


def _widen_within_products(model: ModelProto, narrow_tensors: set[str]) -> None:
    """A product whose result is only ever widened writes float32 itself."""
    links = Links(model)
    for node in model.graph.node:
        if node.op_type == "Gemm" and len(node.input) == 2 and attribute(node, "alpha", 1) == 1:
            tensor = node.output[0]
            while reshape := links.only_consumer(tensor, "Reshape"):
                tensor = reshape.output[0]
            cast = links.only_consumer(tensor, "Cast")
            if cast and tensor in narrow_tensors and attribute(cast, "to") == TensorProto.FLOAT:
                set_attribute(node, "widens", 1)
                cast.CopyFrom(NodeProto(op_type="Identity", input=cast.input, output=cast.output))
