"""One sweep through Snakemake, with a trial for each task, DPO, LoRA, ZeRO-3 and recomputation, against the CPU."""

import contextlib
import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
import yaml

from ortsweep.config.tasks import TASKS as ALL_TASKS
from ortsweep.jobs.evaluate import evaluate
from support import chats, drawings, embedders, forked, preferences, pretrained, questions, text_tasks
from support.devices import HAS_GPU, NCCL, REFERENCE, TESTED
from support.layouts import layout, trained
from support.project import metrics, record, table, trial_of
from support.workflow import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

COMMON = {"num_updates": 20 if HAS_GPU else 3, "batch_size": 2, "global_batch_size": 4}
COMMON |= {"use_mixed_precision": False, "lr_params": {"initial_lr": 0.003}}


def lora_on_conversations():
    chats.write_chats(chats.CHATS * 4)
    config = chats.chat_config(chats.save_chat_model(num_hidden_layers=2), test_fraction=0.25)
    return {"model": config["model"], "data": config["data"], "lora": {"rank": 2}}


def sequence_classification():
    pretrained.write_table(rows=pretrained.ROWS * 3)
    config = pretrained.config_of(pretrained.save_model("bert"), "sequence_classification")
    return {"model": config["model"], "data": config["data"] | {"test_fraction": 0.25}}


def image_classification():
    drawings.write_folder("shapes", 12)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
    torch.manual_seed(0)
    transformers.ViTModel(transformers.ViTConfig(**sizes, image_size=16, patch_size=8)).save_pretrained("vit")
    processor = {"image_processor_type": "ViTImageProcessor", "size": {"height": 16, "width": 16}}
    Path("vit/preprocessor_config.json").write_text(json.dumps(processor))
    model = {"huggingface": "vit", "task": "image_classification"}
    return {"model": model, "data": {"train": "shapes", "test_fraction": 0.25}}


def text_task(task):
    config = text_tasks.tiny_example(task)
    Path("tiny").rename(task)
    return {"model": {"huggingface": task, "task": task}, "data": config["data"]}


def embedding():
    embedders.save_embedder()
    embedders.write_pairs(negatives=1)
    return {key: embedders.EMBEDDING[key] for key in ("model", "data")}


def question_answering():
    text_tasks.save_tiny_model("question_answering")
    Path("tiny").rename("reader")
    questions.write_lines("questions.jsonl", questions.made_up(20))
    model = {"huggingface": "reader", "task": "question_answering"}
    return {"model": model, "data": {"train": "questions.jsonl", "context": 40}}


def dpo():
    chats.write_rows(preferences.rows_of("chats", 16), "preferences.jsonl")
    return lora_on_conversations() | {"data": {"train": "preferences.jsonl"}, "loss": "dpo"}


TASKS = {
    "question_answering": question_answering,
    "embedding": embedding,
    "causal_lm": lora_on_conversations,
    "sequence_classification": sequence_classification,
    "image_classification": image_classification,
    **{task: partial(text_task, task) for task in ("masked_lm", "token_classification", "seq2seq_lm")},
}
LOSSES = {"dpo": dpo}
# Other ways to run the trial on conversations, which must not change its result.
WAYS = {"zero3": layout(dp=2, zero=3, backend=NCCL, timeout=200), "recomputation": {"recompute_activations": True}}


@pytest.fixture(scope="module")
def configs(tmp_path_factory):
    """Runs the sweep, and yields what each task's trials have in common."""
    with contextlib.chdir(folder := tmp_path_factory.mktemp("sweep")):
        tasks = {name: prepare() for name, prepare in (TASKS | LOSSES).items()}
        trials = [*tasks.values(), *(tasks["causal_lm"] | way for way in WAYS.values())]
        sweep = {"trials": trials, "metric": "samples_per_second"}  # their losses differ in kind
        Path("my.yaml").write_text(yaml.safe_dump(COMMON | TESTED | {"sweep": sweep}))
        if HAS_GPU:
            command = [sys.executable, "-m", "snakemake", "-s", ROOT / "Snakefile", "--configfile", "my.yaml"]
            done = subprocess.run([*command, "--cores", "all", "--keep-going"], capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
        else:
            forked.run(folder)  # which is far quicker, but hides any GPU
        yield {name: COMMON | own for name, own in tasks.items()}


def curve(trial):
    return [*metrics(trial, "loss"), *metrics(trial, "grad_norm"), record(trial, "evaluation.json")["test_loss"]]


def test_no_task_is_left_out():
    assert TASKS.keys() == ALL_TASKS.keys()


@pytest.mark.parametrize("name", [*TASKS, *LOSSES, *WAYS])
def test_a_trial_follows_onnx_runtime_on_the_cpu(configs, name):
    config = configs.get(name, configs["causal_lm"])
    trial, reference = trial_of(TESTED | WAYS.get(name, {}), config), trained(REFERENCE, config)
    evaluate(reference)
    assert {row["trial"]: row["status"] for row in table("results/summary.csv")}[trial.name] == "completed"
    assert record(trial, "perf.json").items() >= TESTED.items()
    np.testing.assert_allclose(curve(trial), curve(reference), rtol=1e-3)
