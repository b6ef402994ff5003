"""Tables of anchors, positives and negatives, in the forms that people have them."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ortsweep.errors import UserError
from ortsweep.jobs.convert import convert
from ortsweep.store.description import read_description
from support.pretrained import BASE, WORDS, everything_in, save_tokenizer
from support.project import trial_of

pytestmark = pytest.mark.usefixtures("workdir")

TRIPLETS = [["a b", "c", "d e"], ["f", "g h", "a"]]


def write(rows, path="a.jsonl"):
    if path.endswith(".jsonl"):
        Path(path).write_text("\n".join(map(json.dumps, rows)))
    else:
        method = {".csv": "to_csv", ".parquet": "to_parquet", ".xlsx": "to_excel"}[Path(path).suffix]
        getattr(pd.DataFrame(rows), method)(path, index=False)
    return path


def groups_in(train, part="train", **data):
    """Returns each group's texts, without the fillers."""
    model = {"huggingface": save_tokenizer("model"), "task": "embedding", "fresh_weights": True}
    Path("model/config.json").write_text('{"model_type": "bert"}')
    convert(trial := trial_of(base=BASE | {"model": model, "data": {"train": train, "context": 4} | data}))
    samples, together = everything_in(getattr(trial.inputs.data, part)), read_description(trial.inputs.data.converted)
    rows = zip(samples["input_ids"], samples["attention_mask"], samples["is_text"], strict=True)
    texts = [" ".join(WORDS[x] for x in ids[mask > 0]) if is_text else None for ids, mask, is_text in rows]
    return [list(filter(None, group)) for group in zip(*[iter(texts)] * together["together"], strict=True)]


def all_groups_in(rows, path="a.jsonl", **data):
    return groups_in(write(rows, path), test_fraction=0, **data)


@pytest.mark.parametrize(
    ("row_of", "path", "text"),
    [
        (lambda a, p, n: {"id": 1, "Negative 1": n, "Positive": p, "Anchor": a}, "a.csv", []),
        (lambda a, p, n: {"question": a, "answer": p, "hard_negative": n}, "a.xlsx", []),
        (lambda a, p, n: {"query": a, "pos": [p], "neg": [n], "neg_scores": [0.5]}, "a.parquet", []),
        (lambda a, p, n: {"set": {"query": a, "pos": [p], "neg": [n]}}, "a.jsonl", []),
        (lambda a, p, n: {"query": a, "document": {"id": 3, "text": p}, "negatives": [{"text": n}]}, "a.jsonl", []),
        (lambda a, p, n: {"texts": [a, p, n]}, "a.parquet", []),
        (lambda a, p, n: {"texts": np.array([a, p, n])}, "a.csv", []),
        (lambda a, p, n: {"query": a, "pos": [p], "neg": json.dumps([n, ""])}, "a.csv", []),
        (lambda a, p, n: {"x": p, "y": a, "wrong": n, "negative": "b"}, "a.csv", ["y", "x", "w*"]),
        (lambda a, p, n: {"x": a, "y": [p, "b"], "z": [n, "b"]}, "a.jsonl", ["x", "y.0", "z.0"]),
    ],
)
def test_the_forms_of_a_triplet(row_of, path, text, caplog):
    assert all_groups_in([row_of(*each) for each in TRIPLETS], path, text=text) == TRIPLETS
    assert "WARNING" not in caplog.text


def test_rows_differ_in_their_negatives_and_positives(caplog):
    rows = [{"query": "a", "pos": ["b", "c"]}, {"query": "d", "pos": "e", "negative_1": "f", "negative_2": "g"}]
    assert all_groups_in(rows) == [["a", "b"], ["a", "c"], ["d", "e", "f", "g"]]
    assert "1 of its 3 pairs repeat an earlier anchor or positive" in caplog.text
    test = write(
        [{"anchor": "a", "positive": "b", "negatives": list("cdef")}, {"anchor": "g", "positive": "h"}], "t.jsonl"
    )
    assert groups_in("a.jsonl", "test", test=test) == [list("abcd"), ["g", "h"]]
    assert "t.jsonl: 2 of its negatives are left out, since a row keeps only as many" in caplog.text


def test_a_split_keeps_each_row_whole():
    path = write([{"anchor": f"a {x}", "positive": f"b {x}", "negative": f"c {x}"} for x in "abcdefgh"])
    held_out, rest = (groups_in(path, part, test_fraction=0.25) for part in ("test", "train"))
    assert (len(held_out), sorted(held_out + rest)) == (2, [[f"{y} {x}" for y in "abc"] for x in "abcdefgh"])


def test_bad_rows_are_counted(caplog):
    rows = [["a", "b", "c"], ["d", "e", "e"], ["f", "a b c d e", "a b c d f"], ["g", "g", "h"], ["h", " ", "a"]]
    rows = [dict(zip(("anchor", "positive", "negative"), row, strict=True)) for row in rows]
    with pytest.raises(UserError, match=r"a\.csv, line 6: the column 'positive' is empty.*`data.missing: drop`"):
        all_groups_in(rows, "a.csv")
    assert all_groups_in(rows, "a.csv", missing="drop") == [list("abc"), list("de"), ["f", "a b c d"], list("ggh")]
    assert sorted(each.message for each in caplog.records if each.levelname == "WARNING") == [
        "a.csv: 1 of its positives have the same tokens as their anchor. Only dropout sets those two apart. "
        "The first is in line 5.",
        "a.csv: 2 of its negatives are left out, since they have the same tokens as their positive or their anchor. "
        "The first is in line 3.",
        "a.csv: 2 of its texts were truncated to `data.context: 4`. The first is in line 4.",
        "a.csv: dropping 1 of 5 rows, which lack a value.",
    ]


@pytest.mark.parametrize(
    ("row", "warning"),
    [
        ({"sentence1": "a", "sentence2": "b", "label": 0}, "the column 'label' is not read"),
        ({"title": "a", "body": "b", "doc_id": 1}, "'title' is taken for the anchors, and 'body' for the positives"),
        ({"passage": "b", "headline": "a"}, "'headline' is taken for the anchors"),
        ({"question": "a", "context": "c", "answer": "b"}, "and 'answer' for the positives"),
    ],
)
def test_a_guess_is_a_warning(row, warning, caplog):
    assert all_groups_in([row]) == [["a", "b"]]
    assert warning in caplog.text


@pytest.mark.parametrize(
    ("rows", "text", "message"),
    [
        ([{"x": "a", "y": "b", "z": "c"}], [], "has no columns such as anchor and positive.*It has x, y, z"),
        ([{"Where is it?": "a", "It is here.": "b"}], [], "has no columns such as anchor and positive"),
        ([{"x": "a", "y": "b"}], ["x"], "names one text"),
        ([{"x": "a", "y": "b"}], ["x", "y", "wrong"], "`data.text: wrong` is not in a.jsonl"),
        ([{"query": ["a", "b"], "pos": "c"}], [], "line 1: the column 'query' has several anchors"),
        ([{"query": "a", "pos": [{"id": 3}]}], [], "line 1: the column 'pos' holds"),
        ([], [], "has no rows"),
    ],
)
def test_mistakes(rows, text, message):
    with pytest.raises(UserError, match=message):
        all_groups_in(rows, text=text)


def test_a_model_says_how_its_texts_are_prepared(caplog):
    save_tokenizer("model")
    Path("model/sentence_bert_config.json").write_text('{"do_lower_case": true, "max_seq_length": 3}')
    Path("model/config_sentence_transformers.json").write_text('{"prompts": {"query": "H ", "passage": "g "}}')
    rows = [{"anchor": "A", "positive": "B", "negative": "c d e f"}]
    assert all_groups_in(rows) == [["h a", "g b", "g c d e"]]
    assert all_groups_in(rows, context="auto") == [["h a", "g b", "g c d"]]
    assert "1 of its texts were truncated to the model's limit of 3 tokens" in caplog.text
