"""The output layer with its cross-entropy, computed in chunks so that not all logits exist at once."""

from onnx import ModelProto

from ortsweep.compiler.fusions.cross_entropy import native, standard
from ortsweep.compiler.fusions.cross_entropy.pattern import CrossEntropy, on_counted_rows, replace_cross_entropy
from ortsweep.compiler.fusions.fusion import Fusion, fused
from ortsweep.ir.edit import Nodes
from ortsweep.ir.facts import Facts


def _for_torch(model: ModelProto, facts: Facts) -> None:
    def build(found: CrossEntropy, n: Nodes) -> list[str]:
        if found.layer is None:
            return fused(n, "CrossEntropy", 2, found.logits, found.labels, found.incoming, floor=found.floor)
        return on_counted_rows(model, found, n, dense_for_torch)

    replace_cross_entropy(model, facts, build)


def dense_for_torch(found: CrossEntropy, n: Nodes, *teacher: str, **of_teacher: object) -> list[str]:
    """Adds the torch executor's kernel, whose function explains the further inputs and attributes."""
    layer = found.layer
    assert layer, "only a dense one comes here"
    inputs = layer.x, layer.gemm.input(1), layer.gemm.input(2), found.labels, found.incoming
    attributes = {"transB": layer.gemm.get("transB", 0), **layer.shaping._asdict(), "floor": found.floor}
    return fused(n, "DenseCrossEntropy", 4, *inputs, *teacher, **attributes, **of_teacher)


_KERNELS = ("ChunkedCrossEntropy", "DenseCrossEntropy", "CrossEntropy")
FUSION = Fusion(60, standard.fuse_output_layer, native.fuse_output_layer, _for_torch, tokenwise=_KERNELS)
