"""Runs one native kernel."""

import numpy as np
from onnx import TensorProto, helper

from ortsweep.ir.edit import OPSET, declare
from ortsweep.ir.program import NATIVE_DOMAIN
from ortsweep.runtime.onnxruntime import sessions


def kernel(name, outputs, *inputs, threads=1):
    values = {f"x{slot}": np.asarray(each) for slot, each in enumerate(inputs) if each is not None}
    read = ["" if each is None else f"x{slot}" for slot, each in enumerate(inputs)]
    results = [helper.make_tensor_value_info(f"y{slot}", TensorProto.FLOAT, None) for slot in range(outputs)]
    node = helper.make_node(name, read, [each.name for each in results], domain=NATIVE_DOMAIN)
    graph = helper.make_graph([node], name, [declare(key, x.dtype, x.shape) for key, x in values.items()], results)
    opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid(NATIVE_DOMAIN, 1)]
    session = sessions.open_session(helper.make_model(graph, ir_version=9, opset_imports=opsets), threads)
    return list(sessions.run(session, values).values())


def normal(*shapes):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape, np.float32) for shape in shapes]
