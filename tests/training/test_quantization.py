"""`model.quantization`, against bitsandbytes, torch's FP8 and PEFT."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import bitsandbytes
import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from ortsweep.errors import UserError
from ortsweep.ir import eight_bits, four_bits
from ortsweep.ir.model_file import read_weight
from ortsweep.ir.program import INFERENCE_MODEL, QUANTIZED
from ortsweep.ir.stored_tensors import Stored, write_quantized
from ortsweep.jobs.compile import build_artifacts
from ortsweep.jobs.evaluate import evaluate
from ortsweep.jobs.guard import guard, judge
from ortsweep.jobs.train import train
from ortsweep.report.delivery import deliver
from ortsweep.runtime.onnxruntime import executor as on_onnxruntime
from ortsweep.runtime.torch import fp8_products
from ortsweep.runtime.torch.operators import OPERATORS, scaled_products
from ortsweep.store.programs import load_program
from ortsweep.training.learner import Learner
from support import project
from support.fake_gpu import FakeGpu
from support.fusing import FUSED, ran_fused, watching_regions
from support.layouts import assert_same_training, layout
from support.pretrained import NO_DROPOUT, everything_in, exported, save_model, trained
from support.project import final_weights, metrics, record, same_bits
from support.text_tasks import tiny_example

pytestmark = [pytest.mark.filterwarnings("ignore")]

SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 80}
OF_KIND = {"llama": {"intermediate_size": 96, "num_key_value_heads": 2}, "gpt2": NO_DROPOUT["gpt2"]}
TOKENS = np.random.default_rng(0).integers(5, 80, (80, 9))
QLORA = {
    "model": {"huggingface": "./llama", "task": "causal_lm", "quantization": "nf4"},
    "train_data_dir": "train",
    "test_data_dir": "test",
    "lora": {"rank": 4, "alpha": 8},
    "batch_size": 2,
    "global_batch_size": 4,
    "num_updates": 4,
    "shuffle_data": False,
    "training_optimizer_name": "SGD",
    "lr_params": {"initial_lr": 0.3},
}
FP8 = {"model.quantization": "fp8"}
FP8_PRODUCTS = FP8 | {"use_mixed_precision": True, "use_bfloat16": True, "executor": "torch", "output_dir": "units"}


@pytest.fixture(scope="module", autouse=True)
def models(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("quantization"))
        for limit in ("SHARED_FROM_BYTES", "MOST_WIDENED_BYTES"):
            patch.setattr(f"ortsweep.compiler.initial_weights.{limit}", 0)
        for kind, sizes in OF_KIND.items():
            save_model(kind, transformers.AutoModelForCausalLM, **SIZES | sizes, dtype="bfloat16")
        for folder, tokens in [("train", TOKENS), ("test", TOKENS[:6])]:
            project.write_shards(folder, input_ids=tokens[:, :-1], labels=tokens[:, 1:])
        yield


def in_four_bits(folder, **options):
    quantization = transformers.BitsAndBytesConfig(load_in_4bit=True, **{"bnb_4bit_quant_type": "nf4"} | options)
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=quantization, dtype=torch.float32, device_map="cpu"
    )


def loss_of(model, tokens):
    tokens = torch.tensor(tokens)
    return torch.nn.functional.cross_entropy(model(tokens[:, :-1]).logits.flatten(0, 1), tokens[:, 1:].flatten())


def losses_in_peft(model, trial):
    """From the same first adapters."""
    options = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"}
    model, program = (
        peft.get_peft_model(model, peft.LoraConfig(**options)).train(),
        load_program(trial.inputs.artifacts),
    )
    adapters = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    for name, weight in adapters.items():
        own = name.removeprefix("base_model.model.").replace(".default", "")
        weight.data = torch.tensor(read_weight(trial.inputs.artifacts / INFERENCE_MODEL, program, own))
    assert len(adapters) == len(program.trainable)
    optimizer, losses = torch.optim.SGD(adapters.values(), 0.3), []
    for update in range(trial.settings.num_updates):
        optimizer.zero_grad()
        (loss := loss_of(model, TOKENS[4 * update : 4 * update + 4])).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("shape", [(96, 64), (5, 26), (2, 3)])
def test_codes_and_scales_are_those_of_bitsandbytes(shape):
    values = np.random.default_rng(0).standard_normal(shape, np.float32)
    values.reshape(-1)[64:128] = 0
    ours = four_bits.quantized(values)
    codes, state = bitsandbytes.functional.quantize_4bit(torch.tensor(values), quant_type="nf4")
    np.testing.assert_array_equal(ours.values(), bitsandbytes.functional.dequantize_4bit(codes, state))


@pytest.mark.parametrize(("kind", "executor"), [("llama", "onnxruntime"), ("llama", "torch"), ("gpt2", "onnxruntime")])
def test_the_first_losses_are_those_of_bitsandbytes_and_peft(kind, executor):
    trial = trained(QLORA, {"model.huggingface": f"./{kind}", "executor": executor, "num_updates": 20})
    np.testing.assert_allclose(metrics(trial, "loss"), losses_in_peft(in_four_bits(kind), trial), rtol=1e-4)
    assert guard(trial).difference is None


def test_four_bits_change_the_loss_by_more_than_those_tests_allow():
    plain, quantized = (metrics(trained(QLORA, x), "loss")[0] for x in ({"model.quantization": None}, {}))
    assert abs(plain / quantized - 1) > 1e-3


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"bnb_4bit_use_double_quant": True}),
        ("llama", {"bnb_4bit_quant_type": "fp4"}),
        ("gpt2", {}),
    ],
    ids=["double", "fp4", "conv1d"],
)
def test_a_checkpoint_of_bitsandbytes_trains_as_it_is(kind, options, request):
    in_four_bits(kind, **options).save_pretrained(folder := f"./{request.node.callspec.id}", max_shard_size="20KB")
    trial = trained(QLORA, {"model.huggingface": folder, "model.quantization": None})
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, device_map="cpu")
    np.testing.assert_allclose(metrics(trial, "loss"), losses_in_peft(theirs, trial), rtol=1e-4)
    assert guard(trial).difference is None
    assert not (trial.inputs.artifacts / QUANTIZED).exists()


@pytest.mark.parametrize("quantization", ["nf4", "fp8", None], ids=["nf4", "fp8", "bfloat16"])
@pytest.mark.parametrize(
    "settings",
    [
        layout(dp=2, zero=3) | {"recompute_activations": True},
        layout(tp=2) | {"executor": "torch"},
        pytest.param(layout(dp=2, tp=2, pp=2, zero=3), marks=pytest.mark.slow),
        pytest.param(layout(dp=2, pp=2, zero=3) | {"executor": "torch"}, marks=pytest.mark.slow),
    ],
    ids=["zero3-recomputing", "tp-torch", "all", "zero3-pp-torch"],
)
def test_the_layout_does_not_change_the_result(settings, quantization):
    trial, alone = (trained(QLORA, each | {"model.quantization": quantization}) for each in (settings, {}))
    assert_same_training(trial, alone)
    for each in (trial, alone):
        evaluate(each)
    found, expected = (record(each, "evaluation.json")["test_loss"] for each in (trial, alone))
    assert found == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("narrow", [{"loss_scale": 1024}, {"use_bfloat16": True, "executor": "torch"}])
def test_mixed_precision(narrow):
    trial = trained(QLORA, {"use_mixed_precision": True, **narrow})
    assert guard(trial).difference is None
    np.testing.assert_allclose(metrics(trial, "loss"), metrics(trained(QLORA), "loss"), rtol=2e-2)


def test_a_killed_trial_resumes_to_the_same_bits():
    trial = exported(QLORA, {"checkpoints_dir": "saved", "checkpoint_period": 1, "output_dir": "crashing"})
    build_artifacts(trial)
    train(project.crash_at(trial, 3))
    assert same_bits(final_weights(trial), final_weights(trained(QLORA)))


def with_its_base_in_four_bits(loader, adapter, **options):
    settings = json.loads((adapter / "quantization_config.json").read_text())
    options |= {"quantization_config": transformers.BitsAndBytesConfig(**settings), "dtype": torch.float32}
    return loader.from_pretrained(adapter, device_map="cpu", **options)


def test_a_classifiers_adapter_says_which_layers_are_not_in_four_bits(workdir):
    save_model("bert", **SIZES | NO_DROPOUT["bert"], dtype="bfloat16")
    samples = {"input_ids": TOKENS[:8], "labels": np.arange(8) % 3}
    for folder in ("train", "test"):
        project.write_shards(folder, **samples)
    changes = {"model.huggingface": "./bert", "model.task": "sequence_classification"}
    evaluate(trial := trained(QLORA, changes | {"weights_to_train": ["*.layer.1.output.dense.*"]}))
    deliver(trial, trial.paths.weights, None, None, workdir)
    loader = peft.AutoPeftModelForSequenceClassification
    adapted = with_its_base_in_four_bits(loader, workdir / "adapter", num_labels=3).train()
    found = adapted(**{name: torch.tensor(x) for name, x in samples.items()}).loss.item()
    assert found == pytest.approx(record(trial, "evaluation.json")["test_loss"], rel=1e-5)


def test_both_delivered_folders_have_the_test_loss(tmp_path):
    evaluate(trial := trained(QLORA))
    deliver(trial, trial.paths.weights, None, None, tmp_path)
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "huggingface")
    adapted = with_its_base_in_four_bits(peft.AutoPeftModelForCausalLM, tmp_path / "adapter").train()
    expected = record(trial, "evaluation.json")["test_loss"]
    assert [loss_of(x, TOKENS[:6]).item() for x in (merged, adapted)] == pytest.approx([expected] * 2, rel=1e-5)


def test_trials_share_one_file_of_quantized_weights(monkeypatch):
    monkeypatch.setattr("ortsweep.store.by_content.SHARED_FROM_BYTES", 0)
    one, other = (trained(QLORA, {"output_dir": "sharing", "lora.rank": rank}).inputs.artifacts for rank in (2, 3))
    assert one != other and (one / QUANTIZED).samefile(other / QUANTIZED)
    assert not any("embed" in name or "lm_head" in name for name in load_file(one / QUANTIZED))


def test_refusals():
    with pytest.raises(UserError, match="needs `lora`"):
        project.trial_of({"lora": None}, QLORA)
    in_four_bits("llama").save_pretrained("packed")
    with pytest.raises(UserError, match="stored in 4 bits"):
        build_artifacts(exported(QLORA, FP8 | {"model.huggingface": "./packed"}))
    config = Path(shutil.copytree("packed", "gptq"), "config.json")
    config.write_text(config.read_text().replace('"bitsandbytes"', '"gptq"'))
    with pytest.raises(UserError, match="quantized by gptq"):
        exported(QLORA, {"model.huggingface": "./gptq"})


def test_no_weight_can_be_widened_before_its_turn(monkeypatch):
    """ONNX Runtime runs each node that it has fused last, and so all nodes that wait for nothing first."""
    opened, open_session = [], on_onnxruntime.open_session
    monkeypatch.setattr(on_onnxruntime, "open_session", lambda x, *a, **b: opened.append(x) or open_session(x, *a, **b))
    evaluate(trained(QLORA, {"output_dir": "watched"}))
    assert len(opened) == 2
    for model in opened:
        after_the_tokens = {"input_ids"}
        for node in model.graph.node:
            after_the_tokens.update(() if after_the_tokens.isdisjoint(node.input) else node.output)
        unpacked = [node.output[0] for node in model.graph.node if node.op_type == "Unpack"]
        assert len(unpacked) >= 14 and after_the_tokens.issuperset(unpacked)


@pytest.mark.parametrize("executor", ["onnxruntime", "torch"])
def test_a_metric_gets_the_texts_that_the_delivered_model_writes(workdir, executor):
    Path("own.py").write_text("import json\ndef keep(*x):\n    json.dump(x, open('seen.json', 'w'))\n    return 7")
    changes = {"model.quantization": "nf4", "lora": {"rank": 4}, "metrics": {"kept": "own.py:keep"}}
    evaluate(trial := trained(tiny_example("seq2seq_lm"), changes | {"executor": executor, "evaluation_period": 20}))
    final, (periodic,) = record(trial, "evaluation.json"), project.table(trial.folder / "evaluations.csv")
    assert final["kept"] == float(periodic["kept"]) == 7
    evaluate(in_four := project.trial_of({"metrics": None}, trial.config))
    for found in (final, periodic):
        assert float(found["test_loss"]) == pytest.approx(record(in_four, "evaluation.json")["test_loss"], rel=1e-5)
    assert (trial.inputs.artifacts / QUANTIZED).exists()
    Path("out").mkdir()
    deliver(trial, trial.paths.weights, None, None, Path("out"))
    samples = everything_in(trial.inputs.data.test)
    sources = {name: torch.tensor(samples[name]) for name in ("input_ids", "attention_mask")}
    delivered = transformers.AutoModelForSeq2SeqLM.from_pretrained("out/huggingface")
    written = delivered.generate(**sources, max_new_tokens=8)
    expected = transformers.AutoTokenizer.from_pretrained("tiny").batch_decode(written, skip_special_tokens=True)
    assert any(expected) and json.loads(Path("seen.json").read_text())[0] == expected


def test_a_metric_gets_the_scores_of_the_quantized_model():
    Path("own.py").write_text(
        "import torch\n"
        "def again(scores, labels):\n"
        "    scores, labels = torch.tensor(scores).flatten(0, -2), torch.tensor(labels).flatten()\n"
        "    return torch.nn.functional.cross_entropy(scores, labels).item()\n"
    )
    evaluate(trial := trained(QLORA, {"output_dir": "measured", "metrics": {"again": "own.py:again"}}))
    figures = record(trial, "evaluation.json")
    assert figures["again"] == pytest.approx(figures["test_loss"], rel=1e-5)


def rounded_to_fp8(weight, axis):
    scales = weight.abs().amax(axis, keepdim=True).clamp(min=1e-20) / 448
    return (weight / scales).to(torch.float8_e4m3fn).float() * scales


def in_eight_bits(kind):
    model = transformers.AutoModelForCausalLM.from_pretrained(kind, dtype=torch.float32)
    for layer in model.base_model.modules():
        if isinstance(layer, torch.nn.Linear | transformers.Conv1D):
            layer.weight.data = rounded_to_fp8(layer.weight.data, int(isinstance(layer, torch.nn.Linear)))
    return model


def test_fp8_weights_are_rounded_as_torch_rounds_them(tmp_path):
    matrices = {name: np.random.default_rng(0).standard_cauchy((5, 27)).astype(np.float32) for name in "ab"}
    matrices["b"][2] = 0
    write_quantized(file := tmp_path / QUANTIZED, dict.fromkeys(matrices, (5, 27)), matrices.get, "fp8")
    for name, values in matrices.items():
        np.testing.assert_array_equal(Stored(file, name).values(), rounded_to_fp8(torch.tensor(values), 1))
    assert not np.isfinite(eight_bits.quantized(np.array([[1, np.inf]])).values()).all()


@pytest.mark.parametrize(("kind", "executor"), [("llama", "onnxruntime"), ("gpt2", "torch")])
def test_the_model_with_fp8_weights_trains_is_evaluated_and_is_delivered(kind, executor, tmp_path):
    evaluate(trial := trained(QLORA, FP8 | {"model.huggingface": f"./{kind}", "executor": executor}))
    np.testing.assert_allclose(metrics(trial, "loss"), losses_in_peft(in_eight_bits(kind), trial), rtol=1e-5)
    plain = transformers.AutoModelForCausalLM.from_pretrained(kind, dtype=torch.float32)
    assert metrics(trial, "loss")[0] != pytest.approx(loss_of(plain, TOKENS[:4]).item(), rel=3e-5)
    assert guard(trial).difference is None

    deliver(trial, trial.paths.weights, None, None, tmp_path)
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "huggingface")
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", dtype=torch.float32)
    for name, axis in json.loads((tmp_path / "adapter/quantization_config.json").read_text())["input_axes"].items():
        weight = adapted.get_base_model().get_submodule(name).weight
        weight.data = rounded_to_fp8(weight.data, axis)
    expected = record(trial, "evaluation.json")["test_loss"]
    assert [loss_of(x, TOKENS[:6]).item() for x in (merged, adapted)] == pytest.approx([expected] * 2, rel=2e-6)


def test_the_memory_of_fp8_weights_is_predicted():
    trial = trained(QLORA, FP8)
    learner = Learner(trial.settings, trial.inputs, program := load_program(trial.inputs.artifacts), 1, None)
    assert program.footprints[0]["frozen_bytes"] == sum(x.nbytes for x in learner.state.resting.tensors.values())


def test_a_checkpoint_tells_fp8_from_nf4():
    assert len({load_program(trained(QLORA, x).inputs.artifacts).hashes["model"] for x in ({}, FP8)}) == 2


@pytest.fixture
def scaled_products_on_the_cpu(monkeypatch):
    """Runs the GPU's FP8 path with the CPU's kernel, and returns a record of its calls."""
    monkeypatch.setattr(fp8_products, "has_fp8_units", lambda device: True)
    monkeypatch.setattr(torch, "_scaled_mm", kernel := mock.Mock(wraps=torch._scaled_mm))
    return kernel


@pytest.mark.parametrize(
    "settings",
    [{}, {"model.huggingface": "./gpt2"}, layout(dp=2, tp=2, zero=3) | {"recompute_activations": True}],
    ids=["llama", "gpt2", "split"],
)
def test_fp8_products_follow_autograd(settings, scaled_products_on_the_cpu):
    trial = trained(QLORA, FP8_PRODUCTS | settings)
    assert scaled_products_on_the_cpu.call_count >= 14 * trial.settings.num_updates
    expected = losses_in_peft(in_eight_bits(trial.settings.model.huggingface), trial)
    np.testing.assert_allclose(metrics(trial, "loss"), expected, rtol=2e-2)
    verdict = guard(trial)
    assert verdict.difference is None and verdict.largest_error < 0.05  # bfloat16's, without any allowance


def test_fp8_products_are_right_in_regions(scaled_products_on_the_cpu):
    with watching_regions(with_inductor=False) as regions:
        assert judge(trained(QLORA, FP8_PRODUCTS | FUSED), 1).difference is None
    assert ran_fused(regions) and scaled_products_on_the_cpu.called


@pytest.mark.parametrize("fault", ["saturation", "gradient", "kernel"])
def test_the_guard_finds_a_fault_in_fp8_products(fault, scaled_products_on_the_cpu, monkeypatch):
    trial, kernel, backward = trained(QLORA, FP8_PRODUCTS), scaled_products_on_the_cpu, OPERATORS["BackwardOperands"]
    if fault == "kernel":
        monkeypatch.setattr(torch, "_scaled_mm", lambda a, b, x, y, *r, **k: kernel(a, b, x, y.flip(1), *r, **k))
    elif fault == "gradient":
        faulty = replace(backward, function=lambda x, codes, scales: backward.function(x, codes, 1.25 * scales))
        monkeypatch.setitem(OPERATORS, "BackwardOperands", faulty)
    else:
        monkeypatch.setattr(scaled_products, "LARGEST", 2 * 448)
    verdict = judge(trial, 1)
    assert "the gradient of" in verdict.difference and "no `model.quantization: fp8`" in verdict.cause


@pytest.mark.skipif(torch.version.cuda is not None, reason="a CUDA build of torch would ask the driver")
@pytest.mark.parametrize(("capability", "count"), [((8, 9), 15), ((8, 6), 0)])
def test_a_gpu_multiplies_in_fp8_if_it_can(capability, count):
    """Each of two blocks has four products in each direction, but the first needs no gradient of its input."""
    trial = trained(QLORA, FP8_PRODUCTS | {"fused_regions": bool(count)})
    with FakeGpu().present() as gpu, mock.patch("torch.cuda.get_device_capability", return_value=capability):
        learner = Learner(trial.settings, trial.inputs, load_program(trial.inputs.artifacts), 1, None)
        for _ in range(3):
            gpu.start_counting()
            learner.compute_gradients(1)
    assert gpu.work.kernels["_scaled_mm"] == 2 * count and (not count or ran_fused(gpu.regions.values()))
    assert gpu.work.kernels["amax"] <= 4, "all but attention's result is rounded in the region that makes it"
