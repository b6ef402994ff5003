"""The native graph kernels, at sizes that fill their vectors and tiles and leave a remainder."""

import logging
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from ortsweep.compiler.frontend.dropout import step_of_table
from ortsweep.ir.program import NATIVE_DOMAIN, Program
from ortsweep.models.cnn import cnn
from ortsweep.models.gpt import gpt
from ortsweep.runtime import onnxruntime
from ortsweep.runtime.onnxruntime.native_library import native_library
from support import project, zoo
from support.gradients import gradients_of
from support.project import record, relative_error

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


def kernels_in(trial):
    (stage,) = Program.load(trial.inputs.artifacts).stages
    graph = onnx.load(trial.inputs.artifacts / stage.graphs["native"]).graph
    return {node.op_type for node in graph.node if node.domain == NATIVE_DOMAIN}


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
    for key, weight in module.named_parameters():
        for target in ("native", "torch"):
            assert relative_error(found[target][key], weight.grad.numpy()) < 1e-4, (target, key)


def dropout_tables_in(trial):
    (stage,) = Program.load(trial.inputs.artifacts).stages
    graph = onnx.load(trial.inputs.artifacts / stage.graphs["native"]).graph
    return [name for node in graph.node for name in node.input if step_of_table(name) is not None]


@pytest.mark.parametrize("largest_table", [0, 1 << 16])
def test_dropout_draws_the_masks_of_the_portable_graph(largest_table, monkeypatch):
    monkeypatch.setattr("ortsweep.compiler.backend.native.dropout._LARGEST_STORED_TABLE", largest_table)
    torch.manual_seed(0)
    arrays = export(gpt([101], TOKENS, width=34, layers=1, heads=2, dropout=0.3), text(101))
    trial, found = gradients_of("model.onnx", arrays, "cross_entropy", 2)
    assert {"MaskedDropout", "Attention"} <= kernels_in(trial)
    assert bool(dropout_tables_in(trial)) == bool(largest_table)
    for key, expected in found["cpu"].items():
        for target in ("native", "torch"):
            assert relative_error(found[target][key], expected) < 1e-4, (target, key)


def test_every_kernel_has_a_case():
    source = Path(onnxruntime.__file__).with_name("csrc") / "library.cpp"
    covered = {"MaskedDropout"}.union(*(kernels for _, kernels in CASES.values()))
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
