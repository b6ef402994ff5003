"""A graph's products in FP8, against float64 and autograd. They run on the GPU, if there is one that can."""

import numpy as np
import pytest
import torch
from onnx import TensorProto, ValueInfoProto, helper

from ortsweep.ir import eight_bits
from ortsweep.ir.edit import Nodes
from ortsweep.ir.program import half_copy, packed_parts
from ortsweep.runtime.narrow_weights import Packing, read_packed_weights
from ortsweep.runtime.torch.executor import TorchExecutor
from ortsweep.runtime.torch.fp8_products import has_fp8_units, multiply_in_fp8
from support.fusing import ran_fused, watching_regions

DEVICE = torch.device("cuda" if torch.cuda.is_available() and has_fp8_units(torch.device("cuda")) else "cpu")
TOKENS, INPUTS, RANK = 37, 64, 4


def errors(outputs=48, bias=(-1,), undoes_rounding=False, fuses=False):
    """The operators of a layer with an adapter, and each row's error in its result and in its input's gradient."""
    torch.manual_seed(0)

    def uneven(rows, columns):
        return torch.randn(rows, columns) * torch.logspace(-3, 3, rows)[:, None]

    weight = eight_bits.quantized(uneven(outputs, INPUTS).numpy())
    given = {"x": uneven(TOKENS, INPUTS), "g": uneven(TOKENS, outputs), "up": torch.randn(outputs, RANK)}
    given |= {"thin": 100 * uneven(TOKENS, RANK), "bias": torch.randn(outputs).view(bias)}
    given["g"][0] = 0  # as that of padding
    given = {name: x.bfloat16() for name, x in given.items()}
    exact = {name: x.double().requires_grad_() for name, x in given.items()}
    y = exact["x"] @ torch.tensor(weight.values()).double().T + exact["thin"] @ exact["up"].T + exact["bias"]
    expected = {"y": y.detach(), "dx": torch.autograd.grad(y, exact["x"], exact["g"])[0]}

    n, shapes = Nodes("layer"), {name: x.shape for name, x in given.items()} | {half_copy("w"): weight.shape}
    n.TwoProducts("x", half_copy("w"), "thin", "up", "bias", transB=1, transD=1, output="y")
    n.Gemm("g", half_copy("w"), widens=1, output="dx")
    inputs = [helper.make_tensor_value_info(name, TensorProto.BFLOAT16, shape) for name, shape in shapes.items()]
    model = helper.make_model(helper.make_graph(n.made, "layer", inputs, [ValueInfoProto(name=x) for x in expected]))
    packings = {"w": Packing(outputs, INPUTS, weight.table, weight.shape, False)}
    multiply_in_fp8(model, packings, undoes_rounding)
    operators = {node.op_type for node in model.graph.node}
    read_packed_weights(model, packings, False)

    given |= dict(zip(packed_parts("w"), map(torch.tensor, (weight.codes, weight.scales)), strict=True))
    executor = TorchExecutor([model], {}, DEVICE)
    if fuses:
        executor.fuse(1)
    executor.run(0, values := {name: x.to(DEVICE) for name, x in given.items()})
    assert (values["y"].dtype, values["dx"].dtype) == (torch.bfloat16, torch.float32)
    shares = [(values[k].cpu() - x).norm(dim=1) / x.norm(dim=1).clamp(min=1e-300) for k, x in expected.items()]
    return operators, np.concatenate(shares)


@pytest.mark.parametrize("bias", [(-1,), (1, -1)])
def test_rows_of_any_magnitude_have_the_error_of_three_binary_places(bias):
    operators, shares = errors(bias=bias)
    assert operators.isdisjoint({"Gemm", "TwoProducts"})
    assert shares.max() < 2**-3 and 0.01 < shares.mean() < 0.03


def test_undoing_the_rounding_leaves_the_error_of_bfloat16():
    assert errors(undoes_rounding=True)[1].max() < 2**-7


def test_a_size_that_the_kernel_does_not_take_is_widened():
    operators, shares = errors(outputs=40)
    assert "ScaledProduct" not in operators and shares.max() < 2**-7


@pytest.mark.slow
def test_inductor_compiles_the_rounding():
    with watching_regions(with_inductor=True) as regions:
        assert errors(undoes_rounding=True, fuses=True)[1].max() < 2**-7
    assert len(regions) >= 2 and ran_fused(regions)
