import bz2
import csv
import datetime
import gzip
import io
import json
import lzma
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from sklearn.preprocessing import StandardScaler

from ortsweep.data.readers.tables import delimited
from ortsweep.errors import UserError
from support.sources import converted, from_csv, shard_bytes

pytestmark = pytest.mark.usefixtures("workdir")

CSV = "size,net weight,kind\n1,2.5,élan\n3,-4e1,cat\n5,6000,élan\n"
GERMAN = CSV.replace(",", ";").replace(".", ",")
SAVED = {
    "plain": CSV,
    "mark": CSV.encode("utf-8-sig"),
    "utf-16": CSV.encode("utf-16"),
    "utf-16 without a mark": CSV.encode("utf-16-le"),
    "windows": CSV.encode("cp1252"),
    "crlf": CSV.replace("\n", "\r\n"),
    "cr": CSV.replace("\n", "\r"),
    "no last line end": CSV.strip(),
    "ctrl-z": CSV + "\x1a",
    "gzip": gzip.compress(CSV.encode("utf-16"), mtime=0),
    "bzip2": bz2.compress(CSV.encode()),
    "xz": lzma.compress(CSV.encode()),
    "semicolons": CSV.replace(",", ";"),
    "decimal commas": GERMAN,
    "thousands": GERMAN.replace("6000", "6.000,0"),
    "thousands with spaces": GERMAN.replace("6000", "6\u202f000").replace("-", "\u2212"),
    "quoted thousands": CSV.replace("6000", '"6,000"'),
    "quoted decimal commas": CSV.replace("2.5", '"2,5"'),
    "tabs": CSV.replace(",", "\t"),
    "spaces": CSV.replace(",", ", ").replace("cat", '"cat"'),
    "all quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CSV.splitlines()),
    "empty columns": "".join(f",,{line},\n" for line in CSV.splitlines()),
    "empty rows": "\n" + CSV.replace("\n", "\n\n,,\n  \n"),
    "decomposed": CSV.replace("é", "e\u0301", 1),
    "header case": CSV.replace("kind", " Kind "),
    "title": "Animals, by kind\nExported 2024-01-31\n\n" + CSV,
    "padded title": "Tiere, 2024;;\n;;\n" + GERMAN,
    "full title": "Source,Zoo,Berlin\n" + CSV,
    "header again": CSV.replace("3,", "size,net weight,kind\n3,"),
    "index": "".join(f"{index},{line}\n" for index, line in zip(["", 0, 1, 2], CSV.splitlines(), strict=True)),
    "index read back": "".join(
        f"{i},{line}\n" for i, line in zip(["Unnamed: 0", 7, 1, 2], CSV.splitlines(), strict=True)
    ),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_table_however_it_was_saved(way):
    train, description = from_csv(SAVED[way])
    np.testing.assert_array_equal(train["features"], np.float32([[1, 2.5], [3, -40], [5, 6000]]), strict=True)
    assert train["labels"].tolist() == [1, 0, 1]
    assert (description["classes"], description["columns"]) == (["cat", "élan"], ["size", "net weight"])


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (SAVED["title"], "the header is on line 4"),
        (SAVED["index"], "taken for a row index"),
        (SAVED["header again"], "line 3 repeats the header"),
        (SAVED["windows"], "read as Windows-1252"),
        (CSV + "02134,8,cat\n", "line 5, column 'size': '02134' is read as the number 2134. If it is a code"),
        (CSV + "7,8,Cat\n", "'Cat' and 'cat' are two classes"),
        (CSV + "7,8,NA\n", "line 5, column 'kind': 'NA' is taken for a name"),
        ("a;b;kind\n0,5;1.250;x\n", "line 2, column 'b': '1.250' is read as 1250"),
        ("a;kind\n1,250;x\n", "'1,250' is read with a decimal comma"),
        ("id,kind\n" + "".join(f"{row},x\n" for row in range(30)), "'id' counts the rows"),
    ],
)
def test_what_is_left_out_or_guessed_gets_a_warning(content, expected, caplog):
    from_csv(content)
    assert expected in caplog.text


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (CSV + "7,,cat\n", "line 5, column 'net weight': the value is missing"),
        (CSV + "nan,1,cat\n", "line 5, column 'size': the value is missing"),
        (CSV + "7,1,\n", "line 5, column 'kind': the value is missing"),
        (SAVED["title"] + "\n7,heavy,cat\n", "line 9, column 'net weight': 'heavy' is not a finite number"),
        (CSV + "10²,1,cat\n", "'10²' is not a finite number"),
        (CSV + "1e39,1,cat\n", "line 5, column 'size': '1e39' is not a finite number"),
        (CSV + "7,1,3\n", "line 5, column 'kind': '3' is a number among text"),
        (CSV + "7,1\n", "line 5 has 2 values, but the header has 3"),
        (CSV + "7,1,5,cat\n", "line 5 has 4 values"),
        (CSV + '7,1,"cat\n8,1,cat\n', "line 5: .* Check the quotes"),
        ("a;kind\n1,5;x\n2,5;x\n3.5;x\n", "line 4, column 'a': '3.5' does not have the file's decimal mark"),
        ("a;kind\n1.250;x\n", "line 2, column 'a': '1.250' may have decimals or a thousands separator"),
        ('a,kind\n7,x\n"1,250",x\n', "line 3, column 'a': '1,250' may have decimals"),
        ("a,kind\n12%,x\n", "line 2, column 'a': '12%' is not a plain number"),
        ("a,kind\n1,$5\n", r"'\$5' is not a plain number"),
        ("a,kind\n2024-01-31,x\n", "turn a date into numbers"),
        ("a,kind\n" + "".join(f"p{row},x\n" for row in range(60)), "'a' has 60 different texts in 60 rows"),
        ("a,kind\n1,0.5\n2,NA\n", "line 3, column 'kind': the value is missing"),
        ("a,A,kind\n1,2,3\n", "the name of another"),
        ("a,,kind\n1,2,3\n", "line 2: column 2 has a value but no name"),
        ("a,kinds\n1,2\n", "`data.label: kind` is not in a.csv. Did you mean 'kinds'?"),
        ("1.5,2,1\n3,4,0\n", "line 1 holds data"),
        ("1,2,x\n" + CSV, "line 1 holds data"),
        ("a,kind\n", "no rows"),
        ("", "must start with a header"),
        (CSV.encode() + b"7,8,\xe9lan\n", "line 5 is not text in UTF-8"),
        (CSV.encode() + bytes(8), "line 5 holds a NUL"),
        (SAVED["gzip"][:-9], "cannot be read"),
        (b"PK\x03\x04", "cannot be read as an Excel workbook"),
        (b"\xd0\xcf\x11\xe0", "is an old .xls spreadsheet"),
    ],
)
def test_a_broken_table_is_explained_and_leaves_nothing(content, expected):
    with pytest.raises(UserError, match=expected) as caught:
        from_csv(content)
    assert "a.csv" in str(caught.value)
    assert list(Path("results/data").iterdir()) == []


@pytest.mark.parametrize(("decimal", "expected"), [("point", 1.25), ("comma", 1250)])
def test_the_decimal_mark_can_be_stated(decimal, expected):
    assert from_csv("a;kind\n1.250;x\n", decimal=decimal)[0]["features"].item() == expected


@pytest.mark.parametrize("seed", range(20))
def test_both_parsers_agree_with_pythons_at_any_block_size(seed, monkeypatch):
    random = np.random.default_rng(seed)
    letters = list('ab,"\né'[: 2 + seed % 5])
    rows = [["".join(["x", *random.choice(letters, random.integers(4))]) for _ in range(3)] for _ in range(40)]
    csv.writer(content := io.StringIO(), quoting=seed % 2).writerows([["p", "q", "kind"], *rows])
    Path("a.csv").write_text(content.getvalue())
    monkeypatch.setattr(delimited, "_BLOCK_CHARACTERS", int(random.integers(1, 60)))
    chunks = list(delimited.Delimited(Path("a.csv"), ["kind"]).rows(["kind", "p"]))
    assert [cell for chunk in chunks for cell in chunk.cells[0].to_pylist()] == [row[2] for row in rows]
    lines = np.cumsum([2] + [1 + "".join(row).count("\n") for row in rows[:-1]])
    assert np.concatenate([chunk.numbers for chunk in chunks]).tolist() == lines.tolist()


@pytest.mark.parametrize(("cells", "expected"), [("2.0 0", np.int64([2, 0])), ("0.5 1", np.float32([0.5, 1]))])
def test_numeric_labels_keep_their_values(cells, expected):
    train, _ = from_csv("a,label\n" + "".join(f"1,{cell}\n" for cell in cells.split()), label=None)
    np.testing.assert_array_equal(train["labels"], expected, strict=True)


def test_several_targets_and_chosen_columns():
    content = "id,x1,x2,x3,z,u,v\nk,1,2,3,4,0.5,6\n"
    train, description = from_csv(content, label=["v", "U"], columns=["z", "x*"], drop_columns="x2")
    assert (train["features"].tolist(), train["labels"].tolist()) == ([[4, 1, 3]], [[6, 0.5]])
    assert (description["columns"], description["label"]) == (["z", "x1", "x3"], ["v", "u"])


def test_categories_are_one_hot_in_their_columns_place(caplog):
    Path("b.csv").write_text("kind,OK,zip,Colour,a\n10,true,9,green,3\n")
    content = "a,colour,zip,ok,kind\n1,red,10,True,10\n2,blue,9.0,FALSE,2\n"
    train, test, description = from_csv(content, categorical=["zip", "kind"], test="b.csv", test_fraction=None)
    assert train["features"].tolist() == [[1, 0, 1, 0, 1, 1], [2, 1, 0, 1, 0, 0]]
    assert (test["features"].tolist(), test["labels"].tolist()) == ([[3, 0, 0, 1, 0, 1]], [1])
    assert description["categories"] == {"colour": ["blue", "red"], "zip": ["9", "10"]}
    assert description["classes"] == ["2", "10"]
    assert "b.csv, line 2, column 'colour': 'green' is not in the training data" in caplog.text


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("size,net weight,kind\n1,2,dog\n", "b.csv, line 2, column 'kind': the class 'dog' is not in `data.train`"),
        ("size,kind\n1,cat\n", "b.csv lacks the training data's column 'net weight'"),
        ("size,net_weight,age,kind\n1,2,3,cat\n", "b.csv has a column 'age'"),
    ],
)
def test_a_test_file_that_does_not_match(content, expected):
    Path("b.csv").write_text(content)
    with pytest.raises(UserError, match=expected):
        from_csv(CSV, test="b.csv", test_fraction=None)


@pytest.mark.parametrize(
    ("policy", "expected", "warning"),
    [
        ("drop", [[1, 1], [5, 1]], "dropping 2 of 4 rows"),
        ("zero", [[1, 1], [0, 1], [5, 1], [6, 0]], "1 in 'a', 1 in 'c'"),
        ("mean", [[1, 1], [4, 1], [5, 1], [6, 0]], "1 in 'a', 1 in 'c'"),
    ],
)
def test_policies_for_missing_values(policy, expected, warning, caplog):
    Path("b.csv").write_text("a,c,kind\n100,p,0\n")
    train, *_ = from_csv("a,c,kind\n1,p,0\nNA,p,1\n5,p,0\n6,,1\n", missing=policy, test="b.csv", test_fraction=None)
    assert train["features"].tolist() == expected
    assert warning in caplog.text


@pytest.mark.parametrize(
    "form",
    [
        "%b %-d %Y",
        "%B %d, %Y",
        "%b. %-dth '%y",
        "%b-%y",
        "%b %Y",
        "%a, %d %b %Y %H:%M GMT",
        "%a %b %d %X %Y",
        "%A %m/%d/%Y",
        "%b/%d",
    ],
)
def test_a_date_that_starts_with_a_word_is_a_date(form):
    days = [datetime.datetime(2024, month, 4).strftime(form) for month in range(1, 13)]
    write_csv("a.csv", [{"day": day, "y": 0} for day in days])
    with pytest.raises(UserError, match=r"line 2, column 'day'.*turn a date into numbers"):
        converted(train="a.csv", test_fraction=0)
    assert converted(train="a.csv", test_fraction=0, categorical="day")[1]["categories"] == {"day": sorted(days)}


@pytest.mark.parametrize("values", ["Jan;May", "Monday;Sun", "Oct4;Sept7", "Model 3 2021;Mark 2", "Sun 1;Sat 2 pm"])
def test_names_that_resemble_dates_stay_categories(values):
    one, other = values.split(";")
    _, description = from_csv(f"a,kind\n{one},Jan 2024\n{other},Feb 2024\n")
    assert description["categories"] == {"a": sorted([one, other])}
    assert description["classes"] == ["Feb 2024", "Jan 2024"]


@pytest.mark.parametrize(
    "content",
    [
        "1,2,y\n3,4,n\n5,6,y\n",
        "1,2,y\n3,4,n\n",
        "0,1,y\n1,1,n\n0,0,y\n",
        "0,5;red;Y\n1,5;red;N\n",
        "7.5,1,target\n" + "1,2,other\n" * 300 + "1,2,target\n",
    ],
    ids=range(5),
)
def test_a_first_row_of_data_is_asked_about(content):
    with pytest.raises(UserError, match=r"a\.csv: the first row is taken for the header, but looks like data"):
        from_csv(content, label=None)


@pytest.mark.parametrize(
    ("header", "classes", "label", "is_doubted"),
    [
        ("a,2,y", "yn", None, False),
        ("1,2,y", "01", None, False),
        ("400.5,401,y", "pq", None, False),
        ("0,1,y", "yn", None, True),
        ("2019,2020,y", "yn", None, True),
        ("1,2,y", "yn", "y", True),
    ],
)
def test_numbers_can_still_name_columns(header, classes, label, is_doubted, caplog):
    train, description = from_csv(f"{header}\n3,4,{classes[0]}\n5,6,{classes[1]}\n", label=label)
    assert (train["features"].tolist(), description["columns"]) == ([[3, 4], [5, 6]], header.split(",")[:2])
    assert ("looks like data" in caplog.text) == is_doubted


def records(offset=0.0):
    random = np.random.default_rng(0)
    return [
        {"t": offset + random.random(), "n": int(random.integers(9)), "same": 0.1, "c": "pq"[row % 2], "y": row * 1e3}
        for row in range(90)
    ]


def write_csv(path, rows):
    with Path(path).open("w", newline="") as stream:
        csv.writer(stream).writerows([rows[0], *(row.values() for row in rows)])


def test_standardization_is_fitted_on_the_training_part_alone():
    write_csv("a.csv", rows := records(offset=1.7e9))  # which float32 could not tell apart
    plain = converted(train="a.csv", test_fraction=0.3)
    scaled = converted(train="a.csv", test_fraction=0.3, standardize=True, standardize_labels=True)
    exact = np.array([[row[name] for name in ("t", "n", "same", "y")] for row in rows])
    scaler = StandardScaler().fit(exact[plain[0]["labels"] // 1000])
    for before, after in zip(plain[:2], scaled[:2], strict=True):
        expected = scaler.transform(exact[before["labels"] // 1000])
        np.testing.assert_allclose(np.c_[after["features"][:, :3], after["labels"]], expected, atol=1e-5)
        assert (after["features"][:, 3:] == before["features"][:, 3:]).all()


def test_the_same_shards_from_any_format_number_of_files_and_threads(monkeypatch):
    rows, settings = records(), {"standardize": True, "validation_fraction": 0.2}
    write_csv("whole.csv", rows)
    expected = shard_bytes(train="whole.csv", **settings)
    monkeypatch.setattr(delimited, "_BLOCK_CHARACTERS", 200)
    for number in range(3):
        some = rows[30 * number :][:30]
        write_csv(f"p{number}.csv", some)
        table = pa.Table.from_pylist(some).append_column("__index_level_0__", [range(30)])
        pyarrow.parquet.write_table(table, f"p{number}.parquet", row_group_size=7)
        Path(f"p{number}.jsonl.gz").write_bytes(gzip.compress("\n\n".join(map(json.dumps, some)).encode("utf-8-sig")))
    for ending in ("csv", "parquet", "jsonl.gz"):
        assert shard_bytes(3, train=f"p?.{ending}", **settings) == expected


def save(name, rows):
    if name.endswith("jsonl"):
        Path(name).write_text("\n".join(row if isinstance(row, str) else json.dumps(row) for row in rows))
    else:
        pyarrow.parquet.write_table(pa.Table.from_pylist(rows), name)
    return name


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_lists_truth_values_and_nulls(name):
    rows = [{"v": [1, 2], "ok": True, "n": None, "y": False}, {"v": [3, 4], "ok": False, "n": 7, "y": True}]
    train, description = converted(train=save(name, rows), missing="zero", test_fraction=0)
    assert (train["features"].tolist(), train["labels"].tolist()) == ([[1, 2, 1, 0], [3, 4, 0, 7]], [0, 1])
    assert (description["columns"], description["classes"]) == (["v.0", "v.1", "ok", "n"], ["false", "true"])


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize(("column", "label"), [("labels", None), ("tags", "tags")])
def test_a_list_goes_by_its_name(name, column, label):
    rows = [{"a": 5, "v": [1, 2], column: [1, 0, 1]}, {"a": 6, "v": [3, 4], column: [0, 0, 1]}]
    train, _ = converted(train=save(name, rows), label=label, drop_columns="v", test_fraction=0)
    assert (train["features"].tolist(), train["labels"].tolist()) == ([[5], [6]], [[1, 0, 1], [0, 0, 1]])


@pytest.mark.parametrize(
    ("name", "rows", "expected"),
    [
        ("a.jsonl", [{"a": 1, "y": 0}, '{"a": 1, "y"'], "a.jsonl, line 2: Expecting"),
        ("a.jsonl", ['[{"a": 1, "y": 0}]'], "one JSON object on each line"),
        ("a.jsonl", ['{"a": 1, "a": 2, "y": 0}'], "line 1: the key 'a' is there twice"),
        ("a.jsonl", [{"a": 1, "y": 0}, {"a": 1, "b": 2, "y": 0}], "line 1, column 'b': the value is missing"),
        ("a.jsonl", [{"a": 1, "y": [2, 5]}, {"a": 1, "y": [3]}], "line 2.*needs a 0 or a 1 for every class"),
        ("a.parquet", [{"a": 1.0, "y": 0}, {"a": np.inf, "y": 0}], "a.parquet, row 2, column 'a': 'inf'"),
        ("a.parquet", [{"a": [1, 2], "y": 0}, {"a": [1], "y": 0}], "row 2, column 'a' has 1 values"),
        ("a.parquet", [{"a": {"b": 1}, "y": 0}], "neither numbers nor text"),
    ],
)
def test_broken_records_are_explained(name, rows, expected):
    with pytest.raises(UserError, match=expected):
        converted(train=save(name, rows), test_fraction=0)


def test_a_truncated_parquet_file():
    Path("b.parquet").write_bytes(Path(save("a.parquet", records())).read_bytes()[:-20])
    with pytest.raises(UserError, match=r"b\.parquet cannot be read"):
        converted(train="b.parquet")
