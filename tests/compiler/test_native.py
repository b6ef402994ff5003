"""The native graph kernels, at sizes that fill their vectors and tiles and leave a remainder."""

import logging
import re
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from torch import nn

from ortsweep.compiler.frontend.dropout import Table
from ortsweep.ir import four_bits
from ortsweep.ir.facts import declared_facts
from ortsweep.ir.program import NATIVE_DOMAIN, packed_parts
from ortsweep.models.cnn import cnn
from ortsweep.models.gpt import gpt
from ortsweep.runtime import onnxruntime
from ortsweep.runtime.narrow_weights import Packing, read_packed_weights
from ortsweep.runtime.onnxruntime.native_library import native_library
from ortsweep.runtime.onnxruntime.sessions import open_session
from support import project, zoo
from support.gradients import gradients_of, torch_operators
from support.layouts import assert_same_training, layout, trained
from support.project import record, relative_error
from support.targets import training_graph

pytestmark = [pytest.mark.usefixtures("workdir"), pytest.mark.filterwarnings("ignore")]

SAMPLES, TOKENS = 5, 37


def text(length):
    return {"input_ids": np.random.default_rng(0).integers(0, TOKENS, (SAMPLES, length))}


def pictures(*shape):
    return {"x": np.random.default_rng(0).standard_normal((SAMPLES, *shape), np.float32)}


def llama(attention="eager", vocabulary=TOKENS, **settings):
    sizes = {"hidden_size": 72, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 51}
    model = zoo.transformer(
        "LlamaForCausalLM",
        num_key_value_heads=2,
        vocab_size=vocabulary,
        attn_implementation=attention,
        **sizes | settings,
    )
    return zoo.Logits(model), text(19) | {"attention_mask": (np.arange(19) < np.c_[[19, 3, 17, 8, 9]]).astype(np.int64)}


def strided():
    windows = [nn.Conv2d(3, 19, (3, 5), (2, 1), (2, 1), (2, 1)), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    head = [nn.Flatten(), nn.LazyLinear(35), nn.Softmax(-1), nn.LazyLinear(33), nn.GELU("tanh"), nn.LazyLinear(3)]
    module, inputs = nn.Sequential(*windows, *head), pictures(3, 17, 13)
    module(torch.tensor(inputs["x"]))
    return module, inputs


ATTENTION = {"Attention", "AttentionGrad", "EmbeddingGrad", "MatrixProduct"}
OF_LLAMA = ATTENTION | {"RmsNorm", "RmsNormGrad", "Swiglu", "SwigluGrad", "Rotary", "RotaryGrad"}
OF_GPT = ATTENTION | {"CrossEntropyGrad", "LayerNorm", "LayerNormGrad", "ExactGelu", "ExactGeluGrad", "SumOfRows"}
OF_CNN = {"BatchNorm", "BatchNormGrad", "ConvWeightGrad", "Pool", "PoolGrad"}
CASES = {
    "long": (lambda: (gpt([211], TOKENS, width=70, layers=1, heads=2, bias=True), text(211)), OF_GPT),
    "short": (lambda: (gpt([3], TOKENS, width=6, layers=1, heads=3, bias=True), text(3)), OF_GPT),
    "llama": (llama, OF_LLAMA),
    "llama, tied": (lambda: llama("sdpa", 301, tie_word_embeddings=True), OF_LLAMA | {"ChunkedCrossEntropy"}),
    "cnn": (lambda: (cnn([3, 23, 18], 4, [13, 21]), pictures(3, 23, 18)), OF_CNN),
    "strided": (strided, {"ConvWeightGrad", "Pool", "RectifierGrad", "RowSoftmaxGrad", "TanhGelu", "TanhGeluGrad"}),
}


def export(module, inputs):
    options = {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False, "dynamo": False}
    axes = {name: {0: "n"} for name in inputs}
    example = tuple(map(torch.tensor, inputs.values()))
    torch.onnx.export(module, example, "model.onnx", input_names=list(inputs), dynamic_axes=axes, **options)
    shape = module(*example).shape
    return inputs | {"labels": np.random.default_rng(1).integers(0, shape[-1], shape[:-1])}


def native_graph(trial):
    return training_graph(trial, "native").graph


def kernels_in(trial):
    return {node.op_type for node in native_graph(trial).node if node.domain == NATIVE_DOMAIN}


@pytest.mark.parametrize("name", CASES)
def test_gradients_against_float64_autograd(name):
    torch.manual_seed(0)
    build, kernels = CASES[name]
    module, inputs = build()
    arrays = export(module, inputs)
    scores = module.double()(*(torch.tensor(x.astype(float) if x.dtype == "f" else x) for x in inputs.values()))
    nn.functional.cross_entropy(scores.flatten(0, -2), torch.tensor(arrays["labels"]).flatten()).backward()

    # BatchNorm's result depends on the micro-batch.
    trial, found = gradients_of("model.onnx", arrays, "cross_entropy", 3, batch_size=SAMPLES if name == "cnn" else 1)
    assert kernels <= kernels_in(trial)
    graph = native_graph(trial)
    if name.startswith("llama"):  # which has no biases, so these addends are residuals and gradients
        assert sum(node.op_type == "MatrixProduct" and len(node.input) == 4 for node in graph.node) == 5
    declared = declared_facts(onnx.ModelProto(graph=graph))
    assert not [
        each for node in graph.node if node.domain == NATIVE_DOMAIN for each in node.output if each not in declared
    ]
    for key, weight in module.named_parameters():
        for target in ("native", "torch"):
            assert relative_error(found[target][key], weight.grad.numpy()) < 1e-4, (target, key)


def dropout_tables_in(trial):
    return [name for node in native_graph(trial).node for name in node.input if Table.named(name)]


@pytest.mark.parametrize("largest_table", [8, 1 << 16])
def test_dropout_draws_the_masks_of_the_portable_graph(largest_table, monkeypatch):
    monkeypatch.setattr("ortsweep.compiler.frontend.dropout.LARGEST_STORED_TABLE", largest_table)
    torch.manual_seed(0)
    arrays = export(gpt([101], TOKENS, width=34, layers=1, heads=2, dropout=0.3), text(101))
    trial, found = gradients_of("model.onnx", arrays, "cross_entropy", 2)
    assert {"MaskedDropout", "Attention"} <= kernels_in(trial)
    assert bool(dropout_tables_in(trial)) == (largest_table > 8)
    for target in ("cpu", "native", "torch"):
        stored = [each for each in training_graph(trial, target).graph.initializer if Table.named(each.name)]
        assert bool(stored) == (largest_table > 8), target
    for key, expected in found["cpu"].items():
        for target in ("native", "torch"):
            assert relative_error(found[target][key], expected) < 1e-4, (target, key)


@pytest.mark.parametrize("natively", [True, False])
@pytest.mark.parametrize("shape", [(3, 5), (37, 71), (8, 64)])
def test_four_bits_unpack_as_in_bitsandbytes(shape, natively):
    matrix = np.random.default_rng(0).standard_normal(shape, np.float32)
    codes, scales, table, _ = four_bits.quantized(matrix)
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 17]> g (float{[*shape]} w) => (float{[*shape]} y) {{ y = Identity(w) }}'
    )
    read_packed_weights(model, {"w": Packing(len(scales), four_bits.BLOCK, table, shape, False)}, natively)
    assert any(node.op_type == "Unpack" for node in model.graph.node) == natively
    (found,) = open_session(model, threads=2).run(None, dict(zip(packed_parts("w"), (codes, scales), strict=True)))
    np.testing.assert_array_equal(found, dequantize_4bit(*quantize_4bit(torch.tensor(matrix), quant_type="nf4")))


def test_every_kernel_has_a_case():
    source = Path(onnxruntime.__file__).with_name("csrc") / "library.cpp"
    of_experts = {"ExpertProduct", "ExpertWeightGrad", "SumOfPicks"}  # in tests/runtime/test_experts.py
    covered = {"MaskedDropout", "Unpack", *of_experts}.union(*(kernels for _, kernels in CASES.values()))
    assert set(re.findall(r'^    \{"(\w+)",', source.read_text(), re.MULTILINE)) == covered


def test_without_a_compiler_the_portable_graph_runs(monkeypatch, caplog):
    project.write_data()
    assert record(project.run(), "perf.json")["graph"] == "native"
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("ORTSWEEP_CACHE_DIR", "empty")
    monkeypatch.setattr("ortsweep.training.stage_runner.native_library", native_library.__wrapped__)
    with caplog.at_level(logging.WARNING):
        assert record(project.run({"output_dir": "portable"}), "perf.json")["graph"] == "cpu"
    assert "standard operators alone" in caplog.text


def test_frozen_layers_of_a_decoder_have_only_forward_kernels():
    torch.manual_seed(0)
    module, inputs = llama("sdpa", 301, num_hidden_layers=2)
    arrays = export(module, inputs)
    trial, found = gradients_of("model.onnx", arrays, "cross_entropy", weights_to_train=["*.layers.1.*proj.weight"])
    scores = module.double()(*map(torch.tensor, inputs.values()))
    nn.functional.cross_entropy(scores.flatten(0, 1), torch.tensor(arrays["labels"]).flatten()).backward()
    expected = dict(module.named_parameters())
    assert len(found["native"]) == 7
    for key, gradient in found["native"].items():
        assert relative_error(gradient, expected[key].grad.numpy()) < 1e-4, key

    graph = native_graph(trial)
    counts = Counter(node.op_type for node in graph.node)
    forwards = ["Attention", "Rotary", "Swiglu", "RmsNorm"]
    assert [counts[name] for name in forwards] == [2, 4, 2, 5]
    assert [counts[f"{name}Grad"] for name in forwards] == [1, 2, 1, 2]
    assert counts["ChunkedCrossEntropy"] == 1
    assert "DenseCrossEntropy" in torch_operators(trial)
    # Nothing has an element for each query and key, or for each token and class.
    facts = declared_facts(onnx.ModelProto(graph=graph))
    written = [name for node in graph.node for name in node.output if name in facts]
    for name in [*written, *(each.name for each in graph.initializer)]:
        assert facts[name].shape[-2:] != (19, 19) and facts[name].shape[-1:] != (301,), name


@pytest.mark.slow
def test_tensor_parallel_ranks_compute_their_own_part_of_a_dropout_table(monkeypatch):
    project.write_data(project.tokens)
    short = {"num_updates": 3}
    stored = trained(short)
    monkeypatch.setattr("ortsweep.compiler.frontend.dropout.LARGEST_STORED_TABLE", 8)
    computed = trained(short | layout(tp=2))
    assert dropout_tables_in(stored) and not dropout_tables_in(computed)
    assert_same_training(computed, stored)
