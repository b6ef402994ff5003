"""DPO, IPO and reward models train as in TRL, in every layout, and share the reference's scores."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from ortsweep.compiler.targets.on_demand import Targets
from ortsweep.errors import UserError
from ortsweep.evaluation.predict import predict
from ortsweep.ir.model_file import read_weight
from ortsweep.ir.program import INFERENCE_MODEL
from ortsweep.jobs.compile import build_artifacts
from ortsweep.jobs.evaluate import evaluate
from ortsweep.jobs.guard import guard
from ortsweep.jobs.train import train
from ortsweep.store.programs import load_program
from ortsweep.sweep.expand import plan_sweep
from ortsweep.training.initial_pass import InitialPass
from ortsweep.training.stage_runner import StageRunner
from support import project
from support.chats import write_rows
from support.layouts import assert_same_training, layout
from support.preferences import BASE, REWARD, set_up
from support.pretrained import exported
from support.project import final_weights, metrics, record

pytestmark = [pytest.mark.usefixtures("workdir"), pytest.mark.filterwarnings("ignore")]

LORA = {"lora": {"rank": 4}}
SPLIT = layout(dp=2, tp=2, pp=2) | {"batch_size": 1}
SMALL = {"global_batch_size": 4, "batch_size": 4, "num_updates": 4}


def prepared(settings):
    trial = exported(BASE, settings)
    build_artifacts(trial)
    trial.freeze()
    assert guard(trial).runs_unpadded
    return trial


def finished(settings):
    train(trial := prepared(settings))
    evaluate(trial)
    return trial


def in_trl(trial, rows, held):
    """Returns each update's loss, and the held-out figures."""
    import datasets
    import trl

    settings, tokenizer = trial.settings, transformers.AutoTokenizer.from_pretrained("chatty")
    tokenizer.pad_token = tokenizer.eos_token
    options = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "max_steps": 20, "logging_steps": 1}
    options |= {
        "adam_epsilon": 1e-6,
        "learning_rate": 0.002,
        "lr_scheduler_type": "constant",
        "train_sampling_strategy": "sequential",
    }
    options |= {"per_device_train_batch_size": 3, "per_device_eval_batch_size": 7, "save_strategy": "no"}
    options |= {"report_to": "none", "disable_tqdm": True}
    data = {"train_dataset": datasets.Dataset.from_list(rows), "eval_dataset": datasets.Dataset.from_list(held)}
    if settings.loss == "pairwise":
        artifacts = trial.inputs.artifacts
        model = transformers.AutoModelForSequenceClassification.from_pretrained("chatty", num_labels=1)
        model.score.weight.data = torch.tensor(
            read_weight(artifacts / INFERENCE_MODEL, load_program(artifacts), "score.weight")
        )
        trainer = trl.RewardTrainer(model, trl.RewardConfig("trl", **options), processing_class=tokenizer, **data)
    else:
        options |= {"loss_type": {"dpo": "sigmoid"}.get(settings.loss, "ipo"), **settings.loss_args}
        # TRL switches off only the dropout that is a module.
        model, reference = (
            transformers.AutoModelForCausalLM.from_pretrained("chatty", attention_dropout=0) for _ in range(2)
        )
        trainer = trl.DPOTrainer(model, reference, trl.DPOConfig("trl", **options), processing_class=tokenizer, **data)
    trainer.train()
    return [each["loss"] for each in trainer.state.log_history if "loss" in each], trainer.evaluate()


@pytest.mark.parametrize(
    ("form", "settings"),
    [
        ("chats", {}),
        ("whole texts", {"loss": "ipo", "loss_args.beta": 0.5, "executor": "torch"}),
    ],
)
def test_the_losses_are_those_of_trl_and_dropout_is_off(form, settings):
    rows, held = set_up(form, attention_dropout=0.2, tie_word_embeddings=True)
    trial = finished(settings | {"batch_size": 1, "global_batch_size": 3})
    losses, figures = in_trl(trial, rows, held)
    np.testing.assert_allclose(metrics(trial, "loss"), losses, rtol=1e-4, atol=1e-6)
    found = record(trial, "evaluation.json")
    assert (found["samples"], found["test_loss"]) == (7, pytest.approx(figures["eval_loss"], rel=1e-4))
    if trial.settings.loss == "dpo":  # under ipo, TRL's figures are not those of the loss's margin
        assert found["reward_margin"] == pytest.approx(figures["eval_rewards/margins"], rel=1e-4)
        assert found["ranked_right"] == pytest.approx(figures["eval_rewards/accuracies"])


@pytest.mark.parametrize("form", ["whole chats", pytest.param("texts", marks=pytest.mark.slow)])
def test_a_reward_model_is_that_of_trl_and_scores_new_rows(form):
    rows, held = set_up(form)
    trial = finished(REWARD)
    losses, figures = in_trl(trial, rows, held)
    np.testing.assert_allclose(metrics(trial, "loss"), losses, rtol=1e-4, atol=1e-6)
    found = record(trial, "evaluation.json")
    for ours, theirs in {"test_loss": "loss", "reward_margin": "margin", "ranked_right": "accuracy"}.items():
        assert found[ours] == pytest.approx(figures[f"eval_{theirs}"], rel=1e-4, abs=1e-6)

    predict(trial.folder, Path("held.jsonl"), Path("pairs.csv"))
    chosen, rejected = (
        [float(x[f"reward_{name}"]) for x in project.table("pairs.csv")] for name in ("chosen", "rejected")
    )
    assert np.mean(chosen) - np.mean(rejected) == pytest.approx(figures["eval_margin"], rel=1e-4)
    single = (
        {"prompt": x["prompt"], "completion": x["chosen"]} if "prompt" in x else {"messages": x["chosen"]} for x in held
    )
    predict(trial.folder, Path(write_rows(single, "single.jsonl")), Path("single.csv"))
    assert [float(each["reward"]) for each in project.table("single.csv")] == pytest.approx(chosen, abs=1e-5)


@pytest.mark.parametrize(
    ("settings", "others"),
    [
        ({}, SPLIT),
        pytest.param(LORA | {"loss": "ipo"}, SPLIT | {"executor": "torch"}, marks=pytest.mark.slow),
        (REWARD, SPLIT),
        pytest.param(
            LORA, layout(dp=2, zero=3) | {"batch_size": 1, "recompute_activations": True}, marks=pytest.mark.slow
        ),
    ],
)
def test_a_layout_gives_the_weights_and_figures_of_one_process(settings, others):
    set_up()
    settings = settings | SMALL | {"training_optimizer_name": "SGD", "optimizer": {}, "lr_params.initial_lr": 0.01}
    alone = finished(settings)
    # In a folder of its own, so that the layout computes the reference too.
    split = finished(settings | others | {"output_dir": "split", "evaluation_period": 2})
    assert_same_training(split, alone)
    for figure in ("test_loss", "ranked_right", "reward_margin"):
        expected = record(alone, "evaluation.json")[figure]
        assert record(split, "evaluation.json")[figure] == pytest.approx(expected, rel=1e-4, abs=1e-6)


def test_micro_batches_that_a_cpu_cuts_by_their_tokens_give_the_same_weights(monkeypatch):
    set_up()
    whole, sizes, forward = finished(LORA | SMALL), set(), StageRunner.forward
    monkeypatch.setattr("ortsweep.training.micro_batches._FROM_WEIGHTS", 0)
    monkeypatch.setattr("ortsweep.training.micro_batches._ENOUGH_TOKENS_ON_A_CPU", 200)
    cut = prepared(LORA | SMALL | {"batch_size": None, "output_dir": "cut"})
    monkeypatch.setattr(StageRunner, "forward", lambda self, x: sizes.add(len(x["input_ids"])) or forward(self, x))
    train(cut)
    assert_same_training(cut, whole)
    assert min(sizes) < 8


@pytest.fixture
def scored(monkeypatch):
    """The samples that the initial weights have been run on."""
    samples, outputs = [], InitialPass.outputs
    monkeypatch.setattr(InitialPass, "outputs", lambda self, x: samples.extend(x.tolist()) or outputs(self, x))
    return samples


def test_trials_share_the_reference_and_a_resume_has_the_same_bits(scored):
    set_up()
    settings = LORA | SMALL | {"shuffle_data": True, "checkpoints_dir": "saved", "checkpoint_period": 2}
    first = finished(settings)
    assert len(scored) == len(set(scored)) == 2 * 16  # and not the pairs that it never reads
    other = finished(settings | {"loss_args.beta": 0.4, "num_updates": 6})
    assert sorted(scored) == list(range(48))
    assert (other.inputs.artifacts, other.inputs.verdict) == (first.inputs.artifacts, first.inputs.verdict)
    assert metrics(other, "loss")[0] == pytest.approx(math.log(2), abs=1e-6)
    assert metrics(other, "grad_norm")[0] == pytest.approx(4 * metrics(first, "grad_norm")[0], rel=1e-4)

    resumed = project.crash_at(prepared(settings | {"output_dir": "again", "checkpoints_dir": "again/saved"}), 4)
    for file in Path("again/reference").glob("*/0.json"):  # they must come from the initial weights again
        stored = json.loads(file.read_text())
        file.write_text(json.dumps(stored | {"float32": stored["float32"][::-1]}))
    train(resumed)
    assert project.same_bits(final_weights(resumed), final_weights(first))


@pytest.mark.parametrize("settings", [LORA | {"use_bfloat16": True, "executor": "torch"}, {"loss_scale": 256}])
def test_in_mixed_precision_the_reference_has_the_same_rounding(settings):
    set_up()
    exact = finished({key: x for key, x in settings.items() if key == "lora"} | SMALL)
    narrow = finished(settings | SMALL | {"use_mixed_precision": True})
    assert metrics(narrow, "loss")[0] == pytest.approx(math.log(2), abs=1e-3)
    np.testing.assert_allclose(metrics(narrow, "loss"), metrics(exact, "loss"), rtol=0.05)


def test_held_out_pairs_are_compared_with_a_reference_whose_frozen_weights_are_rounded_alike():
    set_up()
    unchanged = LORA | SMALL | {"lr_params.initial_lr": 0, "num_updates": 1, "evaluation_period": 1}
    trial = finished(unchanged | {"use_mixed_precision": True, "use_bfloat16": True, "executor": "torch"})
    for figures in (*project.table(trial.folder / "evaluations.csv"), record(trial, "evaluation.json")):
        assert float(figures["reward_margin"]) == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize(("settings", "runs"), [(LORA, 1), ({}, 2)])
def test_the_logits_never_exist_in_full(settings, runs):
    set_up()
    build_artifacts(trial := exported(BASE, settings))
    targets = Targets(trial.inputs.artifacts, load_program(trial.inputs.artifacts))
    for target, kernel in [("native", "ChunkedCrossEntropy"), ("torch", "DenseCrossEntropy")]:
        operators = [node.op_type for node in targets.training(target, 0, True).graph.node]
        assert (operators.count(kernel), "LogSoftmax" in operators) == (runs, False)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"loss_args.bta": 1}, "is no argument of `loss: dpo`. Did you mean .beta"),
        ({"loss_args.beta": 0}, "must be a number above 0"),
        ({"loss": "cross_entropy", "loss_args.beta": 1}, "has no effect with `loss: cross_entropy`"),
        ({"lora.dropout": 0.1}, "lora.dropout.*trains without dropout"),
        ({"data.pack": True}, "data.pack.*`loss: dpo`"),
        ({"sweep": {"grid": {"loss_args.beta": [0.1, 0.2]}, "metric": "reward_margin"}}, "grows with `loss_args.beta`"),
        ({"batch_size": None, "data_parallel_size": 3}, "The default `global_batch_size: 8` must be a multiple"),
        ({"loss": "pairwise"}, "does not go with `model.task: causal_lm`"),
        ({"loss": "ipo", "sweep.grid": {"loss_args.beta": [0.1, 0.2]}}, "cannot be compared.*ranked_right"),
    ],
)
def test_mistakes_in_the_config(mistake, message):
    set_up()
    with pytest.raises(UserError, match=message):
        plan_sweep(project.keys.overridden(BASE, mistake))


def test_the_usual_beta_gives_no_new_name():
    set_up()
    names = [project.trial_of(each, BASE).name for each in ({}, {"loss_args.beta": "0.1"}, {"loss_args.beta": 1})]
    assert names[0] == names[1] != names[2] == project.trial_of({"loss_args.beta": 1.0}, BASE).name
