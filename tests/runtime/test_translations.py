"""Each of the torch executor's operators alone against ONNX Runtime. They run on the GPU, if there is one."""

import numpy as np
import pytest
import torch
from onnx import ValueInfoProto, helper

from ortsweep.compiler.targets.standard import lower
from ortsweep.compiler.targets.torch.coverage import untranslatable
from ortsweep.ir.edit import OPSET, Nodes, declare, remove_unused
from ortsweep.runtime.onnxruntime import sessions
from ortsweep.runtime.torch.constants import Constants
from ortsweep.runtime.torch.executor import TorchExecutor
from ortsweep.runtime.torch.operators import OPERATORS, attention_blocks, loss
from support.translation_cases import CASES, Draw

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SEEDS = 20
RANDOM = {
    "RandomNormalLike": ({"mean": 2.0, "scale": 3.0}, 2, 3),
    "RandomUniformLike": ({"low": 1.0, "high": 4.0}, 2.5, 0.75**0.5),
}
RANDOM["Bernoulli"] = {}, 0.2, 0.4


def graph_of(nodes, inputs, outputs):
    declared = [declare(name, values.dtype, values.shape) for name, values in inputs.items()]
    graph = helper.make_graph(nodes.made, "case", declared, [ValueInfoProto(name=name) for name in outputs])
    opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid("com.microsoft", 1)]
    remove_unused(model := helper.make_model(graph, opset_imports=opsets, ir_version=10))
    return model


def translated(model, inputs):
    assert untranslatable(model) == []
    TorchExecutor([model], {}, DEVICE).run(0, values := dict(inputs))
    return [values[each.name].cpu().numpy() for each in model.graph.output]


@pytest.mark.parametrize("operator", CASES)
def test_on_random_shapes_and_attributes(operator, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setitem(loss.LOGITS_AT_ONCE, DEVICE.type, 25)
    monkeypatch.setitem(attention_blocks._SCORES_AT_ONCE, DEVICE.type, 100)
    for seed in range(SEEDS):
        draw, nodes = Draw(seed), Nodes("case")
        made = CASES[operator](operator, draw, nodes)
        made, standard = made if isinstance(made, tuple) else (made, made)
        model = graph_of(nodes, draw.inputs, made)
        assert operator in {node.op_type for node in model.graph.node}
        reference = sessions.open_session(lower(graph_of(nodes, draw.inputs, standard)), 1, optimize=False)
        expected = sessions.run(reference, draw.inputs).values()
        for actual, wanted in zip(translated(model, draw.inputs), expected, strict=True):
            np.testing.assert_allclose(actual, wanted, rtol=2e-5, atol=2e-5, err_msg=f"seed {seed}", strict=True)


@pytest.mark.parametrize("operator", RANDOM)
def test_random_numbers_have_their_distribution(operator):
    attributes, mean, deviation = RANDOM[operator]
    nodes, inputs = Nodes("case"), {"x": np.full(100_000, 0.2, np.float32)}
    torch.manual_seed(0)
    (drawn,) = translated(graph_of(nodes, inputs, nodes.several(operator, 1, "x", **attributes)), inputs)
    assert (drawn.mean(), drawn.std()) == pytest.approx((mean, deviation), rel=0.02)


def test_every_operator_has_a_case():
    # ONNX Runtime has no such products, so test_scaled_products.py compares them with float64.
    in_fp8 = {name for name, each in OPERATORS.items() if each.function.__module__.endswith(".scaled_products")}
    assert CASES.keys() | RANDOM.keys() == OPERATORS.keys() - in_fp8


def test_a_size_that_is_only_passed_on_outlives_the_call():
    (constants := Constants(torch.device("cpu"))).add_value("length", np.array([48]))
    compute = constants.function("length", ["length"], ["length"])
    found = [compute((length,)) for length in range(5)]
    assert np.concatenate(found).tolist() == [0, 1, 2, 3, 4]
