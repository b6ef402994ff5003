from pathlib import Path

import numpy as np
import pytest

from ortsweep.errors import UserError
from ortsweep.jobs.convert import convert
from ortsweep.store.description import read_description
from support.pretrained import WORDS, everything_in, save_model, save_tokenizer, write_table
from support.project import MLP, trial_of

TABLE = 'text,label\n"a, ""b"" é",yes\n"c\nd",no\n'


@pytest.fixture(autouse=True)
def tokenizers(workdir):
    save_tokenizer("plain")
    save_tokenizer("marked", like_bert=True)


def converted(**data):
    data = {"train": "a.csv", "tokenizer": "plain", "context": 4, "test_fraction": 0} | data
    trial = trial_of({"train_data_dir": None, "test_data_dir": None, "data": data}, MLP)
    convert(trial)
    parts = [
        everything_in(folder)
        for folder in (trial.inputs.data.train, trial.inputs.data.validation, trial.inputs.data.test)
        if folder
    ]
    return *parts, read_description(trial.inputs.data.converted)


def words(tokens):
    return [" ".join(WORDS[token] for token in row if token >= 0) for row in tokens]


def test_rows_are_truncated_and_padded_on_the_right(caplog):
    write_table(rows=[("a b", "yes"), ("c d e f g h", "no"), ("a b c d", "no")])
    train, description = converted()
    assert words(train["input_ids"]) == ["a b <end> <end>", "c d e f", "a b c d"]
    assert train["attention_mask"].sum(1).tolist() == [2, 4, 4]
    assert (train["labels"].tolist(), description["classes"]) == ([1, 0, 0], ["no", "yes"])
    assert "1 of the 3 texts in a.csv were truncated to `data.context: 4`. The longest has 6" in caplog.text


def test_a_pair_of_columns_keeps_its_marks_when_truncated():
    write_table(rows=[("c", 7, "a", 1), ("c d e f", 8, "a", 0)], header=["Answer", "id", "question", "label"])
    train, _ = converted(tokenizer="marked", text=["question", "answer"], context=6)
    assert words(train["input_ids"]) == ["<cls> a <sep> c <sep> <pad>", "<cls> a <sep> c d <sep>"]
    assert train["token_type_ids"].tolist() == [[0, 0, 0, 1, 1, 0], [0, 0, 0, 1, 1, 1]]


def test_columns_that_are_left_out_unasked_get_a_warning(caplog):
    write_table(rows=[("a", "b", 1)], header=["title", "text", "label"])
    assert words(converted(context=1, text="title")[0]["input_ids"]) == ["a"]
    assert "left out" not in caplog.text
    assert words(converted(context=1)[0]["input_ids"]) == ["b"]
    assert "these are left out: title" in caplog.text


def test_labels_stay_with_their_texts_through_groups_and_the_split():
    labels = np.random.default_rng(0).integers(5, 9, 2500)
    write_table(rows=[(WORDS[label], label) for label in labels])
    train, test, _ = converted(test_fraction=0.2)
    assert (len(train["labels"]), len(test["labels"])) == (2000, 500)
    assert all((part["input_ids"][:, 0] == part["labels"]).all() for part in (train, test))


@pytest.mark.parametrize(
    "content",
    [
        TABLE,
        TABLE.encode("utf-16"),
        TABLE.encode("cp1252"),
        TABLE.replace("\n", "\r\n"),
        TABLE.replace("é", "e\u0301"),
        'Review;Label\na, "b" é;yes\n\n"c\nd";no\n',
        TABLE.replace("c\n", "c" + " " * 200_000),
    ],
    ids=range(7),
)
def test_a_table_however_it_was_saved(content):
    Path("a.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    train, _ = converted(context=6)
    assert words(train["input_ids"]) == ['a , " b " é', "c d <end> <end> <end> <end>"]


@pytest.mark.parametrize(
    ("content", "settings", "expected"),
    [
        (TABLE + " ,no\n", {}, "line 5, column 'text': the value is missing"),
        (TABLE + "a, b,no\n", {}, "line 5 has 3 values"),
        (TABLE, {"text": "txt"}, "`data.text: txt` is not in a.csv. Did you mean 'text'?"),
        (TABLE, {"text": "label"}, "is the label"),
        (TABLE, {"tokenizer": "marked", "context": 2}, "leaves no room for text. Set at least 3"),
        (TABLE, {"pack": True, "context": 20}, "too long for a training text of 11 tokens"),
        ("p,q,label\na,b,1\n", {}, "Set `data.text` to one of p, q"),
        ("a b c\nd e f\n", {"pack": True}, "which column is the text"),
    ],
)
def test_a_mistake_is_explained_and_leaves_no_shards(content, settings, expected):
    Path("a.csv").write_text(content)
    with pytest.raises(UserError, match=expected):
        converted(**settings)
    assert list(Path().rglob("*.pb")) == []


def test_commas_in_a_single_column_are_text():
    Path("a.csv").write_text('text\na, b\n"c, d"\n')
    assert words(converted(pack=True)[0]["labels"]) == ["a , b <end>", "c , d <end>"]


def test_stray_quotes_that_swallow_rows_get_a_warning(caplog):
    Path("a.tsv").write_text('text\tlabel\n"a\t0\nb"\t1\n')
    converted(train="a.tsv")
    assert "a.tsv, line 2 starts a quoted text that holds tabs" in caplog.text


def test_a_folder_without_a_vocabulary_is_refused():
    write_table()
    Path(save_model("bert"), "tokenizer.json").unlink()
    Path("bert/tokenizer_config.json").write_text("{}")
    with pytest.raises(UserError, match="The tokenizer 'bert' has no vocabulary"):
        converted(tokenizer="bert")


def test_files_are_packed_and_every_token_is_predicted_once():
    Path("1.txt").write_text("a b c d e")
    Path("2.txt").write_text("")
    Path("3.txt").write_text("f g\nh a b c d e f\n")
    train, test, _ = converted(train="*.txt", test_fraction=0.4)
    assert words(train["input_ids"])[:2] == ["<end> a b c", "d e <end> f"]
    assert words(train["labels"]) == ["a b c d", "e <end> f g", "h"]
    assert words(test["input_ids"])[0] == "h a b c"
    assert words(test["labels"]) == ["a b c d", "e f <end>"]


def test_a_stride_overlaps_only_training_windows():
    Path("a.txt").write_text("a b c d e")
    train, test, _ = converted(train="a.txt", test="a.txt", test_fraction=None, stride=2, tokenizer="marked")
    assert words(train["labels"]) == ["a b c d", "c d e <sep>", "e <sep>"]
    assert words(test["labels"]) == ["a b c d", "e <sep>"]


def test_validation_tokens_come_before_the_test_tokens():
    Path("a.txt").write_text("a b c d e f g h a b c")
    train, validation, test, _ = converted(train="a.txt", test_fraction=0.25, validation_fraction=0.25)
    assert [words(part["labels"]) for part in (train, validation, test)] == [
        ["a b c d", "e f"],
        ["g h a"],
        ["b c <end>"],
    ]


def test_json_lines_with_a_row_dropped():
    Path("a.jsonl").write_text('{"text": "a b", "label": 1}\n{"label": 0}\n{"text": "c", "label": 0, "id": 7}\n')
    train, _ = converted(train="a.jsonl", missing="drop", context=2)
    assert (words(train["input_ids"]), train["labels"].tolist()) == (["a b", "c <end>"], [1, 0])


def test_packed_rows_are_held_out_whole():
    documents = [f"{word} {word} {word}" for word in "abcdefgh"]
    write_table(rows=[[document] for document in documents], header=["text"])

    def split(seed):
        parts = converted(pack=True, context=5, test_fraction=0.25, split_seed=seed)[:2]
        return [f"{' '.join(words(part['labels']))} ".split(" <end> ")[:-1] for part in parts]

    train, test = split(0)
    assert (len(test), sorted(train + test)) == (2, documents)
    assert split(1)[1] != test
