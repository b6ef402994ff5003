"""Mixtures run only their chosen experts, and train as they do in transformers and in PEFT."""

import numpy as np
import peft
import pytest
import torch
import transformers

from ortsweep.compiler.targets.on_demand import Targets
from ortsweep.errors import UserError
from ortsweep.ir.dims import is_fixed
from ortsweep.ir.edit import producers
from ortsweep.ir.facts import declared_facts
from ortsweep.ir.program import TRAINING_MODEL
from ortsweep.jobs.compile import build_artifacts
from ortsweep.jobs.evaluate import evaluate
from ortsweep.jobs.guard import guard
from ortsweep.jobs.train import train
from ortsweep.report.summary import summarize
from ortsweep.runtime.onnxruntime.importing import onnxruntime
from ortsweep.store.programs import lengths_to_run, load_program
from ortsweep.sweep.expand import plan_sweep
from support import layouts
from support.families import PRECISIONS
from support.mixtures import EXPERTS, saved
from support.pretrained import exported
from support.project import crash_at, final_weights, metrics, record, relative_error, same_bits

pytestmark = pytest.mark.usefixtures("workdir")
slow = pytest.mark.slow

TORCH, PADDED = {"executor": "torch"}, {"skip_padding": False}
ACCUMULATING = {"batch_size": 2, "global_batch_size": 4}
LORA = {"lora": {"rank": 3, "alpha": 5, "targets": ["q_proj", "experts"]}}


def built(config, overrides):
    build_artifacts(trial := exported(config, overrides))
    return trial


def guarded_and_trained(config, overrides):
    """It is the guard that allows skipping the padding."""
    guard(trial := built(config, overrides))
    assert (
        bool(lengths_to_run(load_program(trial.inputs.artifacts), trial.inputs.verdict)) == trial.settings.skip_padding
    )
    trial.freeze()
    train(trial)
    return trial


def assert_same_step(trial, model, batch, tolerance=1e-3):
    (loss := model(**batch, use_cache=False).loss).backward()
    assert metrics(trial, "loss") == pytest.approx([loss.item()], rel=tolerance / 10)
    weights = final_weights(trial)
    for name, weight in model.named_parameters():
        if not name.endswith("k_proj.bias"):  # whose true gradient is zero
            assert relative_error(weights[name] - weight.detach().numpy(), -weight.grad.numpy()) < tolerance, name


def assert_nothing_for_all_experts(trial):
    targets = Targets(trial.inputs.artifacts, load_program(trial.inputs.artifacts))
    graphs = [targets.training(each, is_unpadded=True) for each in ("native", "torch")]
    for graph in [*graphs, targets.evaluation("torch"), targets.evaluation("onnxruntime", on_cpu=True)]:
        assert any(node.op_type == "ExpertProduct" for node in graph.graph.node)
        facts = declared_facts(graph)
        shapes = [facts[name].shape for name in producers(graph) if name in facts]
        assert not [each for each in shapes if each[:1] == (EXPERTS,) and not is_fixed(each)]


@pytest.mark.parametrize(
    ("kind", "overrides"),
    [
        ("gpt_oss", TORCH | ACCUMULATING),
        ("qwen3_moe", ACCUMULATING),
        pytest.param("mixtral", PADDED, marks=slow),
        pytest.param("qwen2_moe", TORCH | PADDED, marks=slow),
    ],
)
def test_a_step_is_transformers_and_so_is_the_held_out_loss(kind, overrides):
    model, batch, config = saved(kind)
    assert_same_step(trial := guarded_and_trained(config, overrides), model, batch)
    assert_held_out_loss(trial, model, batch)
    assert_nothing_for_all_experts(trial)


def assert_held_out_loss(trial, model, batch):
    evaluate(trial)
    weights = {name: torch.tensor(each) for name, each in final_weights(trial).items() if name in model.state_dict()}
    expected = torch.func.functional_call(model, weights, (), batch).loss.item()
    assert record(trial, "evaluation.json")["test_loss"] == pytest.approx(expected, rel=1e-5)


def test_without_native_kernels(monkeypatch):
    monkeypatch.setattr("ortsweep.training.stage_runner.native_library", lambda: None)
    monkeypatch.setattr("ortsweep.compiler.targets.on_demand._has_native_kernels", lambda: False)
    model, batch, config = saved("gpt_oss")
    assert_same_step(trial := guarded_and_trained(config, {}), model, batch)
    assert_held_out_loss(trial, model, batch)
    onnxruntime.InferenceSession(trial.inputs.artifacts / TRAINING_MODEL)


@slow
@pytest.mark.parametrize("executor", ["onnxruntime", "torch"])
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_mixed_precision(precision, executor):
    """Each token picks all experts, since rounding may change a pick, and with it a gradient."""
    model, batch, config = saved("qwen3_moe", num_experts_per_tok=EXPERTS)
    trial = guarded_and_trained(config, PRECISIONS[precision] | {"executor": executor})
    assert_same_step(trial, model, batch, 0.1 if precision == "bfloat16" else 0.01)


@slow
@pytest.mark.parametrize("settings", [{}, LORA | TORCH], ids=["whole", "lora"])
def test_every_layout_gives_the_same_weights(settings):
    *_, config = saved("qwen2_moe", num_hidden_layers=2, num_key_value_heads=2)
    settings = settings | ACCUMULATING | {"num_updates": 3, "lr_params.initial_lr": 0.1}
    evaluate(reference := guarded_and_trained(config, settings))
    for layout in [layouts.layout(tp=2, pp=2), layouts.layout(dp=2, zero=3) | {"recompute_activations": True}]:
        layouts.assert_same_training(trial := guarded_and_trained(config, settings | layout), reference)
        evaluate(trial)
        losses = [record(each, "evaluation.json")["test_loss"] for each in (trial, reference)]
        assert losses[0] == pytest.approx(losses[1], rel=1e-5)


@slow
def test_a_resume_keeps_its_bits(executor):
    *_, config = saved("qwen3_moe")
    config |= {"num_updates": 3, "lr_params": {"initial_lr": 0.1}, "checkpoint_period": 1}
    whole, resumed = (built(config, {"output_dir": folder}) for folder in ("whole", "resumed"))
    for trial in (whole, resumed):
        trial.freeze()
    train(whole)
    train(crash_at(resumed, 3))
    assert same_bits(final_weights(resumed), final_weights(whole))


@slow
def test_a_trained_model_goes_on_as_an_onnx_file_with_its_chosen_experts():
    """The guard's judge then runs the file's dense form."""
    *_, config = saved("mixtral")
    first = guarded_and_trained(config, {})
    config = {key: value for key, value in config.items() if key != "model"}
    trial = built(config, {"model_path": str(first.paths.weights), "lora.targets": ["experts"]})
    assert guard(trial).largest_error < 1e-4
    assert_nothing_for_all_experts(trial)


def losses_in_peft(model, batch, updates):
    optimizer, losses = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 1), []
    for _ in range(updates):
        optimizer.zero_grad()
        (loss := model(**batch).loss).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.filterwarnings("error:.*(missing|Missing|Unexpected|fan_in_fan_out)")
@pytest.mark.parametrize(
    ("kind", "overrides"),
    [
        ("qwen3_moe", {}),
        pytest.param("gpt_oss", TORCH | {"weights_to_train": ["*.down_proj_bias"]}, marks=slow),
        pytest.param("mixtral", {"lora.targets": ["experts.down_proj"]}, marks=slow),
        pytest.param("qwen2_moe", TORCH | {"lora.targets": ["down_proj", "gate_up_proj"]}, marks=slow),
    ],
)
def test_adapters_load_in_peft_and_go_on_as_there(kind, overrides):
    _, batch, config = saved(kind)
    config |= LORA
    longer = guarded_and_trained(config, overrides | {"num_updates": 5})
    evaluate(trial := guarded_and_trained(config, overrides | {"num_updates": 2}))
    summarize(plan_sweep(trial.config))
    assert_nothing_for_all_experts(trial)
    adapted = peft.PeftModel.from_pretrained(
        transformers.AutoModelForCausalLM.from_pretrained(kind), "results/best/adapter", is_trainable=True
    )
    assert all(each.any() for name, each in adapted.named_parameters() if "lora_B" in name)
    assert any("experts" in name and "lora_B" in name for name, _ in adapted.named_parameters())

    inputs = {name: batch[name][:1] for name in ("input_ids", "attention_mask")}
    (delivered,) = onnxruntime.InferenceSession("results/best/model.onnx").run(
        None, {k: x.numpy() for k, x in inputs.items()}
    )
    for model in (adapted, transformers.AutoModelForCausalLM.from_pretrained("results/best/huggingface")):
        np.testing.assert_allclose(model(**inputs).logits.detach(), delivered, atol=1e-4)
    for name, weight in adapted.named_parameters():
        weight.requires_grad |= "weights_to_train" in overrides and name.endswith("down_proj_bias")
    losses = losses_in_peft(adapted, batch, 3)
    assert metrics(longer, "loss")[2:] == pytest.approx(losses, rel=1e-4)
    assert record(trial, "evaluation.json")["test_loss"] == pytest.approx(losses[0], rel=1e-5)


def test_experts_get_an_adapter_only_if_a_target_names_nothing_else():
    *_, config = saved("qwen2_moe")

    def adapted(**lora):
        names = load_program(built(config, {"lora": lora}).inputs.artifacts).adapters.layers
        return {name.rpartition(".")[2] for name in names if ".experts." in name}

    assert adapted() == adapted(targets=["*.mlp.*"]) == set()
    assert adapted(targets=["*.0.mlp.experts"]) == {"gate_up_proj", "down_proj"}
    with pytest.raises(UserError, match="cannot apply to a mixture's experts"):
        adapted(targets=["experts"], dropout=0.1)
    with pytest.raises(UserError, match="'experts'"):
        adapted(targets=["expert"])
