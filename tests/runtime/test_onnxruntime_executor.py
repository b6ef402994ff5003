import numpy as np
import onnx
import torch

from ortsweep.runtime.onnxruntime.executor import OnnxRuntimeExecutor
from ortsweep.runtime.torch.executor import TorchExecutor
from ortsweep.training.flat import FlatBuffer, FlatLayout


def segment(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 17]> {text}')


def test_segments_work_on_the_buffers_in_place_and_pass_the_rest_on(executor):
    first = "g (float[n] x, float[1] w) => (float[1] total, float[n] y) { y = Mul(x, w) total = ReduceSum(y) }"
    second = "g (float[n] y, float[1] total) => (float[1] out) { z = Div(y, total) out = ReduceMax(z) }"
    layout = FlatLayout({"w": [1], "total": [1], "out": [1]})
    held = FlatBuffer(layout, torch.float32)
    flat, buffers = held.own, {name: held.view(name) for name in layout.shapes}
    segments = [segment(first), segment(second)]
    if executor == "torch":
        executor = TorchExecutor(segments, buffers, torch.device("cpu"))
    else:
        executor = OnnxRuntimeExecutor(segments, buffers, 1)

    for weight, x, factor, expected in [(2, [1, 3], 1, (8, 0.75)), (4, [1, 2, 5], 2, (64, 20 / 64))]:
        flat[0], values = weight, {"x": np.float32(x)}
        executor.run(0, values)
        assert values.keys() == {"y"}
        buffers["total"].mul_(factor)
        executor.run(1, values)
        assert (buffers["total"].item(), buffers["out"].item()) == expected
        assert values == {}


def test_a_layout_aligns_tensors_that_never_overlap():
    layout = FlatLayout({"a": [3, 7], "scalar": [], "b": [16], "c": [1]})
    assert [tuple(span) for span in layout.ranges] == [(0, 21, 0), (32, 1, 1), (48, 16, 2), (64, 1, 3)]
    flat = FlatBuffer(layout, torch.float32)
    for view in map(flat.view, layout.shapes):
        view += 1
    assert torch.bincount(flat.own.long()).tolist() == [80 - 39, 39]
