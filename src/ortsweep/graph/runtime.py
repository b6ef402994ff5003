"""Opening and running graphs in ONNX Runtime."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnxruntime
from onnx import ModelProto, ValueInfoProto

from ortsweep.graph.edit import copy_of, replace_all
from ortsweep.graph.program import NATIVE_DOMAIN

_FATAL_ONLY = 4  # errors arrive as exceptions


def open_session(model: ModelProto | Path, threads: int, optimize: bool = True) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    options.log_severity_level = _FATAL_ONLY
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED  # which is the order in the file
    # Between runs the cores belong to the optimizer.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if isinstance(model, ModelProto) and any(each.domain == NATIVE_DOMAIN for each in model.opset_import):
        from ortsweep.graph.native.library import native_library  # imports torch

        options.register_custom_ops_library(str(native_library()))
    source = model.SerializeToString() if isinstance(model, ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def run(session: onnxruntime.InferenceSession, values: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """All outputs by name. `values` may hold more than the graph takes."""
    outputs = session.run(None, {each.name: values[each.name] for each in session.get_inputs()})
    return dict(zip((each.name for each in session.get_outputs()), outputs, strict=True))


def watching(model: ModelProto, tensors: Sequence[str], threads: int) -> onnxruntime.InferenceSession:
    """A session whose outputs are these tensors, from anywhere in the graph."""
    probe = copy_of(model)
    replace_all(probe.graph.output, (ValueInfoProto(name=name) for name in dict.fromkeys(tensors)))
    return open_session(probe, threads, optimize=False)
