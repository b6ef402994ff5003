"""`data.context: auto`, which a Hugging Face model gets by default."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers

from ortsweep.config.tasks import TASKS
from ortsweep.data.readers import tokenized
from ortsweep.evaluation.predict import predict
from ortsweep.jobs.convert import convert
from ortsweep.store import products
from ortsweep.store.description import read_description
from ortsweep.sweep.trial import Trial
from support import chats, preferences
from support.pretrained import CONFIGS, save_model, save_tokenizer, trained, write_table
from support.project import load_into, table, trial_of, weights_in

pytestmark = pytest.mark.usefixtures("workdir")

LENGTHS = [3, 20, 1, 37, 9, 14, 2, 30, 5, 11]  # in words, each of which is a token


def text(words):
    return " ".join("abcdefgh"[(number * number + words) % 8] for number in range(words))


def config_only(kind="bert", **settings):
    """Its tokenizer names a maximum that is not the model's, as those of sentence-transformers do."""
    transformers.AutoConfig.for_model(kind, **settings).save_pretrained(kind)
    save_tokenizer(kind, like_bert=kind not in ("llama", "t5"))
    transformers.PreTrainedTokenizerFast.from_pretrained(kind, mask_token="é", model_max_length=10).save_pretrained(
        kind
    )
    return kind


def labelled(lengths=LENGTHS, path="a.csv"):
    return write_table(path, [(text(each), "xy"[number % 2]) for number, each in enumerate(lengths)])


def documents(lengths=LENGTHS):
    return write_table(rows=[(text(each),) for each in lengths], header=["text"])


def tagged():
    return chats.write_rows({"tokens": text(each).split(), "tags": ["B-A"] * each} for each in LENGTHS)


def pairs():
    return write_table(rows=[(text(each), text(each // 3 + 1)) for each in LENGTHS], header=["source", "target"])


def text_file(words):
    Path("a.txt").write_text(text(words))
    return "a.txt"


def converted(model, task, train, changes=None):
    """As the workflow converts: from the shared settings alone."""
    trial = trial_of(changes, {"model": {"huggingface": model, "task": task}, "data": {"train": train}})
    convert(Trial.from_shared_settings(trial.shared_settings("data")), threads=2)
    assert products.shards(trial).fault() is None
    return trial.inputs.data.converted, read_description(trial.inputs.data.converted)


def shards_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.glob("*/*.pb")}


@pytest.mark.parametrize(
    ("kind", "task", "write", "changes", "expected"),
    [
        ("bert", "sequence_classification", labelled, {}, {"context": 39}),
        ("bert", "sequence_classification", lambda: labelled([1] * 10), {}, {"context": 8}),
        ("bart", "sequence_classification", labelled, {}, {"context": 39}),
        ("bert", "token_classification", tagged, {}, {"context": 39}),
        ("bert", "masked_lm", documents, {"data.pack": False}, {"context": 39}),
        ("llama", "causal_lm", documents, {"data.pack": False}, {"context": 39}),
        ("t5", "seq2seq_lm", pairs, {}, {"context": 37, "target_context": 14}),
        ("t5", "seq2seq_lm", pairs, {"data.target_context": 5}, {"context": 37, "target_context": 5}),
        # Windows: as long as a document, from 64 to 1,024 tokens, and short enough to give 32 of them.
        ("llama", "causal_lm", lambda: documents([9] * 400), {}, {"context": 64}),
        ("llama", "causal_lm", lambda: documents([98] * 50), {}, {"context": 100}),
        ("llama", "causal_lm", lambda: text_file(40_000), {}, {"context": 1024}),
        ("llama", "causal_lm", lambda: text_file(3_200), {"data.test_fraction": 0}, {"context": 100}),
        ("llama", "causal_lm", lambda: text_file(30), {"data.test_fraction": 0}, {"context": 31}),
        ("llama", "causal_lm", lambda: text_file(3_200), {"data.stride": 200}, {"context": 200}),
        ("bert", "masked_lm", lambda: text_file(40_000), {}, {"context": 512}),
    ],
)
def test_the_samples_are_those_of_the_number_that_comes_out(kind, task, write, changes, expected):
    model, train = config_only(kind, **{"max_position_embeddings": 131_072} if kind == "llama" else {}), write()
    folder, description = converted(model, task, train, changes)
    assert {key: description[key] for key in expected} == expected
    given, by_hand = converted(model, task, train, changes | {f"data.{key}": x for key, x in expected.items()})
    assert given != folder and shards_in(given) == shards_in(folder)
    assert {key: x for key, x in description.items() if not key.endswith("_limit")} == by_hand


@pytest.mark.parametrize("pack", [False, True])
def test_no_conversation_is_truncated(pack):
    model = config_only("llama", max_position_embeddings=131_072)
    tokenizer = chats.save_chat_tokenizer(model, chats.template_of("chatml"))
    conversations = [chats.turns("Say " * 2 * each, "yes") for each in LENGTHS * 4]
    longest = max(len(tokenizer.apply_chat_template(each)["input_ids"]) for each in conversations)
    folder, description = converted(model, "causal_lm", chats.write_chats(conversations), {"data.pack": pack})
    assert description["context"] == longest > 64
    assert [each["truncated"] for each in description["rows"].values()] == [0, 0]
    assert (description["samples"]["train"] < 36) == pack
    given, _ = converted(model, "causal_lm", "chats.jsonl", {"data.pack": pack, "data.context": longest})
    assert shards_in(given) == shards_in(folder)


@pytest.mark.parametrize(
    ("task", "loss"), [("causal_lm", "dpo"), ("text-classification", "pairwise"), ("text-classification", None)]
)
def test_preferences_and_labelled_conversations_are_held_too(task, loss):
    tokenizer = chats.save_chat_tokenizer(model := config_only("llama"), chats.template_of("chatml"))
    pairs = preferences.rows_of("whole chats", 20)
    texts = [pair[name] for pair in pairs for name in ("chosen", "rejected")]
    rows = pairs if loss else [{"messages": each, "label": number % 2} for number, each in enumerate(texts)]
    folder, description = converted(model, task, chats.write_rows(rows), {"loss": loss})
    longest = max(len(tokenizer.apply_chat_template(each)["input_ids"]) for each in texts)
    assert description["context"] == longest
    given, _ = converted(model, task, "chats.jsonl", {"loss": loss, "data.context": longest})
    assert shards_in(given) == shards_in(folder)


def test_held_out_texts_count_and_each_is_tokenized_once(monkeypatch):
    texts, padded = [], tokenized.padded
    monkeypatch.setattr(tokenized, "padded", lambda chunk, *rest: texts.extend(chunk["labels"]) or padded(chunk, *rest))
    changes = {"data.test": labelled([50, 4], "b.csv")}
    _, description = converted(config_only(), "sequence_classification", labelled(), changes)
    assert description["shapes"]["input_ids"] == [52] and len(texts) == len(LENGTHS) + 2


@pytest.mark.parametrize("kind", ["bert", "roberta", "mpnet", "gpt2"])
def test_the_limit_is_the_longest_text_on_which_the_model_runs(kind, caplog):
    config_only(kind, **CONFIGS["bert"] | {"max_position_embeddings": 32})
    _, description = converted(kind, "sequence_classification", labelled())
    model, limit = (
        transformers.AutoModel.from_config(transformers.AutoConfig.from_pretrained(kind)),
        description["context"],
    )
    model(torch.full((1, limit), 5))
    with pytest.raises((IndexError, RuntimeError)):
        model(torch.full((1, limit + 1), 5))
    assert [each for each in caplog.messages if "truncated" in each] == [
        f"{1 + (limit < 32)} of the 10 texts in a.csv were truncated to the model's limit of {limit} tokens. "
        "The longest has 39 tokens."
    ]


def test_the_limit_follows_the_model_and_not_the_tokenizer():
    changes = {"data.tokenizer": config_only("bert", max_position_embeddings=12)}
    model = config_only("gpt2", n_positions=20)
    assert converted(model, "sequence_classification", labelled(), changes)[1]["context"] == 20
    changed = converted(model, "sequence_classification", "a.csv", changes | {"model.args.n_positions": 24})
    assert changed[1]["context"] == 24
    trial = trial_of(
        changes, {"model": {"huggingface": model, "task": "text-classification"}, "data": {"train": "a.csv"}}
    )
    config_only("gpt2", n_positions=30)
    assert "gpt2" in products.shards(trial).fault()


def test_a_task_may_bound_it(monkeypatch):
    monkeypatch.setitem(TASKS, "token_classification", replace(TASKS["token_classification"], usual_context=16))
    assert converted(config_only(), "token_classification", tagged())[1]["context"] == 16


def test_an_outlier_is_held_and_pointed_out(caplog):
    model = config_only("llama", max_position_embeddings=131_072)
    assert converted(model, "sequence_classification", labelled([*LENGTHS * 20, 5000]))[1]["context"] == 5000
    assert "becomes 5000, to hold the longest text in a.csv, although 99% have at most 37 tokens" in caplog.text


@pytest.mark.parametrize(
    ("kind", "task", "column"), [("bert", "sequence_classification", "probability_y"), ("gpt2", "causal_lm", None)]
)
def test_predictions_read_texts_that_are_longer_than_those_of_training(kind, task, column, caplog):
    head = transformers.AutoModelForSequenceClassification if column else transformers.AutoModelForCausalLM
    save_model(kind, head, max_position_embeddings=32)
    data = {"train": labelled([6, 2, 5, 7]) if column else documents([6, 2, 5, 7]), "test_fraction": 0}
    trial = trained({"model": {"huggingface": kind, "task": task}, "data": data | ({} if column else {"pack": False})})
    assert read_description(trial.folder)["context"] == 9
    new = [text(each) for each in (20, 3, 40, 12, 20, 7)]
    Path("new.txt").write_text("\n".join(new))
    predict(trial.folder, Path("new.txt"), Path("new.csv"))
    model = load_into(head.from_pretrained(kind), weights_in(trial.paths.weights))
    tokenizer = transformers.AutoTokenizer.from_pretrained(kind)
    for each, row in zip(new, table("new.csv"), strict=True):
        if column:
            logits = model(**tokenizer(each, truncation=True, max_length=32, return_tensors="pt")).logits
            assert float(row[column]) == pytest.approx(logits[0].softmax(0)[1].item(), abs=1e-5)
        else:
            logits = model(torch.tensor([[0, *tokenizer(each)["input_ids"]][-32:]])).logits
            assert float(row["probability_next"]) == pytest.approx(logits[0, -1].softmax(0).max().item(), abs=1e-5)
    assert ("new.txt: 1 texts were truncated to the most that the model takes." in caplog.messages) == bool(column)
