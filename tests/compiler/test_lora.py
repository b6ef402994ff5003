"""LoRA's pass: which layers it adapts, what the graph then computes, and how the guard judges that."""

from collections import Counter

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from ortsweep.errors import UserError
from ortsweep.ir.program import INFERENCE_MODEL, NATIVE_DOMAIN
from ortsweep.jobs.guard import guard
from ortsweep.report.delivery import write_onnx_model
from ortsweep.runtime.onnxruntime.importing import onnxruntime
from ortsweep.store.programs import load_program
from support import project, split_models, user_files
from support.project import metrics, prepare, same_bits, weights_in
from support.sabotage import spoil
from support.targets import training_graph

pytestmark = [pytest.mark.usefixtures("workdir"), pytest.mark.filterwarnings("ignore")]

MLP = {"model.args.hidden": [40, 8], "lora": {}}


def program_of(trial):
    return load_program(trial.inputs.artifacts)


def initial_weights(trial):
    return weights_in(trial.inputs.artifacts / INFERENCE_MODEL)


class Varied(nn.Module):
    """A Gemm, a MatMul with and one without a bias, a layer that is applied twice, and one that its author froze."""

    def __init__(self):
        super().__init__()
        self.first, self.twice, self.head = nn.Linear(5, 6), nn.Linear(3, 3), nn.Linear(8, 3)
        self.plain = nn.Parameter(torch.randn(3, 4))
        self.first.requires_grad_(False)

    def forward(self, x):
        x = self.twice(self.twice(self.first(x).tanh().view(-1, 2, 3)).tanh())
        return self.head((x @ self.plain).flatten(1))


@pytest.mark.parametrize(
    ("settings", "adapted", "in_full"),
    [
        ({}, ["1", "4"], []),
        ({"lora.targets": "4.weight"}, ["4"], []),
        ({"lora.targets": ["[17].*"]}, ["1", "7"], []),
        ({"lora.targets": ["1"], "weights_to_train": ["7.*"]}, ["1"], ["7.weight", "7.bias"]),
        ({"weights_to_train": ["1.weight"]}, ["4"], ["1.weight"]),
        ({"weights_not_to_train": ["4.*"]}, ["1"], []),
    ],
)
def test_which_weights_train(caplog, settings, adapted, in_full):
    project.write_data()
    program = program_of(prepare(MLP | settings))
    assert list(program.trainable) == in_full + [f"{layer}.lora_{x}.weight" for layer in adapted for x in "AB"]
    assert program.frozen.keys() == {f"{n}.{x}" for n in "147" for x in ("weight", "bias")} - set(in_full)
    assert ("The head, 7.weight, stays frozen" in caplog.text) == ("7" not in adapted and "7.weight" not in in_full)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lora.targets": ["blocks.0.1.wieght"]}, "matches no weight of the model. Did you mean 'blocks.0.1.weight'"),
        ({"lora.targets": ["blocks.0.0"]}, "names 'blocks.0.0.weight', which cannot get an adapter: it is no matrix"),
        ({"lora.targets": ["table"]}, "names 'table.weight', .* a Gather reads it. Name only linear layers"),
        ({"lora.targets": ["1"], "weights_to_train": ["blocks.0.*"]}, "and `weights_to_train` both name blocks.0.1.w"),
        ({"lora.targets": ["3"], "weights_not_to_train": ["blocks.1.*"]}, "and `weights_not_to_train` both name"),
        ({"weights_to_train": ["blocks.*"]}, "finds no linear layer to adapt"),
        ({"lora.rank": 10**7}, "the adapters take over 2 GB"),
        ({"lora.r": 4}, "Did you mean 'rank'"),
    ],
)
def test_mistakes(settings, message):
    split_models.write_text(50)
    with pytest.raises(UserError, match=message):
        prepare({"lora": {}} | settings, split_models.config("Words", words=50))


def test_adapters_start_as_in_peft_and_depend_on_the_seed_alone():
    project.write_data()
    user_files.export(
        nn.Sequential(nn.Linear(5, 400), nn.Linear(400, 9), nn.Linear(9, 3)), torch.zeros(2, 5), dynamo=False
    )
    base = project.MLP | {"model": {}, "model_path": user_files.PATH, "lora": {"rank": 16}}
    first, again, other = (initial_weights(prepare(each, base)) for each in ({}, {"lora.alpha": 1}, {"seed": 1}))
    assert same_bits(first, again)
    ours, theirs = first["1.lora_A.weight"], nn.init.kaiming_uniform_(torch.empty(1000, 400), a=5**0.5).numpy()
    shares = np.linspace(0, 1, 11)
    np.testing.assert_allclose(np.quantile(ours, shares), np.quantile(theirs, shares), atol=2e-3)
    assert abs(np.corrcoef(ours.ravel(), other["1.lora_A.weight"].ravel())[0, 1]) < 0.05
    assert first["1.lora_B.weight"].shape == (9, 16) and not first["1.lora_B.weight"].any()


@pytest.mark.parametrize("source", ["factory", "file"])
def test_training_follows_autograd_and_the_merged_model_is_the_users(executor, source):
    data, test = project.write_data()
    settings = {"lora": {"rank": 2, "alpha": 6}, "weights_to_train": ["head.bias"], "shuffle_data": False}
    settings |= {"lr_params.initial_lr": 0.3, "model": {}}
    module = Varied()
    user_files.export(module, torch.zeros(2, 5), dynamo=False, do_constant_folding=False)
    model = {"model_path": user_files.PATH} if source == "file" else {"model.factory": f"{__name__}:Varied"}
    trial = project.run(settings | model)
    assert guard(trial).largest_error < 1e-5

    weights = {name: torch.tensor(x, dtype=torch.float64) for name, x in initial_weights(trial).items()}
    trained = [weights[name].requires_grad_() for name in program_of(trial).trainable]

    def loss_and_logits(samples, rows):
        merged = {name: weights[name] for name, _ in module.named_parameters()}
        for layer, name in (("first", "first.weight"), ("twice", "twice.weight"), ("plain", "plain")):
            change = 3 * weights[f"{layer}.lora_B.weight"] @ weights[f"{layer}.lora_A.weight"]
            merged[name] = merged[name] + (change.T if name == "plain" else change)
        logits = torch.func.functional_call(module, merged, torch.tensor(samples["x"][rows]).double())
        return nn.functional.cross_entropy(logits, torch.tensor(samples["labels"][rows])), logits.detach()

    optimizer, losses = torch.optim.SGD(trained, 0.3), []
    for update in range(6):
        optimizer.zero_grad()
        (loss := loss_and_logits(data, np.arange(8 * update, 8 * update + 8) % 40)[0]).backward()
        optimizer.step()
        losses.append(loss.item())
    np.testing.assert_allclose(metrics(trial, "loss"), losses, rtol=1e-5)

    loss, logits = loss_and_logits(test, slice(None))
    assert project.record(trial, "evaluation.json")["test_loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert not (trial.folder / "model.onnx").exists()
    write_onnx_model(trial, trial.paths.weights, trial.folder)
    assert weights_in(trial.folder / "model.onnx").keys() == dict(module.named_parameters()).keys()
    session = onnxruntime.InferenceSession(trial.folder / "model.onnx")
    np.testing.assert_allclose(session.run(None, {session.get_inputs()[0].name: test["x"]})[0], logits, atol=1e-5)


def test_dropout_acts_on_the_adapters_alone_and_only_in_training():
    project.write_data()
    plain, dropping = (project.run(MLP | {"lora.dropout": rate, "lr_params.initial_lr": 0.5}) for rate in (0, 0.5))
    assert metrics(dropping, "loss")[0] == metrics(plain, "loss")[0]
    assert metrics(dropping, "grad_norm")[0] != pytest.approx(metrics(plain, "grad_norm")[0], rel=1e-2)
    assert guard(dropping).largest_error < 1e-5
    evaluation = onnx.load(dropping.inputs.artifacts / "eval_model.onnx").graph
    assert [each.name for each in evaluation.input if each.name not in program_of(dropping).shapes] == [
        "input",
        "labels",
    ]


@pytest.mark.parametrize("matrix", "AB")
def test_the_guard_finds_a_wrong_gradient_of_either_matrix_though_b_starts_at_zero(matrix):
    project.write_data()
    trial, wrong = prepare(MLP), f"1.lora_{matrix}.weight"
    spoil(trial, lambda node: node.output[0] == f"{wrong}_grad")
    with pytest.raises(UserError, match=f"the gradient of '{wrong}' \\(by 1%\\)"):
        guard(trial)


def llama():
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=1031, num_hidden_layers=2, **sizes))


def test_adapters_keep_the_fused_kernels_and_no_frozen_weight_gets_a_gradient():
    split_models.write_text(1031)
    base = split_models.config("") | {"model": {"factory": f"{__name__}:llama"}}
    full, adapted = prepare({}, base), prepare({"lora.rank": 3}, base)
    whole, graph = (training_graph(x, "native").graph for x in (full, adapted))
    before, after = (Counter(x.op_type for x in each.node if x.domain == NATIVE_DOMAIN) for each in (whole, graph))
    # With a frozen embedding, the first norm needs no gradient.
    del before["MatrixProduct"], before["EmbeddingGrad"]
    assert before - after == {"RmsNormGrad": 1}
    assert after.keys() >= {"Attention", "AttentionGrad", "Swiglu", "SwigluGrad", "Rotary", "ChunkedCrossEntropy"}
    frozen = {tuple(order) for shape in program_of(adapted).frozen.values() for order in (shape, shape[::-1])}
    made = {each.name: tuple(x.dim_value for x in each.type.tensor_type.shape.dim) for each in graph.value_info}
    assert made and not {name for name, shape in made.items() if len(shape) == 2 and shape in frozen}
