"""A tiny model for question answering, beside transformers: its losses, its figures and its predictions."""

import contextlib
import json
import re
from pathlib import Path

import numpy as np
import onnxruntime
import peft
import pytest
import torch
import transformers

from ortsweep.cli import main
from ortsweep.jobs.evaluate import evaluate
from ortsweep.jobs.guard import guard
from ortsweep.jobs.train import train
from ortsweep.report.summary import summarize
from ortsweep.sweep.expand import plan_sweep
from support import project
from support.layouts import layout
from support.pretrained import compiled, everything_in, save_model
from support.project import exported_weights, final_weights, load_into, metrics, record, relative_error, table
from support.questions import made_up, tiny_config, write_lines
from support.text_tasks import save_tiny_model

pytestmark = pytest.mark.slow

BEST, HEAD = Path("results/best"), transformers.AutoModelForQuestionAnswering
ROWS, CONTEXT = made_up(90), 40
HELD_OUT = ROWS[60:]
CONFIG = tiny_config("tiny") | {"data": {"train": "train.jsonl", "test": "test.jsonl", "context": CONTEXT}}
FIGURES = ("test_loss", "exact_match", "answer_f1")


def finished(overrides=None):
    trial = compiled(CONFIG, overrides)
    assert guard(trial, 1).runs_unpadded
    train(trial)
    evaluate(trial)
    return trial


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("questions")):
        save_tiny_model("question_answering")
        write_lines("train.jsonl", ROWS[:60])
        write_lines("test.jsonl", HELD_OUT)
        yield finished()


def in_transformers(trial, weights):
    return load_into(HEAD.from_config(transformers.AutoConfig.from_pretrained(trial.inputs.blueprint)), weights)


def loss_of(model, samples, rows):
    """transformers' own, on each window without its padding."""
    losses = []
    for row in rows:
        length, marks = samples["attention_mask"][row].sum(), np.flatnonzero(samples["labels"][row] > 0)
        inputs = {name: torch.tensor(samples[name][[row], :length]) for name in ("input_ids", "token_type_ids")}
        ends = {"start_positions": torch.tensor(marks[:1]), "end_positions": torch.tensor(marks[-1:])}
        losses.append(model(**inputs, **ends).loss)
    return torch.stack(losses).mean()


@torch.no_grad()
def answer_to(row, model):
    """Tries every span of every window. Returns the best one's text, start and probability."""
    tokenizer = transformers.AutoTokenizer.from_pretrained("tiny").backend_tokenizer
    question, context = (tokenizer.encode(row[key], add_special_tokens=False) for key in ("question", "context"))
    room = CONTEXT - 3 - len(question)
    context.truncate(room, stride=min(CONTEXT // 3, room // 2))
    spans, nulls, before = [], [], len(question) + 2
    for window in [context, *context.overflowing]:
        ids, types = [2, *question.ids, 3, *window.ids, 3], [0] * before + [1] * (len(window) + 1)
        result = model(input_ids=torch.tensor([ids]), token_type_ids=torch.tensor([types]))
        starts, ends = result.start_logits[0].tolist(), result.end_logits[0].tolist()
        total = (result.start_logits.logsumexp(1) + result.end_logits.logsumexp(1)).item()
        nulls.append((starts[0] + ends[0], "", "", total))
        for i, (first, _) in enumerate(window.offsets):
            for j, (_, end) in enumerate(window.offsets[i : i + 30], i):
                spans.append((starts[before + i] + ends[before + j], row["context"][first:end], str(first), total))
    score, text, first, total = max(max(spans), min(nulls))
    return text, first, np.exp(score - total)


def compared(found, true):
    """Exact match and F1, for these texts' few kinds of words."""
    found, true = ([x for x in re.sub(r"\.", "", each.lower()).split() if x != "the"] for each in (found, true))
    shared = sum(min(found.count(word), true.count(word)) for word in set(found))
    if not shared:
        return [float(found == true)] * 2
    precision, recall = shared / len(found), shared / len(true)
    return [float(found == true), 2 * precision * recall / (precision + recall)]


def test_twenty_updates_give_the_losses_of_transformers(alone):
    model, samples = in_transformers(alone, exported_weights(alone)), everything_in(alone.inputs.data.train)
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.02, eps=1e-4), []
    for update in range(20):
        loss = loss_of(model, samples, (8 * update + np.arange(8)) % len(samples["labels"]))
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        losses.append(loss.item())
    np.testing.assert_allclose(metrics(alone, "loss"), losses, rtol=1e-4)


def test_the_figures_and_predictions_are_those_of_trying_every_span(alone):
    summarize(plan_sweep(alone.config))
    model, samples = HEAD.from_pretrained(BEST / "huggingface"), everything_in(alone.inputs.data.test)
    texts, starts, scores = zip(*(answer_to(row, model) for row in HELD_OUT), strict=True)
    true = [row["answers"]["text"] for row in HELD_OUT]
    each = [np.max([compared(x, one) for one in y or [""]], 0) for x, y in zip(texts, true, strict=True)]
    expected = [loss_of(model, samples, range(len(samples["labels"]))).item(), *np.mean(each, 0)]
    assert len(samples["labels"]) > len(HELD_OUT) + 5
    assert "" in texts
    assert 0 < expected[1] < expected[2] < 1
    assert [record(alone, "evaluation.json")[name] for name in FIGURES] == pytest.approx(expected, rel=1e-5)

    write_lines("new.jsonl", [*HELD_OUT, {"id": "none", "question": "Who?", "context": ""}])
    assert main(["predict", str(BEST), "new.jsonl", "--output", "out.csv"]) == 0
    *rows, last = table("out.csv")
    assert last == {"answer": "", "start": "", "end": "", "score": "", "id": "none"}
    assert [(x["answer"], x["start"]) for x in rows] == list(zip(texts, starts, strict=True))
    assert [float(x["score"]) for x in rows] == pytest.approx(scores, rel=1e-4)
    assert [int(x["end"]) - int(x["start"]) if x["end"] else 0 for x in rows] == list(map(len, texts))

    Path("own.py").write_text("import json\ndef keep(*x):\n    json.dump(x, open('seen.json', 'w'))\n    return 7")
    (measured := project.trial_of({"metrics": {"kept": "own.py:keep"}}, CONFIG)).freeze()
    evaluate(measured)
    assert record(measured, "evaluation.json")["kept"] == 7
    assert json.loads(Path("seen.json").read_text()) == [list(texts), true]


def test_the_onnx_file_has_the_outputs_of_transformers(alone):
    samples = everything_in(alone.inputs.data.test)
    inputs = {name: samples[name][:3, :33] for name in ("input_ids", "attention_mask", "token_type_ids")}
    session = onnxruntime.InferenceSession(alone.paths.weights)
    assert [each.name for each in session.get_outputs()] == ["output", "start_logits", "end_logits"]
    both, starts, ends = session.run(None, inputs)
    result = in_transformers(alone, final_weights(alone))(**{name: torch.tensor(x) for name, x in inputs.items()})
    np.testing.assert_allclose([starts, ends], torch.stack(result[:2]).detach(), atol=1e-4)
    np.testing.assert_array_equal(both, np.dstack([starts, ends]))


def test_eight_ranks_give_the_weights_and_figures_of_one(alone):
    trial = finished({"global_batch_size": 8, "batch_size": 2} | layout(dp=2, tp=2, pp=2))
    np.testing.assert_allclose(metrics(trial, "loss"), metrics(alone, "loss"), rtol=1e-4)
    found, expected = final_weights(trial), final_weights(alone)
    blind = ("key.bias", "qa_outputs.bias", "1.output.LayerNorm.bias")  # their true gradient is zero, as they are
    for name in (name for name in expected if not name.endswith(blind) and expected[name].dtype.kind == "f"):
        assert relative_error(found[name], expected[name]) < 1e-4, name
    figures = [[record(each, "evaluation.json")[name] for name in FIGURES] for each in (trial, alone)]
    assert figures[0] == pytest.approx(figures[1], rel=1e-4)


def test_lora_trains_in_torch_and_peft_loads_its_adapter(alone):
    trial = finished({"lora": {"rank": 2}, "executor": "torch"})
    assert metrics(trial, "loss")[0] == pytest.approx(metrics(alone, "loss")[0], rel=1e-4)
    summarize(plan_sweep(trial.config))
    adapted = peft.PeftModel.from_pretrained(HEAD.from_pretrained("tiny"), BEST / "adapter")
    samples, test_loss = everything_in(trial.inputs.data.test), record(trial, "evaluation.json")["test_loss"]
    for model in (HEAD.from_pretrained(BEST / "huggingface"), adapted):
        assert loss_of(model, samples, range(len(samples["labels"]))).item() == pytest.approx(test_loss, rel=1e-4)


def test_bfloat16_passes_the_guard_although_two_gradients_are_all_rounding(alone):
    trial = finished({"use_mixed_precision": True, "use_bfloat16": True, "executor": "torch", "num_updates": 3})
    np.testing.assert_allclose(metrics(trial, "loss"), metrics(alone, "loss")[:3], rtol=1e-2)


def test_training_resumes_to_the_same_bits(alone):
    expected = final_weights(alone)
    alone.folder.rename("uninterrupted")
    (trial := project.trial_of({"checkpoints_dir": "saved", "checkpoint_period": 7}, CONFIG)).freeze()
    train(project.crash_at(trial, 10))
    assert project.same_bits(final_weights(trial), expected)


def stock_model():
    return HEAD.from_pretrained("bert", attention_probs_dropout_prob=0.0, hidden_dropout_prob=0.0)


def test_a_factory_trains_the_stock_model_by_its_own_loss(workdir):
    """That loss leaves out a position beyond the text by `ignore_index`, which it sets to the text's length."""
    save_model("bert", HEAD)
    tokens, starts = np.random.default_rng(0).integers(2, 15, (8, 6)), np.array([1, 2, 9, 0, 3, 6, 5, 4])
    samples = project.write_shards("train", input_ids=tokens, start_positions=starts, end_positions=starts + 1)
    config = {"model": {"factory": f"{__file__}:stock_model"}, "train_data_dir": "train", "loss": "model"}
    trial = project.prepare(base=config | {"batch_size": 8, "num_updates": 1})
    assert guard(trial).largest_error < 1e-3
    train(trial)
    expected = stock_model()(**{name: torch.tensor(x) for name, x in samples.items()}).loss.item()
    assert metrics(trial, "loss") == pytest.approx([expected], rel=1e-5)
