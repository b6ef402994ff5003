"""Refuses the graphs that ONNX Runtime's CUDA provider would run without an error, and wrongly."""

import math
from collections.abc import Collection

from onnx import ModelProto, NodeProto

from ortsweep.errors import UserError
from ortsweep.ir.edit import label
from ortsweep.ir.facts import declared_facts
from ortsweep.runtime.onnxruntime.cuda_kernels import nodes_on_the_host

_MOST_ELEMENTS = 2**31 - 1  # its kernels index with 32 bits
_WAY_OUT = "`executor: torch`"


def refuse_what_would_go_wrong(model: ModelProto, bound_once: Collection[str]) -> None:
    """Raises UserError if ONNX Runtime's CUDA provider would train this graph wrongly.

    The batch size is fixed already. `bound_once` names the inputs whose memory changes between runs.
    """
    for node in nodes_on_the_host(model):
        _refuse_stale_inputs(node, bound_once)
    for name, fact in declared_facts(model).items():
        if (elements := math.prod(size for size in fact.shape if isinstance(size, int))) > _MOST_ELEMENTS:
            raise UserError(
                f"The tensor '{name}' has {elements:,} elements, and on a GPU ONNX Runtime can index only "
                f"{_MOST_ELEMENTS:,}. Lower `batch_size`, or set {_WAY_OUT}."
            )


def _refuse_stale_inputs(node: NodeProto, bound_once: Collection[str]) -> None:
    """An input that a CPU node reads is copied to the host once, when it is bound."""
    if stale := [name for name in node.input if name in bound_once]:
        raise UserError(
            f"ONNX Runtime would run {label(node)} on the CPU, with a copy of '{stale[0]}' that is never updated. "
            f"Set {_WAY_OUT}."
        )
