"""Files of texts as people save them: their encodings, separators and letter case, and their missing values."""

import csv
import io
import json
import math
import random
from pathlib import Path

import openpyxl
import pandas as pd
import pytest

from ortsweep.errors import UserError
from ortsweep.jobs.convert import convert
from ortsweep.store.description import read_description
from support.chats import chat_config, save_chat_tokenizer, template_of
from support.pretrained import everything_in
from support.project import trial_of
from support.text_tasks import tiny_example

pytestmark = pytest.mark.usefixtures("workdir")

PAIRS = [("Is Ada in Málaga?", "No, in Zürich; for 5 €."), ('Say "Oslo"', "None")]
TAGGED = [[("Ada", "B-PER"), ("flies", "O"), (",", "O"), ("Málaga", "B-LOC")], [("Oslo", "B-LOC"), (";", "O")]]
COLUMNS = {"chat": ["prompt", "completion"], "alpaca": ["instruction", "output"], "seq2seq_lm": ["source", "target"]}


def converter(task):
    if is_chat := task in ("chat", "alpaca"):
        save_chat_tokenizer("chatty", template_of("chatml"))
        Path("chatty/config.json").write_text('{"model_type": "llama"}')
        Path("chatty/model.safetensors").touch()
    base = chat_config() if is_chat else tiny_example(task) | {"sweep": {}}

    def samples(name, **data):
        convert(trial := trial_of(base=base | {"data": {"train": name, "test_fraction": 0, "context": 96} | data}))
        found = {key: each.tolist() for key, each in everything_in(trial.inputs.data.train).items()}
        return found, read_description(trial.inputs.data.converted).get("classes")

    return samples


def save(task, name, encoding="utf-8", line_end="\n", separator="\t", case=str.lower, pairs=PAIRS):
    if task == "token_classification":
        rows = [[case("token"), case("tag")], *(row for sentence in TAGGED for row in (*sentence, ()))]
    else:
        rows = [list(map(case, COLUMNS[task])), *pairs]
    if task == "alpaca":
        rows = [[*row, given] for row, given in zip(rows, [case("input"), "Señor; 1,5", "", "", ""], strict=False)]
    text = io.StringIO()
    if name.endswith(".jsonl"):
        text.writelines(json.dumps(dict(zip(rows[0], x, strict=True)), ensure_ascii=False) + "\n" for x in rows[1:])
    else:
        csv.writer(text, delimiter=separator, lineterminator="\n").writerows(rows)
    Path(name).write_text(text.getvalue(), encoding, newline=line_end)
    return name


@pytest.mark.parametrize("task", [*COLUMNS, "token_classification"])
def test_the_samples_do_not_depend_on_how_the_file_was_saved(task):
    samples, draw = converter(task), random.Random(task).choice
    endings = [".csv", ".csv", ".jsonl"] if task in COLUMNS else [".conll"]
    clean = samples(save(task, f"clean{endings[-1]}"))
    assert len(clean[0]["labels"]) == 2
    for encoding in ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252", "mac-roman"]:
        how = encoding, draw(["\n", "\r\n", "\r"]), draw(",;\t|"), draw([str.upper, str.title])
        stated = {"encoding": encoding} if encoding == "mac-roman" else {}
        assert samples(save(task, encoding + draw(endings), *how), **stated) == clean, how


@pytest.mark.parametrize("task", ["chat", "seq2seq_lm"])
def test_a_gap_is_never_learnt_as_text(task):
    samples, book = converter(task), openpyxl.Workbook()
    clean = samples(save(task, "clean.jsonl"))
    save(task, "a.jsonl", pairs=[*PAIRS, ("a", math.nan)])
    save(task, "a.csv", pairs=[*PAIRS, ("a", "#N/A")])
    pd.DataFrame([*PAIRS, ("a", math.nan)], columns=COLUMNS[task]).to_parquet("a.parquet")
    for row in [COLUMNS[task], *PAIRS, ("a", "#N/A"), ("b", "#REF!")]:
        book.active.append(row)
    book.save("a.xlsx")
    for name in ("a.jsonl", "a.csv", "a.parquet", "a.xlsx"):
        with pytest.raises(UserError, match=rf"{name}, \w+ [34], column '{COLUMNS[task][1]}': the value is missing"):
            samples(name)
        assert samples(name, missing="drop") == clean


def test_nan_is_a_gap_in_a_message_too():
    samples = converter("chat")
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": math.nan}]
    Path("a.jsonl").write_text(json.dumps({"messages": turns}))
    with pytest.raises(UserError, match="message 2 has no content"):
        samples("a.jsonl")


@pytest.mark.parametrize("task", ["seq2seq_lm", "token_classification"])
def test_a_tokenizers_saved_truncation_side_changes_nothing(task):
    samples, name = converter(task), save(task, "a.csv" if task in COLUMNS else "a.conll")
    usual, config = samples(name, context=4), Path("tiny/tokenizer_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"truncation_side": "left"}))
    assert samples(name, context=4) == usual


def test_an_unknown_encoding_is_refused_and_a_spelling_renames_no_trial():
    converter("chat")
    Path("chats.jsonl").touch()
    names = {trial_of(base=chat_config(encoding=each)).paths.name for each in ("Windows-1251", "cp1251")}
    assert len(names) == 1 and trial_of(base=chat_config()).paths.name not in names
    with pytest.raises(UserError, match=r"data\.encoding: ansi.*the name of an encoding"):
        trial_of(base=chat_config(encoding="ansi"))
