"""Each task's example, at a tiny size, beside transformers: its losses, its figures and its predictions."""

import contextlib
import json
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers

from ortsweep.cli import main
from ortsweep.compiler.targets.building import build
from ortsweep.compiler.targets.wanted import Wanted
from ortsweep.ir.dims import COUNTED, symbol
from ortsweep.ir.facts import declared_facts
from ortsweep.jobs.evaluate import evaluate
from ortsweep.jobs.guard import guard
from ortsweep.jobs.train import train
from ortsweep.report.summary import summarize
from ortsweep.store.description import read_description
from ortsweep.sweep.expand import plan_sweep
from ortsweep.tasks import task_named
from support import project
from support.layouts import layout
from support.pretrained import compiled, everything_in
from support.project import exported_weights, final_weights, load_into, metrics, record, table
from support.text_tasks import class_of, tiny_example

pytestmark = pytest.mark.slow

BEST = Path("results/best")


def finished(config, overrides=None):
    trial = compiled(config, overrides)
    if overrides is None:
        guard(trial, 1)
    train(trial)
    evaluate(trial)
    return trial


@pytest.fixture(scope="module", params=["masked_lm", "token_classification", "seq2seq_lm"])
def example(request, tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp(request.param)):
        config = tiny_example(request.param)
        yield config, finished(config)


def in_transformers(trial, weights):
    config = transformers.AutoConfig.from_pretrained(trial.inputs.blueprint)
    return load_into(class_of(trial.settings.model.task).from_config(config), weights)


def as_arguments(samples):
    """Transformers makes the decoder's inputs itself."""
    return {name: torch.tensor(x) for name, x in samples.items() if name != "decoder_input_ids"}


def test_twenty_updates_give_the_losses_of_transformers(example):
    _, trial = example
    model, samples = in_transformers(trial, exported_weights(trial)), everything_in(trial.inputs.data.train)
    transform = task_named(trial.settings.model.task).transform(read_description(trial.inputs.data.converted), 0)
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.01), []
    for update in range(1, 21):

        def read(positions, first=4 * (update - 1)):
            return {name: x[(first + positions) % len(x)] for name, x in samples.items()}

        loss = model(**as_arguments(transform(read, update, np.arange(4)) if transform else read(np.arange(4)))).loss
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        losses.append(loss.item())
    np.testing.assert_allclose(metrics(trial, "loss"), losses, rtol=1e-4)


def test_the_figures_are_those_of_all_logits(example):
    _, trial = example
    samples, figures = as_arguments(everything_in(trial.inputs.data.test)), record(trial, "evaluation.json")
    result, counts = in_transformers(trial, final_weights(trial)).eval()(**samples), samples["labels"] != -100
    predicted = result.logits.argmax(-1)
    assert figures["test_loss"] == pytest.approx(result.loss.item(), rel=1e-4)
    assert figures["accuracy"] == pytest.approx((predicted == samples["labels"])[counts].double().mean().item())
    if score := task_named(trial.settings.model.task).score(read_description(trial.inputs.data.converted)):
        score.add(sums := np.zeros(score.size), predicted.numpy(), samples["labels"].numpy(), 1)
        assert score.figures(sums).items() <= figures.items()


def test_predict_agrees_with_transformers(example):
    _, trial = example
    summarize(plan_sweep(trial.config))
    task, folder = trial.settings.model.task, str(BEST / "huggingface")
    texts = ["Ada Okafor flies to [MASK] on Monday .", "Is there a [MASK] in Cape Town ?"]
    texts = texts if task == "masked_lm" else [each.replace("[MASK]", "Oslo") for each in texts]
    Path("new.txt").write_text("\n".join(texts))
    assert main(["predict", str(BEST), "new.txt", "--output", "out.csv"]) == 0
    rows = table("out.csv")
    if task == "masked_lm":
        expected = [each[0] for each in transformers.pipeline("fill-mask", folder)(texts)]
        assert [(x["token"], x["filled"]) for x in rows] == [(x["token_str"], x["sequence"]) for x in expected]
        assert [float(x["probability_token"]) for x in rows] == pytest.approx([x["score"] for x in expected], rel=1e-4)
    elif task == "token_classification":
        tokens = transformers.pipeline("token-classification", folder, ignore_labels=[])(texts)
        expected = [x for each in tokens for x in each if not x["word"].startswith("##")]
        assert [x["word"] for x in rows] == " ".join(texts).split()
        assert [x["tag"] for x in rows] == [x["entity"] for x in expected]
        assert [float(x["probability_tag"]) for x in rows] == pytest.approx([x["score"] for x in expected], rel=1e-4)
    else:
        model, tokenizer = class_of(task).from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)
        given = [tokenizer(each, return_tensors="pt", truncation=True, max_length=16) for each in texts]
        written = [model.generate(each["input_ids"], max_new_tokens=8)[0] for each in given]
        assert [x["iso"].lstrip("'") for x in rows] == [tokenizer.decode(x, skip_special_tokens=True) for x in written]


def test_predict_takes_other_files_and_names_mistakes(example, capsys):
    _, trial = example
    summarize(plan_sweep(trial.config))
    task, words = trial.settings.model.task, ["Ada", "Okafor", "flies", "\u200b"] * 12

    def predicted(name, content, *options):
        Path(name).write_text(content)
        capsys.readouterr()
        failed = main(["predict", str(BEST), name, "--output", "out.csv", *options])
        return capsys.readouterr().err if failed else table("out.csv")

    if task == "masked_lm":
        (row,) = predicted("new.csv", "id,text\n7,[MASK] flies to [MASK]")
        assert (row["id"], len(row["token"].split(" | ")), "[MASK]" in row["filled"]) == ("7", 2, False)
        assert "'Ada flies' has no [MASK]" in predicted("new.txt", "Ada flies")
    elif task == "token_classification":
        rows = predicted("new.jsonl", json.dumps({"id": 7, "tokens": words}))  # longer than `data.context`
        assert [(x["id"], x["word"], bool(x["tag"])) for x in rows] == [("7", word, True) for word in words]
        rows = predicted("new.txt", "Ada B-PER\nflies O\n\nOslo B-LOC\n")
        assert [(x["sentence"], x["word"]) for x in rows] == [("1", "Ada"), ("1", "flies"), ("2", "Oslo")]
        rows = predicted("new.txt", "Tag Word\nB-PER Ada\nO flies\n")
        assert [x["word"] for x in rows] == ["Ada", "flies"]
        rows = predicted("new.txt", "Ada flies to Cafe\u0301 . " * 40)
        assert [x["word"] for x in rows if x["tag"]] == ["Ada", "flies", "to", "Café", "."] * 40
    else:
        assert [list(x) for x in predicted("new.csv", "id,written\n7,3 May 2001")] == [["iso", "id"]]
    assert "--max-new-tokens" in predicted("new.txt", "[MASK]", "--max-new-tokens", "0")


def test_a_metric_gets_the_generated_texts(example):
    config, trial = example
    if trial.settings.model.task != "seq2seq_lm":
        pytest.skip("it writes no texts")
    Path("own.py").write_text("import json\ndef keep(*x):\n    json.dump(x, open('seen.json', 'w'))\n    return 7")
    (measured := project.trial_of({"metrics": {"kept": "own.py:keep"}}, config)).freeze()
    evaluate(measured)
    assert record(measured, "evaluation.json")["kept"] == 7
    samples, tokenizer = everything_in(trial.inputs.data.test), transformers.AutoTokenizer.from_pretrained("tiny")
    sources = {name: torch.tensor(samples[name]) for name in ("input_ids", "attention_mask")}
    written = in_transformers(trial, final_weights(trial)).eval().generate(**sources, max_new_tokens=8)
    expected = [tokenizer.batch_decode(x, skip_special_tokens=True) for x in (written, samples["labels"].clip(0))]
    assert json.loads(Path("seen.json").read_text()) == expected


def test_a_layout_gives_the_same_losses_and_figures(example):
    config, alone = example
    is_masked = alone.settings.model.task == "masked_lm"
    trial = finished(
        config, {"global_batch_size": 4, "batch_size": 1} | layout(dp=2, **{"pp" if is_masked else "tp": 2})
    )
    np.testing.assert_allclose(metrics(trial, "loss"), metrics(alone, "loss"), rtol=1e-4)
    found, expected = (record(each, "evaluation.json") for each in (trial, alone))
    for name in expected.keys() & {"test_loss", "accuracy", "entity_f1", "exact_match"}:
        assert found[name] == pytest.approx(expected[name], rel=1e-4)


def test_lora_trains_in_torch_and_peft_loads_its_adapter(example):
    config, alone = example
    trial = finished(config, {"lora": {"rank": 2}, "executor": "torch"})
    assert metrics(trial, "loss")[0] == pytest.approx(metrics(alone, "loss")[0], rel=1e-4)
    summarize(plan_sweep(trial.config))
    merged = class_of(trial.settings.model.task).from_pretrained(BEST / "huggingface")
    base = type(merged).from_pretrained("tiny", config=merged.config)
    samples = as_arguments(everything_in(trial.inputs.data.test))
    before, test_loss = base(**samples).loss.item(), record(trial, "evaluation.json")["test_loss"]
    assert test_loss < before
    for model in (merged, peft.PeftModel.from_pretrained(base, BEST / "adapter")):
        assert model(**samples).loss.item() == pytest.approx(test_loss, rel=1e-4)


def test_training_resumes_to_the_same_bits(example):
    config, whole = example
    expected = final_weights(whole)
    whole.folder.rename("uninterrupted")
    trial = project.trial_of({"checkpoints_dir": "saved", "checkpoint_period": 7}, config)
    trial.freeze()
    train(project.crash_at(trial, 10))
    assert project.same_bits(final_weights(trial), expected)


def test_the_output_layer_has_rows_only_for_labels_that_count(example, monkeypatch):
    monkeypatch.setattr("ortsweep.compiler.fusions.cross_entropy.pattern.FEWEST_CLASSES", 2)
    graph = build(example[1].inputs.artifacts / "graphs", Wanted("train", "torch", 0))
    (loss,) = (node for node in graph.graph.node if node.op_type == "DenseCrossEntropy")
    assert declared_facts(graph)[loss.input[0]].shape[0] == symbol(COUNTED)
