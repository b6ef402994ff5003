"""The files of token_classification, and its metric."""

import json
import math
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from ortsweep.errors import UserError
from ortsweep.jobs.convert import convert
from ortsweep.store.description import read_description
from ortsweep.tasks.entities import EntityScore
from support.pretrained import everything_in
from support.project import trial_of
from support.text_tasks import TOKENS, tiny_example

pytestmark = pytest.mark.usefixtures("workdir")

TAGS = ["B-LOC", "B-PER", "I-PER", "O"]
SENTENCES = [(["Ada", "Okafor", "flies"], [1, 2, 3]), (["#", "Oslo", "."], [3, 0, 3])]
CONLL = "-DOCSTART- -X- O\n\nAda N B-PER\nOkafor N I-PER\nflies V O\n\n\n# S O\nOslo N B-LOC\n. P O"


def converted(name, **data):
    data = {"train": name, "test_fraction": 0, "context": 10} | data
    convert(trial := trial_of(base=tiny_example("token_classification") | {"data": data, "sweep": {}}))
    return everything_in(trial.inputs.data.train), read_description(trial.inputs.data.converted)


def write(name):
    if name.endswith(".parquet"):
        note = {"info": {"features": {"ner_tags": {"feature": {"names": TAGS}}}}}
        columns = {"tokens": [words for words, _ in SENTENCES], "ner_tags": [tags for _, tags in SENTENCES]}
        pyarrow.parquet.write_table(pa.table(columns, metadata={"huggingface": json.dumps(note)}), name)
    elif name.endswith(".jsonl"):
        rows = ({"words": x, "tags": tags if "numbers" in name else [TAGS[i] for i in tags]} for x, tags in SENTENCES)
        Path(name).write_text("\n".join(map(json.dumps, rows)))
    elif name.endswith(".conllu"):
        with Path(name).open("w") as stream:
            for words, tags in SENTENCES:
                stream.write("# sent_id = 7\n1-2\tboth" + "\t_" * 8 + "\n")
                stream.writelines(
                    f"{at + 1}\t{words[at]}\t_\t{TAGS[tag]}" + "\t_" * 6 + "\n" for at, tag in enumerate(tags)
                )
                stream.write("\n")
    else:
        Path(name).write_text(CONLL, "utf-8-sig", newline="\r\n")
    return name


@pytest.mark.parametrize("name", ["a.txt", "a.conll", "a.conllu", "a.jsonl", "numbers.jsonl", "a.parquet"])
def test_a_words_first_token_carries_its_tag(name):
    samples, description = converted(write(name), tag_names=TAGS if "numbers" in name else [])
    assert description["classes"] == TAGS
    tokens = "[CLS] Ada Okaf ##o ##r flie ##s [SEP] [PAD] [PAD]"
    assert [TOKENS[each] for each in samples["input_ids"][0]] == tokens.split()
    assert samples["labels"].tolist() == [[-100, 1, 2, -100, -100, 3, *[-100] * 4], [-100, 3, 0, 3, *[-100] * 6]]
    assert samples["attention_mask"].sum(1).tolist() == [8, 5]


def test_a_long_sentence_loses_its_last_words_with_a_warning(caplog):
    samples, _ = converted(write("a.conll"), context=5)
    assert samples["labels"].tolist() == [[-100, 1, 2, -100, -100], [-100, 3, 0, 3, -100]]
    assert "1 of the 2 rows in a.conll were truncated to `data.context: 5`" in caplog.text
    assert "leave out 1 of their words" in caplog.text


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_gap_among_the_words_or_tags_is_a_missing_value(name):
    rows = [{"words": ["Ada", "flies"], "tags": [1.5, math.nan]}, {"words": ["Oslo"], "tags": [0.5]}]
    if name == "a.jsonl":
        Path(name).write_text("\n".join(map(json.dumps, rows)))
    else:
        pyarrow.parquet.write_table(pa.Table.from_pylist(rows), name)
    with pytest.raises(UserError, match="1: the column 'tags' lacks its entry 2"):
        converted(name)
    assert converted(name, missing="drop")[1]["classes"] == ["0.5"]


@pytest.mark.parametrize(
    ("name", "content", "data", "message"),
    [
        ("a.conll", "Ada O\nOslo\n", {}, "a.conll, line 2 has 1 columns, but the first word has 2"),
        ("a.conll", "\n", {}, "a.conll has no rows"),
        ("a.jsonl", '{"words": ["a", "b"], "tags": ["O"]}', {}, "line 1 has 2 words and 1 tags"),
        ("a.jsonl", '{"words": ["a"], "pos": ["N"]}', {}, "Set `data.label` to one of words"),
        ("a.jsonl", '{"words": [], "tags": []}', {}, "the column 'words' is empty"),
        ("a.jsonl", '{"words": ["a"], "tags": [4]}', {"tag_names": TAGS}, "the tag '4' is none of the 4 named"),
        ("a.conll", "Ada O\n", {"test": "b.conll", "test_fraction": None}, "b.conll, line 3: the class 'B-PER' is not"),
        ("a.csv", "words,tags\n", {}, "cannot learn from `data.train: a.csv`"),
    ],
)
def test_a_mistake_is_named(name, content, data, message):
    Path(name).write_text(content)
    write("b.conll")
    with pytest.raises(UserError, match=re.escape(message)):
        converted(name, **data)


# The expected values are those of seqeval 1.2.2.
@pytest.mark.parametrize(
    ("true", "predicted", "expected"),
    [
        (["B-A I-A O B-B"], ["B-A I-A O O"], 2 / 3),
        (["B-A I-A I-A"], ["B-A I-A B-A"], 0),
        (["O B-A I-A"], ["O I-A I-A"], 1),
        (["B-A I-A B-B"], ["B-A I-B B-B"], 2 / 5),
        (["O B-A", "B-A O"], ["O B-A", "I-A O"], 1),
        (["S-A B-A E-A I-A"], ["S-A I-A E-A E-A"], 1),
        (["O O"], ["O O"], 0),
    ],
)
def test_entity_f1(true, predicted, expected):
    tags = sorted({tag for each in true + predicted for tag in each.split()})
    labels, found = (np.array([[tags.index(tag) for tag in each.split()] for each in x]) for x in (true, predicted))
    score = EntityScore(tags)
    # Each word has a second token, whose prediction does not count.
    labels, found = np.dstack([labels, 0 * labels - 100]), np.dstack([found, 0 * found])
    score.add(sums := np.zeros(3), found.reshape(-1, 1), labels.reshape(len(labels), -1), 1)
    assert score.figures(sums) == {"entity_f1": pytest.approx(expected)}
