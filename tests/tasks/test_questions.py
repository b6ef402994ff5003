"""The files of question_answering, its windows and its metrics."""

import csv
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tokenizers
import transformers

from ortsweep.data.readers.question_windows import TOKEN_ENDS, Windowing
from ortsweep.data.readers.questions import Answer, Question
from ortsweep.errors import UserError
from ortsweep.jobs.convert import convert
from ortsweep.store.description import read_description
from ortsweep.sweep.expand import plan_sweep
from ortsweep.tasks.answer_spans import SpanAnswers
from support.pretrained import everything_in
from support.project import trial_of
from support.questions import made_up, tiny_config, write_lines
from support.text_tasks import save_tiny_model

pytestmark = pytest.mark.usefixtures("workdir")

CONTEXT = "Adam and Ada fly to Cape Town, as Ada's 7 do."
ROWS = [("Where?", ["Cape Town", "to Cape Town"], [20, 17]), ("Who?", ["Ada"], [9]), ("When?", [], [])]
HUB = [{"question": x, "context": CONTEXT, "answers": {"text": y, "answer_start": z}} for x, y, z in ROWS]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("model"))
        save_tiny_model("question_answering")
        return str(Path("tiny").resolve())


@pytest.fixture
def converted(model):
    def run(name, settings=None, **data):
        data = {"train": name, "test_fraction": 0, "context": 32} | data
        convert(trial := trial_of(settings, tiny_config(model) | {"data": data}))
        return trial.inputs.data

    return run


def marked(folder, model):
    """The tokens that each sample's labels mark."""
    samples, tokenizer = everything_in(folder), transformers.AutoTokenizer.from_pretrained(model)
    ends = [np.flatnonzero(each > 0)[[0, -1]] for each in samples["labels"]]
    return [(x, tokenizer.decode(ids[x : y + 1])) for ids, (x, y) in zip(samples["input_ids"], ends, strict=True)]


def write(name):
    listed = [[{"text": x, "answer_start": y} for x, y in zip(*row[1:], strict=True)] for row in ROWS]
    plain = [each | {"answers": (each["answers"]["text"] or [""])[0]} for each in HUB]
    if name == "squad.json":
        asked = [
            {"question": row[0], "answers": x, "is_impossible": not x} for row, x in zip(ROWS, listed, strict=True)
        ]
        articles = [{"title": "Trips", "paragraphs": [{"context": CONTEXT, "qas": asked}]}]
        Path(name).write_text(json.dumps({"version": "v2.0", "data": articles}, indent=2))
    elif name.endswith(".jsonl"):
        lists = [each | {"answers": x} for each, x in zip(HUB, listed, strict=True)]
        write_lines(name, {"hub": HUB, "list": lists, "plain": plain}[name[:-6]])
    elif name == "hub.parquet":
        pd.DataFrame(HUB).to_parquet(name)
    elif name == "numpy.csv":  # as datasets' `to_csv` writes it
        pd.read_parquet(write("hub.parquet")).to_csv(name, index=False)
    elif name == "flat.csv":
        pd.json_normalize(pd.read_parquet(write("hub.parquet")).to_dict("records")).to_csv(name, index=False)
    else:
        with Path(name).open("w", newline="") as stream:
            rows = [(CONTEXT, x, *(y or [""])[:1], *(z or [""])[:1]) for x, y, z in ROWS]
            csv.writer(stream, delimiter=";").writerows([("Passage", "Question", "Answer", "answer_start"), *rows])
    return name


@pytest.mark.parametrize(
    "name",
    ["hub.jsonl", "list.jsonl", "plain.jsonl", "squad.json", "hub.parquet", "numpy.csv", "flat.csv", "plain.csv"],
)
def test_each_form_gives_the_same_labels(name, converted, model, caplog):
    data = converted(write(name))
    assert marked(data.train, model) == [(18, "Cape Town"), (11, "Ada"), (0, "[CLS]")]
    assert read_description(data.converted)["has_unanswerable"]
    assert ("1 of the 3 questions have an empty answer" in caplog.text) == name.startswith("plain")
    assert "answer_start" not in caplog.text


@pytest.mark.parametrize("stride", [None, 5, 24])
def test_the_windows_are_those_of_the_tokenizer(stride, converted, model):
    row = HUB[0] | {"context": f"{CONTEXT} Oslo is not in Lima, and neither is New Delhi."}
    samples = everything_in(converted(write_lines("a.jsonl", [row]), context=24, stride=stride).train)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model).backend_tokenizer
    question, context = (tokenizer.encode(row[key], add_special_tokens=False) for key in ("question", "context"))
    room = 24 - 3 - len(question)
    context.truncate(room, stride=max(room - stride, 0) if stride else min(8, room // 2))
    first = row["answers"]["answer_start"][0]
    windows, last = [context, *context.overflowing], first + len(row["answers"]["text"][0]) - 1
    assert len(samples["labels"]) == len(windows) > 2
    for number, window in enumerate(windows):
        length, before = samples["attention_mask"][number].sum(), len(question) + 2
        assert samples["input_ids"][number, :length].tolist() == [2, *question.ids, 3, *window.ids, 3]
        assert samples["token_type_ids"][number, :length].tolist() == [0] * before + [1] * (len(window) + 1)
        places = [window.char_to_token(each) for each in (first, last)]
        expected = {0} if None in places else {before + each for each in places}
        assert set(np.flatnonzero(samples["labels"][number] != -100)) == expected


def test_without_a_context_a_window_has_384_tokens(model):
    for repeats, samples, length in [(1, 1, 29), (20, 2, 384)]:
        data = {"train": write_lines(f"{repeats}.jsonl", [HUB[1] | {"context": CONTEXT * repeats}]), "test_fraction": 0}
        convert(trial := trial_of(base=tiny_config(model) | {"data": data}))
        assert everything_in(trial.inputs.data.train)["labels"].shape == (samples, length)


def test_no_window_of_a_held_out_question_trains(converted):
    rows = [each | {"question": f"{number} ?"} for number, each in enumerate(made_up(40))]
    data = converted(write_lines("a.jsonl", rows * 2), test_fraction=0.2, validation_fraction=0.1, context=24)
    parts = [everything_in(each)["input_ids"] for each in (data.train, data.validation, data.test)]
    asked = [{tuple(each[: each.tolist().index(3)]) for each in part} for part in parts]
    assert list(map(len, asked)) == [28, 4, 8]
    assert len(set.union(*asked)) == 40
    assert sum(map(len, parts)) > 160
    assert read_description(data.converted)["questions"] == {"train": 56, "validation": 8, "test": 16}


def test_bad_rows_are_counted(converted, model, caplog):
    def row(answer, start=None, question="Who?", context=CONTEXT):
        return {"question": question, "context": context, "answers": [{"text": answer, "answer_start": start}]}

    rows = [row("Ada", 32), row("cape  town"), row(7), row("Oslo", 3), row("Paris"), row("Ada", question="Who " * 30)]
    rows += [row("Ada " * 40, context="Ada " * 50), row("Ada", question=" ")]
    data = converted(
        write_lines("a.jsonl", rows), test=write_lines("b.jsonl", rows), test_fraction=None, missing="drop"
    )
    assert [text for _, text in marked(data.train, model)] == ["Ada", "Cape Town", "7"]
    assert marked(data.train, model)[0][0] > 15  # the nearer of the two
    assert read_description(data.converted)["questions"] == {"train": 3, "validation": 0, "test": 4}
    for report in [
        "1 of the 8 questions have an answer that is not at its `answer_start`.* a.jsonl, line 1.",
        "2 of the 8 questions have no answer that is in their context.* a.jsonl, line 4.",
        "1 of the 8 questions leave their context less than a quarter of `data.context: 32`.* a.jsonl, line 6.",
        "1 of the 8 questions have no answer that lies whole in a window.* a.jsonl, line 7.",
        "1 of the 8 questions lack a value",
    ]:
        assert re.search(f"a.jsonl: {report}", caplog.text)


@pytest.mark.parametrize(
    ("cells", "data", "message"),
    [
        ({"context": ""}, {}, "a.jsonl, line 1: the column 'context' is empty"),
        ({"context": ["a"]}, {}, "line 1: the column 'context' holds ['a']. Give a text"),
        ({"answers": {"value": "Ada"}}, {}, "Give each answer a 'text'"),
        ({"answers": {"text": "Ada", "answer_start": "x"}}, {}, "line 1: the answer starts at 'x'"),
        ({"answers": "Oslo"}, {}, "1 of the 1 questions have no answer that is in their context"),
        ({}, {"label": "reply"}, "has no column 'reply', which is `data.label`"),
        ({}, {"text": "question"}, "must name two columns"),
        ({}, {"context": 4}, "`data.context: 4` leaves no room"),
    ],
)
def test_a_mistake_is_named(cells, data, message, converted):
    with pytest.raises(UserError, match=re.escape(message)):
        converted(write_lines("a.jsonl", [HUB[0] | cells]), **data)


def test_the_task_has_its_own_loss_and_figures(converted):
    with pytest.raises(UserError, match=r"`loss: cross_entropy` does not go with .* Use span"):
        converted(write("hub.jsonl"), {"loss": "cross_entropy"})
    with pytest.raises(UserError, match=r"measured only with `model.task: seq2seq_lm` or `model.task: question_ans"):
        converted("hub.jsonl", {"model.task": "causal_lm", "sweep.metric": "exact_match"})


@pytest.mark.parametrize(
    ("found", "true", "match", "f1"),
    [
        ("The  Cape-Town!", ["capetown"], 1, 1),
        ("to Cape Town", ["Oslo", "Cape Town", "Town"], 0, 0.8),
        ("go go go", ["go go on on"], 0, 4 / 7),
        ("theme", ["me"], 0, 0),
        ("", [], 1, 1),
        ("Oslo", [], 0, 0),
        ("", ["the", "Oslo"], 0, 0),
    ],
)
def test_the_figures_are_squads(found, true, match, f1):
    assert SpanAnswers({}, None).figures([found], [true]) == {"exact_match": match, "answer_f1": pytest.approx(f1)}


@pytest.mark.parametrize("key", ["data.context", "data.stride"])
def test_losses_over_other_windows_rank_no_sweep(key, model):
    config, sweep = tiny_config(model) | {"data": {"train": write("hub.jsonl")}}, {"grid": {key: [24, 32]}}
    with pytest.raises(UserError, match=r"cannot be compared\. Set `sweep.metric` to exact_match or answer_f1"):
        plan_sweep(config | {"sweep": sweep})
    assert len(plan_sweep(config | {"sweep": sweep | {"metric": "answer_f1"}}).trials) == 2


def test_the_test_data_has_no_say_in_how_answers_are_chosen(converted):
    data = converted(write_lines("a.jsonl", HUB[:2]), test=write_lines("b.jsonl", HUB), test_fraction=None)
    assert not read_description(data.converted)["has_unanswerable"]


def test_an_answer_keeps_the_accent_that_the_tokenizer_strips(model):
    tokenizer, context = transformers.AutoTokenizer.from_pretrained(model), "Ada flies to Lima\u0301 today."
    tokenizer.backend_tokenizer.normalizer = tokenizers.normalizers.BertNormalizer(strip_accents=True, lowercase=False)
    question = Question("", "Where?", context, [Answer(context[13:18], 13, (13, 18))])
    ((window,),) = Windowing(tokenizer, 64, None).windows([question])
    assert window.tokens[TOKEN_ENDS][window.answer[1]] == 18
