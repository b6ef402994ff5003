"""The ways in which people write attention: each must be fused for both executors, and keep its gradient."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from support import zoo
from support.gradients import gradients_of, torch_operators
from support.project import relative_error
from support.targets import training_graph

pytestmark = [pytest.mark.usefixtures("workdir"), pytest.mark.filterwarnings("ignore")]

SAMPLES, LENGTH, HEADS, WIDTH = 5, 6, 4, 8
FUTURE = torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)


def scores(q, k):
    return q @ k.transpose(-1, -2) / WIDTH**0.5


def hidden(mask):
    return FUTURE | (mask[:, None, None] == 0)


def with_self_mask(scores, future, own):
    """As in Reformer: a token sees itself only if it can see nothing else."""
    return scores.masked_fill(FUTURE, future).masked_fill(torch.eye(LENGTH) == 1, own)


FORMS = {
    "no mask": lambda q, k, v, mask, bias: scores(q, k).softmax(-1) @ v,
    "masked_fill": lambda q, k, v, mask, bias: scores(q, k).masked_fill(FUTURE, -torch.inf).softmax(-1) @ v,
    "left padding": lambda q, k, v, mask, bias: scores(q, k).masked_fill(hidden(mask), -1e9).softmax(-1) @ v,
    "where, then add": lambda q, k, v, mask, bias: (
        (torch.where(~FUTURE, scores(q, k), -1e9) + bias.detach()).softmax(-1) @ v
    ),
    "a mild filler": lambda q, k, v, mask, bias: scores(q, k).masked_fill(hidden(mask), -1e4).softmax(-1) @ v,
    "two fillers": lambda q, k, v, mask, bias: with_self_mask(scores(q, k), -1e20, -1e9).softmax(-1) @ v,
    "sdpa": lambda q, k, v, mask, bias: functional.scaled_dot_product_attention(q, k, v, is_causal=True),
    "sdpa, left padding": lambda q, k, v, mask, bias: functional.scaled_dot_product_attention(q, k, v, ~hidden(mask)),
    "narrower values": lambda q, k, v, mask, bias: (scores(q, k).softmax(-1) @ v[..., :4]).repeat(1, 1, 1, 2),
}


class Attending(nn.Module):
    def __init__(self, form):
        super().__init__()
        self.form, self.head = form, nn.Linear(HEADS * WIDTH, 3)
        self.query, self.key, self.value = (nn.Linear(7, HEADS * WIDTH, bias=False) for _ in range(3))
        self.register_buffer("bias", torch.randn(HEADS, LENGTH, LENGTH))

    def forward(self, x, mask):
        heads = (
            each(x).reshape(-1, LENGTH, HEADS, WIDTH).transpose(1, 2) for each in (self.query, self.key, self.value)
        )
        return self.head(self.form(*heads, mask, self.bias).transpose(1, 2).flatten(2)) + mask[..., None]


def exported(module, inputs, dynamo=False):
    """Returns the inputs with labels."""
    options = {"dynamo": True, "optimize": False} if dynamo else {"dynamo": False, "do_constant_folding": False}
    options |= {} if dynamo else {"training": torch.onnx.TrainingMode.TRAINING}
    example = tuple(map(torch.tensor, inputs.values()))
    torch.onnx.export(module, example, "model.onnx", input_names=list(inputs), verbose=False, **options)
    shape = module(*example).shape
    return inputs | {"labels": np.random.default_rng(1).integers(0, shape[-1], shape[:-1])}


def attending(form, dynamo):
    torch.manual_seed(0)
    module, random = Attending(form), np.random.default_rng(0)
    mask = (np.arange(LENGTH) >= np.arange(SAMPLES)[:, None]).astype(np.int64)
    return module, exported(
        module, {"x": random.standard_normal((SAMPLES, LENGTH, 7), np.float32), "mask": mask}, dynamo
    )


def checked_against_autograd(form, dynamo=False, **settings):
    module, arrays = attending(form, dynamo)
    module.double().bias.requires_grad_()
    logits = module(torch.tensor(arrays["x"]).double(), torch.tensor(arrays["mask"]))
    functional.cross_entropy(logits.flatten(0, 1), torch.tensor(arrays["labels"]).flatten()).backward()
    trial, found = gradients_of("model.onnx", arrays, "cross_entropy", **settings)
    expected = module.state_dict(keep_vars=True)
    for target in ("torch", "native"):
        for name, gradient in found[target].items():
            assert relative_error(gradient, expected[name].grad.numpy()) < 1e-4, (target, name)
    native = training_graph(trial, "native").graph.node
    return torch_operators(trial) | {f"native {node.op_type}" for node in native}, found["torch"]


@pytest.mark.parametrize(("name", "dynamo"), [*((name, False) for name in FORMS), ("sdpa", True)])
def test_each_form_is_fused(name, dynamo):
    operators, gradients = checked_against_autograd(FORMS[name], dynamo, weights_to_train=["*.weight"])
    assert len(gradients) == 4
    assert "FusedAttentionGrad" in operators
    assert "Softmax" not in operators
    assert ("native Softmax" in operators) == (name == "two fillers")


def test_rows_without_a_key_follow_the_file():
    """This exporter masks with a finite number, so unlike in PyTorch such a row weighs all keys equally."""
    _, arrays = attending(FORMS["sdpa, left padding"], dynamo=True)
    trial, found = gradients_of("model.onnx", arrays, "cross_entropy")
    assert "FusedAttentionGrad" in torch_operators(trial)
    for name in ("value.weight", "head.weight"):
        assert relative_error(found["torch"][name], found["cpu"][name]) < 1e-5, name


@pytest.mark.parametrize("trained", ["query", "key", "value", "head"])
def test_with_only_some_gradients(trained):
    operators, _ = checked_against_autograd(FORMS["sdpa"], weights_to_train=[f"{trained}.weight"])
    assert operators.isdisjoint(["Softmax", "native Softmax"])
    assert ("FusedAttentionGrad" in operators) == ("native AttentionGrad" in operators) == (trained != "head")


@pytest.mark.parametrize(
    "form",
    [
        lambda q, k, v, mask, bias: with_self_mask(scores(q, k), -1e9, -1e5).softmax(-1) @ v,
        lambda q, k, v, mask, bias: (scores(q, k) * -1).masked_fill(FUTURE, -torch.inf).softmax(-1) @ v,
    ],
    ids=["a mild filler among several", "a negative scale"],
)
def test_what_the_kernels_would_get_wrong_keeps_the_plain_operators(form):
    operators, _ = checked_against_autograd(form, weights_to_train=["*.weight"])
    assert "FusedAttention" not in operators


def test_a_bias_that_is_trained_keeps_the_plain_operators():
    operators, gradients = checked_against_autograd(
        lambda q, k, v, mask, bias: (q @ k.transpose(-1, -2) + bias).softmax(-1) @ v,
        weights_to_train=["*.weight", "bias"],
    )
    assert "bias" in gradients
    assert "FusedAttention" not in operators


def test_grouped_keys_and_values_are_not_repeated():
    trial, _ = gradients_of("model.onnx", exported(*zoo.build("llama", SAMPLES)), "cross_entropy")
    nodes = training_graph(trial, "torch").graph.node
    made_by = {name: node.op_type for node in nodes for name in node.output}
    sources = [[made_by[name] for name in node.input[1:3]] for node in nodes if node.op_type == "FusedAttention"]
    assert sources == 2 * [["Squeeze", "Squeeze"]]


def test_dropout_draws_the_same_masks_where_heads_share_the_samples_axis(monkeypatch):
    monkeypatch.setattr("ortsweep.runtime.torch.operators.attention_blocks._SCORES_AT_ONCE", {"cpu": 150, "cuda": 150})

    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(8, 2, dropout=0.3, bias=False, batch_first=True)

        def forward(self, x):
            return self.attention(x, x, x)[0]

    torch.manual_seed(0)
    arrays = exported(Encoder(), {"x": np.random.default_rng(0).standard_normal((SAMPLES, LENGTH, 8), np.float32)})
    trial, found = gradients_of("model.onnx", arrays, "cross_entropy")
    assert "FusedAttentionGrad" in torch_operators(trial)
    for name, expected in found["cpu"].items():
        assert relative_error(found["torch"][name], expected) < 1e-5, name
