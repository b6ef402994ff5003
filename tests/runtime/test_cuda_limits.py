"""What `executor: onnxruntime` refuses on a GPU."""

import numpy as np
import onnx
import pytest

from ortsweep.errors import UserError
from ortsweep.ir.dims import BATCH_SIZE
from ortsweep.ir.sizes import bind
from ortsweep.runtime.onnxruntime.cuda_limits import refuse_what_would_go_wrong
from ortsweep.store.programs import load_program
from support import project, user_files
from support.targets import training_graph


@pytest.fixture(autouse=True)
def data(workdir):
    project.write_data(shape=(1, 8, 8))


def check(strides, batch_size=2):
    text = f"""<ir_version: 10, opset_import: ["": 17]> g (float[n, 1, 8, 8] x) => (float[n, 3] y) {{
        a = Conv(x, u) b = Conv<auto_pad = "SAME_UPPER", strides = {strides}>(a, v)
        c = GlobalAveragePool(b) y = Flatten(c) }}"""
    model = onnx.parser.parse_model(text)
    for name, shape in {"u": (2, 1, 1, 1), "v": (3, 2, 3, 3)}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.random.default_rng(0).random(shape, "f"), name))
    onnx.save(model, user_files.PATH)
    trial = project.prepare(user_files.SETTINGS)
    bind(graph := training_graph(trial, "cuda"), {BATCH_SIZE: batch_size})
    refuse_what_would_go_wrong(graph, load_program(trial.inputs.artifacts).shapes)


def test_a_weight_that_a_cpu_node_would_read():
    check([1, 1])
    with pytest.raises(UserError, match=r"\(ConvTranspose\) on the CPU, with a copy of 'v' that is never updated"):
        check([2, 2])


def test_a_tensor_that_32_bits_cannot_index():
    largest = 2**31 // (3 * 8 * 8)
    check([1, 1], largest)
    with pytest.raises(UserError, match=r"2,147,483,712 elements.*Lower `batch_size`, or set `executor: torch`"):
        check([1, 1], largest + 1)
