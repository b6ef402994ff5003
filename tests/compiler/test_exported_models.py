"""Whole models from both of PyTorch's exporters, with their default options, against autograd."""

import numpy as np
import pytest
import torch
from torch import nn

from ortsweep.store.programs import load_program
from support import zoo
from support.gradients import gradients_of, torch_operators
from support.portable import training_only_operators
from support.project import relative_error, weights_in
from support.targets import not_on_cuda, targets_of

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

SAMPLES = 5  # not a multiple of the batch size of the export
# Their masks are built by indexing samples, or shapes are divided by hand, which binds them to one batch size.
MAY_STAY_FIXED = {"bert", "gpt2", "llama", "t5"}
FUSED = {name: {"FusedAttentionGrad", "LayerNormalizationGrad"} for name in ("encoder", "vit", "bert", "gpt2")}
FUSED |= {"llama": {"FusedAttentionGrad", "RmsNormGrad", "DenseCrossEntropy"}, "t5": {"RmsNormGrad"}}
FUSED |= {"resnet": {"ConvGrad", "ImagePoolGrad", "DenseCrossEntropy"}, "unet": {"ConvTransposeGrad", "CrossEntropy"}}


def make_batch_norm_neutral(module):
    """Both exporters fold it into the convolution before it. Like this, folding leaves the weights' values alone."""
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.weight = nn.Parameter(torch.ones_like(layer.weight), requires_grad=False)
            layer.eps = 2.0**-30


def export(module, inputs, size, **options):
    example = tuple(torch.tensor(values[:size]) for values in inputs.values())
    torch.onnx.export(module, example, "model.onnx", input_names=list(inputs), verbose=False, **options)


def assert_gradients_match(module, inputs, caplog, fused=frozenset(), **settings):
    """Exporters rename, transpose and merge weights, so each element is found by its value."""
    weights = {name: weight for name, weight in module.double().named_parameters() if weight.requires_grad}
    scores = module(*(torch.tensor(x).double() if x.dtype == np.float32 else torch.tensor(x) for x in inputs.values()))
    labels = np.random.default_rng(1).integers(0, scores.shape[-1], scores.shape[:-1])
    nn.functional.cross_entropy(scores.flatten(0, -2), torch.tensor(labels).flatten()).backward()

    trial, found = gradients_of("model.onnx", inputs | {"labels": labels}, "cross_entropy", **settings)
    assert training_only_operators(trial) == set()
    assert fused <= torch_operators(trial)
    initial = weights_in(trial.inputs.artifacts / "inference_model.onnx")
    for target, gradients in found.items():
        pairs = [pair for name in gradients for pair in zip(initial[name].flat, gradients[name].flat, strict=True)]
        by_value = dict(pairs)
        assert len(by_value) == len(pairs), "a weight is trained twice, or a constant is"
        for name, weight in weights.items():
            expected = weight.grad.numpy().ravel()
            actual = np.array([by_value.pop(value, 0) for value in weight.detach().float().numpy().flat])
            if np.abs(expected).max() < 1e-12:  # such as attention's key bias
                assert np.abs(actual).max() < 1e-6, (target, name)
            else:
                assert relative_error(actual, expected) < 1e-4, (target, name)
        assert by_value == {}, "constants are trained"
    assert "finite differences" not in caplog.text
    return trial


@pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
@pytest.mark.parametrize("name", zoo.MODELS)
def test_default_export(workdir, caplog, name, dynamo):
    module, inputs = zoo.build(name, SAMPLES)
    make_batch_norm_neutral(module)
    export(module.eval(), inputs, 2, dynamo=dynamo)
    trial = assert_gradients_match(module, inputs, caplog, FUSED.get(name, set()))
    assert load_program(trial.inputs.artifacts).fixed_batch_size is None or name in MAY_STAY_FIXED
    assert not_on_cuda(trial) == [] and targets_of(trial).torch_obstacle() is None


@pytest.mark.parametrize("name", ["resnet", "mobilenet", "lstm", "bert", "llama"])
def test_training_mode_with_a_dynamic_batch(workdir, caplog, name):
    module, inputs = zoo.build(name, SAMPLES)
    options = {"training": torch.onnx.TrainingMode.TRAINING, "dynamic_axes": {key: {0: "n"} for key in inputs}}
    export(module.train(), inputs, 2, dynamo=False, do_constant_folding=False, **options)
    assert load_program(assert_gradients_match(module, inputs, caplog).inputs.artifacts).fixed_batch_size is None


@pytest.mark.parametrize("name", ["mobilenet", "unet", "lstm", "vit", "gpt2", "t5"])
def test_accumulation_over_micro_batches(workdir, caplog, name):
    module, inputs = zoo.build(name, SAMPLES)
    make_batch_norm_neutral(module)
    export(module.eval(), inputs, 1, dynamo=False, dynamic_axes={key: {0: "n"} for key in inputs})
    assert_gradients_match(module, inputs, caplog, batch_size=1)


@pytest.mark.parametrize("name", zoo.MODELS)
def test_real_bfloat16_stays_close_to_float32(workdir, name):
    module, inputs = zoo.build(name, SAMPLES)
    export(module.eval(), inputs, 1, dynamo=False, dynamic_axes={key: {0: "n"} for key in inputs})
    shape = module(*map(torch.tensor, inputs.values())).shape
    arrays = inputs | {"labels": np.random.default_rng(1).integers(0, shape[-1], shape[:-1])}
    narrow, wide = (
        np.concatenate(
            [
                each.ravel()
                for each in gradients_of("model.onnx", arrays, "cross_entropy", **settings)[1]["torch"].values()
            ]
        )
        for settings in ({"use_mixed_precision": True, "use_bfloat16": True, "batch_size": 1}, {})
    )
    assert 1e-4 < relative_error(narrow, wide) < 0.05


@pytest.mark.parametrize(
    ("name", "size", "options"),
    [
        ("vit", 1, {"dynamo": False, "opset_version": 14}),
        ("encoder", 1, {"dynamo": False}),
        ("unet", 1, {"dynamo": False, "opset_version": 11}),
        ("bert", 1, {"dynamo": False}),
        ("llama", 2, {"opset_version": 23}),
        ("gpt2", 2, {"optimize": False}),
        ("bert", 2, {"dynamic_shapes": [{0: "n"}, {0: "n"}]}),
    ],
)
def test_other_options(workdir, caplog, name, size, options):
    module, inputs = zoo.build(name, SAMPLES)
    export(module.eval(), inputs, size, **options)
    assert_gradients_match(module, inputs, caplog)
