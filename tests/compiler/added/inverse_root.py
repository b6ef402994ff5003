"""`1 / sqrt(x)` as one kernel of the torch executor."""

from torch import Tensor

from ortsweep.compiler.fusions.fusion import Fusion, at_each, fused
from ortsweep.runtime.torch.operators.registry import operator

CALLS = []


@operator("InverseRoot")
def inverse_root(x: Tensor) -> Tensor:
    CALLS.append(x.shape)
    return x.rsqrt()


def _inverse_root(op, links, n):
    if not (root := links.producer(op.x, "Sqrt")):
        return []
    n.rename(fused(n, "InverseRoot", 1, root.input[0])[0], op.node.output[0])
    return [op.node.output[0]]


FUSION = Fusion(torch=at_each(["Reciprocal"], _inverse_root), tokenwise=("InverseRoot",))
