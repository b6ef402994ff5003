"""A trained Hugging Face model in transformers, in PEFT and in ONNX Runtime, and LoRA's training beside PEFT's."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from ortsweep.cli import main
from ortsweep.delivery.to_transformers import write_transformers_folder
from ortsweep.errors import UserError
from ortsweep.ir.program import INFERENCE_MODEL
from ortsweep.ir.trained_weights import merged_tensors
from ortsweep.jobs.evaluate import evaluate
from ortsweep.jobs.guard import guard
from ortsweep.report.summary import summarize
from ortsweep.runtime.onnxruntime.importing import onnxruntime
from ortsweep.store.pretrained import pretrained_model
from ortsweep.sweep.expand import plan_sweep
from support import project
from support.pretrained import (
    CONFIGS,
    NO_DROPOUT,
    config_of,
    everything_in,
    save_model,
    save_tokenizer,
    trained,
    write_table,
)
from support.project import metrics, weights_in

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("workdir")]

BEST = Path("results/best")
ADAM = {"training_optimizer_name": "Adam", "lr_params.initial_lr": 0.01}
LORA = ADAM | {"lora": {"rank": 3, "alpha": 5}}
HEADS = {"causal_lm": AutoModelForCausalLM, "sequence_classification": AutoModelForSequenceClassification}


@pytest.fixture(autouse=True)
def table(workdir):
    write_table()


def won(config, settings):
    evaluate(trial := trained(config, settings))
    summarize(plan_sweep(trial.config))
    return trial


def loaded(head, folder, **options):
    model, loading = head.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(loading.values()), loading
    return model


def assert_same_logits(folder, *models):
    """At one token, at fewer and at more than in training, and at as many."""
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    for length in (1, 5, 8, 12):
        tokens = np.random.default_rng(length).integers(5, 17, (2, length))
        inputs = {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "token_type_ids": 0 * tokens}
        (expected,) = session.run(None, {each.name: inputs[each.name] for each in session.get_inputs()})
        for model in models:
            np.testing.assert_allclose(model(input_ids=torch.tensor(tokens)).logits.detach(), expected, atol=1e-4)


def losses_in_peft(trial, base, task_type):
    """PEFT chooses the layers and the head itself. Only the initial values are ours."""
    options = {"r": 3, "lora_alpha": 5, "target_modules": "all-linear", "task_type": task_type}
    model = peft.get_peft_model(
        base, peft.LoraConfig(**options, fan_in_fan_out=base.config.model_type == "gpt2")
    ).train()
    initial = weights_in(trial.inputs.artifacts / INFERENCE_MODEL)
    names = [name.removeprefix("base_model.model.") for name in peft.get_peft_model_state_dict(model)]
    assert set(names) == weights_in(trial.paths.weights).keys()
    peft.set_peft_model_state_dict(model, {f"base_model.model.{name}": torch.tensor(initial[name]) for name in names})

    weights = [each for each in model.parameters() if each.requires_grad]
    optimizer, losses = torch.optim.Adam(weights, 0.01), []
    samples = {name: torch.tensor(values) for name, values in everything_in(trial.inputs.data.train).items()}
    labels = samples.pop("labels")
    for update in range(20):
        rows = torch.arange(3 * update, 3 * update + 3) % len(labels)
        logits = model(**{name: values[rows] for name, values in samples.items()}).logits
        optimizer.zero_grad()
        (loss := functional.cross_entropy(logits.flatten(0, -2), labels[rows].flatten())).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1)
        optimizer.step()
        losses.append(loss.item())
    return losses, model.eval()


@pytest.mark.filterwarnings("error:.*(missing|Missing|Unexpected|fan_in_fan_out)")
@pytest.mark.parametrize(
    ("kind", "task"), [("llama", "causal_lm"), ("gpt2", "causal_lm"), ("bert", "sequence_classification")]
)
def test_lora_trains_as_in_peft_and_all_forms_of_the_winner_agree(kind, task):
    head, is_causal = HEADS[task], task == "causal_lm"
    folder = save_model(kind, head if is_causal else transformers.AutoModel, **NO_DROPOUT[kind])
    trial = won(config_of(folder, task), LORA | {"num_updates": 20})
    assert guard(trial).largest_error < 1e-4

    def base():
        return head.from_pretrained(folder, **({} if is_causal else {"num_labels": 3}))

    losses, theirs = losses_in_peft(trial, base(), "CAUSAL_LM" if is_causal else "SEQ_CLS")
    np.testing.assert_allclose(metrics(trial, "loss"), losses, rtol=1e-4)
    assert losses[-1] < losses[0] - 0.3
    with_adapter = peft.PeftModel.from_pretrained(base(), BEST / "adapter")
    assert_same_logits(BEST, loaded(head, BEST / "huggingface"), with_adapter)
    saved, expected = load_file(BEST / "adapter/adapter_model.safetensors"), peft.get_peft_model_state_dict(theirs)
    torch.testing.assert_close(saved, expected, atol=2e-3, rtol=0)


def test_a_classifiers_head_trains_in_full_and_gets_no_adapter():
    config = config_of(save_model("bert"), "sequence_classification")
    changed = weights_in(trained(config, {"lora.targets": ["*l*"]}).paths.weights)
    assert [name for name in changed if "classifier" in name] == ["classifier.weight", "classifier.bias"]
    with pytest.raises(UserError, match=r"names 'classifier\.weight', .* the task's head"):
        trained(config, {"lora.targets": ["classifier"]})


def test_a_classifier_goes_into_a_pipeline_with_its_class_names_and_no_folder_outlives_its_winner():
    won(config_of(save_model("gpt2"), "sequence_classification"), ADAM)
    assert_same_logits(BEST, loaded(AutoModelForSequenceClassification, BEST / "huggingface"))
    assert main(["predict", str(BEST), "a.csv", "--output", "out.csv"]) == 0
    classify = transformers.pipeline("text-classification", str(BEST / "huggingface"), batch_size=4)
    answers = classify([row["text"] for row in project.table("a.csv")])
    for answer, row in zip(answers, project.table("out.csv"), strict=True):
        assert answer == {"label": row["label"], "score": pytest.approx(float(row[f"probability_{row['label']}"]))}
    assert not (BEST / "adapter").exists()

    project.write_data()
    summarize(plan_sweep(project.run().config))
    assert not (BEST / "huggingface").exists()


@pytest.mark.parametrize("kind", ["gpt_neox", "mixtral"])
def test_the_tensors_have_the_names_that_they_had_on_the_disk(kind):
    sizes = CONFIGS["llama"] | {"num_local_experts": 2, "num_experts_per_tok": 2}
    AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **sizes)).save_pretrained(kind)
    won(config_of(save_tokenizer(kind), "causal_lm"), LORA | {"weights_to_train": ["*norm.weight"]})
    assert load_file(BEST / "huggingface/model.safetensors").keys() == load_file(f"{kind}/model.safetensors").keys()
    with_adapter = peft.AutoPeftModelForCausalLM.from_pretrained(BEST / "adapter")
    assert_same_logits(BEST, loaded(AutoModelForCausalLM, BEST / "huggingface"), with_adapter)


@pytest.mark.parametrize("tied", [True, False])
def test_an_embedding_that_has_grown_keeps_its_new_rows_in_both_folders(tied):
    folder = save_model("llama", AutoModelForCausalLM, tie_word_embeddings=tied)
    (tokenizer := transformers.AutoTokenizer.from_pretrained(folder)).add_special_tokens({"pad_token": "<new>"})
    tokenizer.save_pretrained(folder)
    trial = won(config_of(folder, "causal_lm"), LORA | ({} if tied else {"lora.targets": ["lm_head", "v_proj"]}))
    assert all("lora" in name for name in weights_in(trial.paths.weights))
    merged = loaded(AutoModelForCausalLM, BEST / "huggingface")
    with_adapter = peft.AutoPeftModelForCausalLM.from_pretrained(BEST / "adapter")
    assert merged.config.vocab_size == len(tokenizer) == 18
    assert_same_logits(BEST, merged, with_adapter)
    assert torch.equal(merged.get_input_embeddings().weight, with_adapter.get_input_embeddings().weight)


def test_ready_shards_that_are_padded_on_the_left_leave_with_the_models_own_tokenizer():
    tokens, mask = np.random.default_rng(0).integers(5, 17, (2, 4, 8)), np.tile(np.arange(8) > 2, (4, 1))
    project.write_shards("train", input_ids=tokens[0], attention_mask=mask.astype(np.int64), labels=tokens[1])
    won(config_of(save_model("gpt2", AutoModelForCausalLM), "causal_lm"), {"data": None, "train_data_dir": "train"})
    assert transformers.AutoTokenizer.from_pretrained(BEST / "huggingface")("a b")["input_ids"] == [5, 6]


@pytest.mark.parametrize(("kind", "task"), [("llama", "causal_lm"), ("bert", "sequence_classification")])
def test_streaming_writes_what_transformers_would(monkeypatch, kind, task):
    trial = trained(config_of(save_model(kind, HEADS[task], tie_word_embeddings=True, dtype="bfloat16"), task))
    source, blueprint = pretrained_model(trial.settings), trial.inputs.blueprint
    tensors = merged_tensors(trial.inputs.artifacts, None, trial.paths.weights)

    def written(dtype, largest_shard, folder):
        monkeypatch.setattr("ortsweep.delivery.to_transformers.LARGEST_SHARD", largest_shard)
        write_transformers_folder(source, blueprint, *tensors, dtype, folder := Path(folder, dtype))
        texts = {path.name: json.loads(path.read_text()) for path in folder.glob("*.json")}
        metadata = texts.pop("model.safetensors.index.json", {}).get("metadata")
        return (texts, metadata), {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}

    cases = [("float32", 10**9), ("source", 2000)]
    with monkeypatch.context() as patch:
        patch.delattr("ortsweep.delivery.by_transformers.save_weights")
        ours = [written(*case, "ours") for case in cases]
    (blueprint / "saved.json").unlink()
    for (texts, weights), case in zip(ours, cases, strict=True):
        expected_texts, expected = written(*case, "theirs")
        assert texts == expected_texts
        torch.testing.assert_close(weights, expected, atol=0, rtol=0)


def test_any_trial_is_exported_in_shards_and_in_the_sources_type(monkeypatch, capsys):
    folder = save_model("llama", AutoModelForCausalLM, tie_word_embeddings=True, dtype="bfloat16")
    Path(folder, "generation_config.json").write_text(json.dumps({"eos_token_id": [0, 3], "temperature": 0.6}))
    trial = trained(config_of(folder, "causal_lm"), LORA)
    shutil.rmtree(folder)
    assert main(["export", str(trial.folder)]) == 0
    wide = loaded(AutoModelForCausalLM, trial.folder / "huggingface")
    assert (wide.dtype, wide.config.use_cache, wide.generation_config.eos_token_id) == (torch.float32, True, [0, 3])
    assert wide.lm_head.weight is wide.model.embed_tokens.weight
    assert_same_logits(trial.folder, wide)
    assert transformers.pipeline("text-generation", str(trial.folder / "huggingface"))("a b", max_new_tokens=2)

    monkeypatch.setattr("ortsweep.delivery.to_transformers.LARGEST_SHARD", 2000)
    assert main(["export", str(trial.folder), "--dtype", "source", "--output", "out"]) == 0
    assert len(list(Path("out/huggingface").glob("model-*.safetensors"))) > 1
    narrow = loaded(AutoModelForCausalLM, "out/huggingface").state_dict()
    torch.testing.assert_close(narrow, wide.to(torch.bfloat16).state_dict(), atol=0, rtol=0)
    assert main(["export", str(trial.folder), "--output", "out"]) == 1
    assert "is not empty" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(), "it lacks lm_head.weight"),
        (lambda tensors: tensors.add(name="more", data_type=1, float_data=[1]), "it has the surplus tensors more"),
        (lambda tensors: tensors[-1].dims.reverse(), "it has another shape for lm_head.weight"),
    ],
)
def test_a_missing_or_surplus_tensor_is_an_error(change, message):
    trial = trained(config_of(save_model("llama", AutoModelForCausalLM), "causal_lm"))
    change((model := onnx.load(trial.paths.weights)).graph.initializer)
    onnx.save(model, changed := Path("model.onnx"))
    source, tensors = pretrained_model(trial.settings), merged_tensors(trial.inputs.artifacts, None, changed)
    with pytest.raises(UserError, match=message):
        write_transformers_folder(source, trial.inputs.blueprint, *tensors, "float32", Path("out"))
    assert not Path("out").exists()
