"""A large Hugging Face model is captured, judged and delivered without ever being in memory whole."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from ortsweep.capture import exporter, lazy_weights
from ortsweep.cli import main
from ortsweep.compiler.fingerprints import fingerprint
from ortsweep.errors import UserError
from ortsweep.guard import judging
from ortsweep.ir.reading import read_model
from ortsweep.jobs.compile import build_artifacts
from ortsweep.jobs.export import export
from ortsweep.jobs.guard import guard
from ortsweep.jobs.train import train
from ortsweep.store.programs import load_program
from support import chats, project
from support.pretrained import config_of, exported, save_model, trained, write_table
from support.sabotage import spoil

pytestmark = pytest.mark.usefixtures("workdir")

WIDE = {"hidden_size": 64, "num_attention_heads": 8, "num_hidden_layers": 4, "dtype": "bfloat16"}
CHAT = chats.chat_config() | {"lora": {"rank": 2}}


@pytest.fixture
def all_are_large(monkeypatch):
    monkeypatch.setattr("ortsweep.capture.miniature.FEWEST_WEIGHTS", 0)
    monkeypatch.setattr("ortsweep.guard.limits.LARGE_BYTES", 0)
    monkeypatch.setattr("ortsweep.runtime.onnxruntime.by_blocks.MOST_AT_ONCE", 0)
    monkeypatch.setattr("ortsweep.report.delivery.LARGE_MODEL_BYTES", 0)
    monkeypatch.setattr(exporter, "_in_full", None)


@pytest.fixture
def chatty(workdir, monkeypatch):
    for limit in ("SHARED_FROM_BYTES", "MOST_WIDENED_BYTES"):
        monkeypatch.setattr(f"ortsweep.compiler.initial_weights.{limit}", 0)
    chats.save_chat_model(**WIDE, intermediate_size=128, num_key_value_heads=2, tie_word_embeddings=True)
    chats.write_chats()


@pytest.mark.parametrize(
    ("kind", "task"),
    [
        ("llama", "causal_lm"),
        ("gpt2", "causal_lm"),
        ("gemma3_text", "causal_lm"),
        ("bert", "sequence_classification"),
    ],
)
def test_the_graph_is_that_of_the_whole_model(kind, task, request):
    write_table()
    layers = {"layer_types": ["sliding_attention"] * 3 + ["full_attention"]} if kind == "gemma3_text" else {}
    head = transformers.AutoModelForCausalLM if task == "causal_lm" else transformers.AutoModel
    config = config_of(save_model(kind, head, **WIDE, **layers), task)
    whole = read_model(exported(config, {"output_dir": "whole"}).inputs.model, is_ours=True)
    request.getfixturevalue("all_are_large")
    trial = exported(config)
    lean = read_model(trial.inputs.model, is_ours=True)
    assert fingerprint(lean.graph) == fingerprint(whole.graph)
    assert [x.name for x in lean.graph.initializer] == [x.name for x in whole.graph.initializer]
    build_artifacts(trial)
    assert guard(trial).difference is None


def test_no_matrix_is_read_or_copied(chatty, all_are_large, monkeypatch):
    read, now = [], lazy_weights.LazyWeight.now
    monkeypatch.setattr(lazy_weights.LazyWeight, "now", lambda x, **given: read.append(x.shape) or now(x, **given))
    trial = exported(CHAT)
    assert not read
    build_artifacts(trial)
    matrix = load_file("chatty/model.safetensors")["model.layers.3.mlp.up_proj.weight"]
    forms = [x.view(torch.uint8).numpy().tobytes() for x in (matrix, matrix.float())]
    assert not [x for x in Path("results").rglob("*") if x.is_file() and any(y in x.read_bytes() for y in forms)]


@pytest.mark.parametrize("executor", ["onnxruntime", "torch"])
def test_the_streaming_guard_finds_a_fault_in_one_late_layer(chatty, all_are_large, monkeypatch, executor):
    build_artifacts(trial := exported(CHAT, {"executor": executor}))
    with monkeypatch.context() as patch:
        patch.setattr(judging, "_step_by_step", None)
        assert guard(trial).runs_unpadded
    for is_unpadded in (False, True):
        spoil(trial, lambda node: "layers.3.mlp.down_proj.weight" in str(node.input), is_unpadded=is_unpadded)
    with pytest.raises(UserError, match="differ"):
        guard(trial)


def test_a_large_model_is_delivered_in_parts_in_its_own_type(chatty, request, monkeypatch):
    trial = trained(CHAT, {"lr_params.initial_lr": 0.3})
    assert main(["export", str(trial.folder), "--output", "small"]) == 0
    request.getfixturevalue("all_are_large")
    monkeypatch.setattr("ortsweep.delivery.to_transformers.LARGEST_SHARD", 50_000)
    assert main(["export", str(trial.folder), "--output", "large"]) == 0
    assert main(["export", str(trial.folder), "--output", "asked", "--onnx"]) == 0
    assert [Path(x, "model.onnx").exists() for x in ("small", "large", "asked")] == [True, False, True]
    assert len([*Path("large/huggingface").glob("*.safetensors")]) > 2
    load = transformers.AutoModelForCausalLM.from_pretrained
    small, large, base = (load(x).state_dict() for x in ("small/huggingface", "large/huggingface", "chatty"))
    assert {x.dtype for x in large.values()} == {torch.bfloat16}
    assert all(torch.equal(small[name].bfloat16(), each) for name, each in large.items())
    assert not all(torch.equal(base[name], each) for name, each in large.items())
    chats.write_rows([{"messages": chats.turns("Hello")}], "asking.jsonl")
    assert main(["predict", "large", "asking.jsonl", "--output", "answers.csv"]) == 0
    assert len(project.table("answers.csv")) == 1


def test_changed_base_weights_are_never_merged_with_old_adapters(chatty, capsys):
    trial = trained(CHAT)
    weights = load_file(file := "chatty/model.safetensors")
    save_file(weights | {"model.layers.0.mlp.up_proj.weight": 2 * weights["model.layers.0.mlp.up_proj.weight"]}, file)
    assert main(["export", str(trial.folder)]) == 1
    assert "changed" in capsys.readouterr().err
    Path(file).unlink()
    assert main(["export", str(trial.folder)]) == 1
    assert "Traceback" not in capsys.readouterr().err


def test_a_moved_project_still_trains(chatty, workdir, monkeypatch, tmp_path_factory):
    expected = project.metrics(trained(CHAT), "loss")
    shutil.rmtree("results/trials")
    monkeypatch.chdir(moved := tmp_path_factory.mktemp("moved"))
    for each in [*workdir.iterdir()]:
        each.rename(moved / each.name)
    train(trial := project.trial_of({}, CHAT))
    assert project.metrics(trial, "loss") == expected


def test_a_users_onnx_file_cannot_name_other_files_for_its_weights(chatty):
    model = exported(CHAT).inputs.model
    project.write_shards("train", input_ids=np.ones((4, 96), np.int64), labels=np.ones((4, 96), np.int64))
    given = {"model_path": str(shutil.copy(model, model.with_name("foreign.onnx"))), "train_data_dir": "train"}
    with pytest.raises(UserError, match=r"foreign\.onnx"):
        build_artifacts(project.trial_of({}, given | {"batch_size": 2, "num_updates": 1}))


@pytest.mark.parametrize(
    "damage", [lambda x: x[:-3], lambda x: x[:20], lambda x: b"", lambda x: b"version https://git"]
)
def test_a_damaged_file_is_named(chatty, damage):
    (file := Path("chatty/model.safetensors")).write_bytes(damage(file.read_bytes()))
    with pytest.raises(UserError, match=r"model\.safetensors"):
        exported(CHAT)


@pytest.mark.parametrize("fate", ["stays", "is deleted", "is split in another way"])
def test_the_results_follow_a_model_to_its_new_place(chatty, fate):
    Path("chatty").rename("old")
    Path("chatty").symlink_to("old")
    trial = trained(CHAT)
    expected, hashes = project.metrics(trial, "loss"), load_program(trial.inputs.artifacts).hashes
    shutil.copytree("old", "new")
    Path("chatty").unlink()
    Path("chatty").symlink_to("new")
    if fate == "is deleted":
        shutil.rmtree("old")
    elif fate != "stays":
        Path("new/model.safetensors").unlink()
        transformers.AutoModelForCausalLM.from_pretrained("old").save_pretrained("new", max_shard_size="100KB")
    export(trial)
    assert build_artifacts(trial).hashes == hashes
    shutil.rmtree("old", ignore_errors=True)
    shutil.rmtree("results/trials")
    train(trial := project.trial_of({}, CHAT))
    assert project.metrics(trial, "loss") == expected


def test_weights_that_no_result_has_any_more_are_removed(chatty):
    (orphan := Path("results/weights/0123")).parent.mkdir(parents=True)
    orphan.write_bytes(b"as a release copied them")
    build_artifacts(exported(CHAT))
    assert not orphan.exists()
