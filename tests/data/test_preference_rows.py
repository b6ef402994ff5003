"""Rows of preferences, and labelled conversations, as people have them."""

import csv
import json
import logging
from pathlib import Path

import pandas as pd
import pytest
import torch
import transformers

from ortsweep.cli.sample import describe_sample
from ortsweep.data.shards.reader import Shards
from ortsweep.errors import UserError
from ortsweep.evaluation.predict import predict
from ortsweep.jobs.convert import convert
from ortsweep.store.description import read_description
from support import pretrained, project
from support.chats import save_chat_model, write_rows
from support.preferences import BASE, FORMS, REWARD, assistant, rows_of, user
from support.pretrained import everything_in

pytestmark = [pytest.mark.usefixtures("workdir"), pytest.mark.filterwarnings("ignore")]

ROW = "What is", "sun one", "cat"


@pytest.fixture(autouse=True)
def tokenizer(workdir):
    return transformers.AutoTokenizer.from_pretrained(save_chat_model())


def converted(rows, settings=None, path="pairs.jsonl"):
    if rows:
        write_rows(rows, path)
    data = {"data.train": path, "data.test": None, "data.test_fraction": 0}
    convert(trial := project.trial_of(data | (settings or {}), BASE))
    return trial


def counted_in(trial, tokenizer):
    """Each sample's text, and the part of it that the loss counts."""
    stored = everything_in(trial.inputs.data.train)
    rows = zip(stored["input_ids"], stored["attention_mask"], stored["labels"], strict=True)
    return [(tokenizer.decode(ids[mask > 0]), tokenizer.decode(labels[labels >= 0])) for ids, mask, labels in rows]


CHAT = FORMS["chats"](*ROW)


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        (CHAT, {}),
        ({name: CHAT["prompt"] + CHAT[name] for name in ("chosen", "rejected")}, {}),
        # As UltraFeedback has it: the prompt stands twice, and there are notes.
        ({"prompt": ROW[0], "score": 3} | {name: CHAT["prompt"] + CHAT[name] for name in ("chosen", "rejected")}, {}),
        (CHAT | {"prompt": ROW[0]}, {}),
        ({"Question": ROW[0], "Chosen": ROW[1], "Rejected": ROW[2], "system": ""}, {}),
        ({"ask": ROW[0], "chosen": ROW[1], "rejected": ROW[2]}, {"data.prompt": "ask", "data.chat_template": "own"}),
    ],
)
def test_the_spellings_of_a_conversation_give_the_same_samples(tokenizer, row, settings):
    expected = [
        (tokenizer.apply_chat_template([user(ROW[0]), assistant(x)], tokenize=False), f"{x}<|im_end|>\n")
        for x in ROW[1:]
    ]
    assert counted_in(converted([row], settings), tokenizer) == expected


@pytest.mark.parametrize("form", FORMS)
def test_tables_give_the_samples_of_json_lines(tokenizer, form):
    expected = counted_in(converted(rows := rows_of(form, 5)), tokenizer)
    pd.DataFrame(rows).to_parquet("pairs.parquet")
    pd.DataFrame(rows).map(lambda x: x if isinstance(x, str) else json.dumps(x)).to_csv("pairs.csv", index=False)
    for path in ("pairs.parquet", "pairs.csv"):
        assert counted_in(converted(None, path=path), tokenizer) == expected


@pytest.mark.parametrize(
    ("more", "texts"),
    [("\n", []), ('"a\nb", one, two\n', ["a\nb one", "a\nb two"]), ('a, " b, c", " d"\n', ["a b, c", "a d"])],
)
def test_an_answer_in_a_csv_file_keeps_its_space_whatever_the_other_lines_hold(tokenizer, more, texts):
    Path("pairs.csv").write_text(f"prompt,chosen,rejected\nHello, there, sun\n{more}")
    found = [text for text, _ in counted_in(converted(None, path="pairs.csv"), tokenizer)]
    assert found == [f"<s>{each}</s>" for each in ["Hello there", "Hello sun", *texts]]


def test_texts_go_through_no_template_and_the_tokenizer_keeps_its_own(tokenizer, caplog):
    trial = converted([{"prompt": "Hello", "chosen": " there", "rejected": " sun</s>"}])
    assert counted_in(trial, tokenizer) == [("<s>Hello there</s>", " there</s>"), ("<s>Hello sun</s>", " sun</s>")]
    stored = transformers.AutoTokenizer.from_pretrained(trial.inputs.data.converted / "tokenizer")
    assert stored.chat_template == tokenizer.chat_template and "`data.chat_template: own`" in caplog.text


def test_only_the_assistants_turns_after_the_shared_ones_count(tokenizer):
    start = [user("Hi"), assistant("ok"), user("What")]
    row = {"chosen": [*start, assistant("sun"), user("two"), assistant("a")], "rejected": [*start, assistant("cat")]}
    assert [x for _, x in counted_in(converted([row]), tokenizer)] == ["sun<|im_end|>a<|im_end|>\n", "cat<|im_end|>\n"]


@pytest.mark.parametrize("settings", [{}, REWARD])
def test_useless_pairs_are_counted_and_left_out(settings, caplog):
    long = " one" * 30
    rows = [("is", "a", "b"), ("is", "a", "a"), ("is", f"{long} a", f"{long} b"), (long, "a", "b"), ("is", long, "b")]
    with caplog.at_level(logging.WARNING):
        trial = converted([FORMS["texts"](*row) for row in rows], settings | {"data.context": 16})
    description, of_reward = read_description(trial.inputs.data.converted), bool(settings)
    counts = {"read": 5, "truncated": 3, "equal": 1, "cut_to_equal": 1 + of_reward, "without_answer": 1 - of_reward}
    assert (description["rows"]["train"], description["samples"]["train"]) == (counts, 2)
    assert "1 of the 5 training pairs in pairs.jsonl have two equal answers, and are left out." in caplog.text
    assert "differ only beyond `data.context: 16`" in caplog.text
    if not of_reward:
        (_, shown), _ = describe_sample(trial.inputs.data.converted, Shards(trial.inputs.data.train))
        assert shown.endswith("1 left without an answer. Equal answers leave out 2 more")


def test_the_split_keeps_pairs_whole(tokenizer):
    trial = converted([FORMS["texts"](str(number), "sun", "cat") for number in range(20)], {"data.test_fraction": 0.25})
    stored = everything_in(trial.inputs.data.test)
    texts = [tokenizer.decode(ids, skip_special_tokens=True).split() for ids in stored["input_ids"]]
    assert [answer for _, answer in texts] == ["sun", "cat"] * 5
    assert [prompt for prompt, _ in texts[::2]] == [prompt for prompt, _ in texts[1::2]]


TEXTS = FORMS["texts"](*ROW)


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        ([{"prompt": "a", "chosen": "b"}], {}, "line 1 has no column 'rejected'"),
        ([TEXTS, TEXTS | {"rejected": None}], {}, "line 2, column 'rejected': the value is missing"),
        ([TEXTS, CHAT], {}, "line 2, column 'prompt' holds messages, and earlier rows texts"),
        (
            [{name: CHAT[name] for name in ("chosen", "rejected")}],
            {},
            "line 1 has no prompt before the answer in 'chosen'",
        ),
        ([TEXTS], {"data.prompt": "promt"}, "no column for `data.prompt: promt`"),
        ([TEXTS | {"rejected": TEXTS["chosen"]}], {}, "All of the 1 training pairs .* have two equal answers"),
        ([FORMS["whole texts"](*ROW)], {"data.chat_template": "own"}, "`data.chat_template` has no effect"),
        ([TEXTS], {"loss": "cross_entropy"}, "holds preferences. Set `loss` to dpo"),
    ],
)
def test_bad_rows_are_named(rows, settings, message):
    with pytest.raises(UserError, match=message):
        converted(rows, settings)


CLASSIFIER = {"loss": "cross_entropy", "model.task": "sequence_classification"}
LABELLED = [([user("a b"), assistant("c")], "good"), ([user("d")], "bad"), ([user("e"), assistant("f g h")], "good")]


@pytest.mark.parametrize("path", ["rated.jsonl", "rated.parquet", "rated.csv"])
def test_a_classifier_reads_conversations_through_the_template(tokenizer, path):
    rows = [
        {"messages": turns, "label": label}
        for turns, label in [*LABELLED[:2], (None, "bad"), (LABELLED[0][0], None), LABELLED[2]]
    ]
    write_rows(rows, "rated.jsonl")
    pd.DataFrame(rows).to_parquet("rated.parquet")
    with Path("rated.csv").open("w", newline="") as stream:
        csv.writer(stream).writerows(
            [rows[0], *([x["messages"] and json.dumps(x["messages"]), x["label"]] for x in rows)]
        )
    with pytest.raises(UserError, match=r"(line|row) [34]"):
        converted(None, CLASSIFIER, path)
    stored = everything_in(converted(None, CLASSIFIER | {"data.missing": "drop"}, path).inputs.data.train)
    texts = [
        tokenizer.decode(ids[mask > 0]) for ids, mask in zip(stored["input_ids"], stored["attention_mask"], strict=True)
    ]
    assert texts == [tokenizer.apply_chat_template(turns, tokenize=False) for turns, _ in LABELLED]
    assert stored["labels"].tolist() == [1, 0, 1]


def test_an_encoder_learns_and_predicts_from_conversations_as_transformers_does():
    write_rows([{"talk": turns, "verdict": label} for turns, label in LABELLED], "rated.jsonl")
    data = {"data.train": "rated.jsonl", "data.context": 12, "data.messages": "talk", "data.label": "verdict"}
    trial = pretrained.trained(pretrained.config_of(pretrained.save_model("bert"), "sequence_classification"), data)
    predict(trial.folder, Path("rated.jsonl"), Path("predicted.csv"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(trial.folder / "tokenizer")
    model = transformers.AutoModelForSequenceClassification.from_pretrained("bert")
    project.load_into(model, project.final_weights(trial))
    for (turns, _), row in zip(LABELLED, project.table("predicted.csv"), strict=True):
        lines = "".join(f"{each['role']}: {each['content']}\n" for each in turns)
        with torch.no_grad():
            expected = model(**tokenizer(lines, return_tensors="pt")).logits.softmax(1)[0, 1].item()
        assert float(row["probability_good"]) == pytest.approx(expected, abs=1e-5)
