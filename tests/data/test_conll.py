"""The columns of CoNLL files. In these samples a slash ends a line."""

import re
from pathlib import Path

import pytest

from ortsweep.data.readers.conll import is_tagged, sentences_in
from ortsweep.data.readers.conll_columns import Wanted
from ortsweep.errors import UserError

pytestmark = pytest.mark.usefixtures("workdir")

SENTENCES = [(["Ada", "flies"], ["B-PER", "O"]), (["Oslo"], ["B-LOC"])]


def write(lines):
    Path("a.conll").write_text(lines.replace("/", "\n"))
    return Path("a.conll")


def read(lines, **wanted):
    return [(x.cells["words"], x.cells.get("tags")) for x in sentences_in(write(lines), Wanted(**wanted))]


@pytest.mark.parametrize(
    "lines",
    [
        "1 Ada B-PER/2 flies O//1 Oslo B-LOC",
        "0 Ada B-PER/1 flies O/0 Oslo B-LOC",
        "1. Ada B-PER/2. flies O//3. Oslo B-LOC",
        "7 1 Ada N B-PER/7 2 flies V O//8 1 Oslo N B-LOC",
        "#\tnews\t2009/1\tAda\tB-PER/2\tflies\tO//# a b/1\tOslo\tB-LOC",
        "B-PER Ada/O flies//O -DOCSTART-//B-LOC Oslo",
        "1 B-PER Ada/2 O flies//1 B-LOC Oslo",
        "word tag/Ada B-PER/flies O//word tag/Oslo B-LOC",
        "Wort Art//Ada B-PER/flies O//Oslo B-LOC",
        "NER POS Token/B-PER N Ada/O V flies//B-LOC N Oslo",
        "ID,WORD,LABEL/1,Ada,B-PER/2,flies,O/,,/1,Oslo,B-LOC",
        "My corpus//token\ttag/Ada\tB-PER/flies\tO//Oslo\tB-LOC",
        '"Ada" "B-PER"/"flies" "O"//"Oslo" "B-LOC"',
        "Ada; B-PER/flies; O//Oslo; B-LOC",
        "# id 7f3 domain=en set=train/Ada B-NP B-PER/flies B-VP O//-docstart- O O//Oslo B-NP B-LOC",
    ],
)
def test_the_words_and_tags_are_found(lines):
    assert read(lines) == SENTENCES
    assert read(lines, classes=["B-PER", "B-LOC", "O"])[0][0] == ["Ada", "flies"]
    assert is_tagged(write(lines), ["B-PER", "B-LOC", "O"])


@pytest.mark.parametrize(
    "lines",
    [
        "word O/tag B-X/a O",
        "label NN/it PRP",
        "'s POS/it PRP",
        "1 NUM/cat NOUN",
        "17 odd/4 even/9 odd",
        "0 a/1 b/1 a/0 a/0 b",
        "I O/O O",
        "I PRON/see VERB",
        "# O/, O/; O",
        "a,b O/, O",
        '" O/"a" O/" "',
        "Ada 1/flies 2/home 3",
        "USA B-LOC/WINS O",
    ],
)
def test_words_that_look_like_something_else_stay_words(lines):
    assert read(lines) == [tuple(map(list, zip(*map(str.split, lines.split("/")), strict=True)))]


@pytest.mark.parametrize(
    ("lines", "text", "label"),
    [
        ("PROPN Ada/VERB flies", 2, 1),
        ("noun Ada/verb flies/noun home", 2, 1),
        ("B-PER Ada N/O flies V", 2, 1),
        ("N Ada B-PER/V flies O", 2, 3),
        ("1 Ada B-PER O/2 flies O O", 2, 3),
        ("1 Ada N nsubj/2 flies V root", 2, 3),
        ("doc1 Ada B-PER/doc1 flies O", 2, 3),
        ("0 3 Ada B-PER/4 9 flies O", 3, 4),
        ("Ada N Ada/flies V fly/home N home", 1, 2),
        ("Ada N _/flies V _", 1, 2),
    ],
)
def test_the_user_is_asked_if_the_columns_leave_doubt(lines, text, label):
    with pytest.raises(UserError, match=re.escape("Set `data.text` and `data.label` to their numbers")):
        read(lines)
    rows = [line.split() for line in lines.split("/")]
    expected = [row[text - 1] for row in rows], [row[label - 1] for row in rows]
    assert read(lines, text=[str(text)], label=[str(label)]) == [expected]


def test_one_setting_may_be_enough_and_may_use_the_headers_names():
    assert read("PROPN Ada/VERB flies", label=["1"]) == [(["Ada", "flies"], ["PROPN", "VERB"])]
    assert read("1 Ada B-PER O/2 flies O B-X", text=["2"]) == [(["Ada", "flies"], ["O", "B-X"])]
    assert read("Mot Genre Rang/Ada f a/vole v b", label=["genre"]) == [(["Ada", "vole"], ["f", "v"])]


def test_new_words_need_no_tags_and_running_text_is_not_conll():
    assert read("1 Ada/2 flies", classes=["O"]) == read("Ada/flies", classes=["O"]) == [(["Ada", "flies"], None)]
    assert not is_tagged(write("O Romeo/O my dear"), ["O"])
    assert is_tagged(write("Ada N O/flies O"), ["O"])
