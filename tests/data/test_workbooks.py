import datetime
import re
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

from ortsweep import machine
from ortsweep.data.readers.tables import workbook
from ortsweep.errors import UserError
from support.sources import converted, shard_bytes

pytestmark = pytest.mark.usefixtures("workdir")

ROWS = [["size", "net weight", "label"], [1, 2.125, "élan"], [3, -4e-7, "cat"], [5, 6000, "élan"]]
DATA = {"train": "a.xlsx", "test_fraction": 0}


def save(rows=ROWS, change=None, **other_sheets):
    book = openpyxl.Workbook()
    for sheet, content in [
        (book.active, rows),
        *((book.create_sheet(name), each) for name, each in other_sheets.items()),
    ]:
        for row in content:
            sheet.append(row)
    if change:
        change(book)
    book.save("a.xlsx")


def edit_xml(pattern, replacement):
    with zipfile.ZipFile("a.xlsx") as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    name = "xl/worksheets/sheet1.xml"
    parts[name], count = re.subn(pattern, replacement, parts[name])
    assert count
    with zipfile.ZipFile("a.xlsx", "w") as archive:
        for name, content in parts.items():
            archive.writestr(name, content)


def with_formula():
    save([*ROWS[:3], ["=A3+2", 6000, "élan"]])


SAVED = {
    "plain": save,
    "title": lambda: save([["Animals"], ["Exported", datetime.date(2024, 1, 31)], [], *ROWS]),
    "away from the corner": lambda: save([[], *([None, None, *row] for row in ROWS)]),
    "empty rows": lambda: save([each for row in ROWS for each in (row, [], [" "])]),
    "header again": lambda: save([*ROWS[:2], ROWS[0], *ROWS[2:]]),
    "numbers as text": lambda: save([[f" {cell} " for cell in row] for row in ROWS]),
    "percent": lambda: save(change=lambda book: setattr(book.active["B2"], "number_format", "0%")),
    "empty cells with a style": lambda: save(change=lambda book: setattr(book.active["H9"], "number_format", "0%")),
    "other sheets": lambda: save([["Notes"], ["Weighed in May"]], Empty=[], Data=ROWS),
    "a hidden sheet": lambda: save(Old=ROWS[:2], change=lambda book: setattr(book["Old"], "sheet_state", "hidden")),
    "a wrong size": lambda: (save(), edit_xml(rb'ref="A1:C4"', b'ref="A1:B2"')),
    "a formula": lambda: (with_formula(), edit_xml(rb"</f><v ?/>|</f><v></v>", b"</f><v>5</v>")),
    "pandas": lambda: pd.DataFrame(ROWS[1:], columns=ROWS[0]).to_excel("a.xlsx"),
    "CSV under its name": lambda: pd.DataFrame(ROWS[1:], columns=ROWS[0]).to_csv("a.xlsx", index=False),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_workbook_however_it_was_saved(way):
    SAVED[way]()
    train, description = converted(**DATA)
    np.testing.assert_array_equal(train["features"], np.float32([row[:2] for row in ROWS[1:]]), strict=True)
    assert train["labels"].tolist() == [1, 0, 1]
    assert (description["classes"], description["columns"]) == (["cat", "élan"], ["size", "net weight"])


def test_the_same_shards_as_from_what_pandas_reads(monkeypatch):
    random = np.random.default_rng(0)
    columns = {"x": random.normal(size=50), "ok": random.random(50) < 0.5, 2024: random.choice([1, np.nan], 50)}
    pd.DataFrame(columns | {"c": random.choice(["p", "q"], 50), "y": range(50)}).to_excel("a.xlsx", index=False)
    pd.read_excel("a.xlsx").to_csv("a.csv", index=False)
    monkeypatch.setattr(workbook, "CHUNK_VALUES", 35)
    expected = shard_bytes(train="a.csv", test="a.csv", missing="mean")
    assert shard_bytes(train="a.xlsx", test="a.csv", missing="mean") == expected
    assert shard_bytes(train="a.csv", test="a.xlsx", missing="mean", sheet="sheet1") == expected


def test_codes_and_dates_are_named_as_they_are_shown():
    rows = [["day", "label"], [datetime.date(2024, 1, 31), 2134], [datetime.datetime(2024, 2, 1, 9), 90210]]
    save(rows, change=lambda book: setattr(book.active["B2"], "number_format", "00000"))
    _, description = converted(**DATA, categorical=["day", "label"])
    assert description["categories"] == {"day": ["2024-01-31", "2024-02-01 09:00:00"]}
    assert description["classes"] == ["02134", "90210"]


def test_a_sheet_can_be_named():
    save(**{"2024": ROWS[:3]})
    with pytest.raises(UserError, match=r"which sheet holds the data\? Set `data.sheet`.*Sheet, 2024"):
        converted(**DATA)
    assert converted(**DATA, sheet=2024)[0]["features"][:, 0].tolist() == [1, 3]
    with pytest.raises(UserError, match=r"`data.sheet: 2025` is not in a.xlsx. Did you mean '2024'"):
        converted(**DATA, sheet=2025)


def test_a_formula_without_a_value_matters_only_if_its_column_is_read():
    with_formula()
    with pytest.raises(UserError, match="row 4, column 'size' is a formula that has never been computed"):
        converted(**DATA, missing="zero")
    assert converted(**DATA, drop_columns="size")[1]["columns"] == ["net weight"]


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: save([*ROWS, [], [7, None, "cat"]]), "row 6, column 'net weight': the value is missing"),
        (lambda: save([*ROWS, [7, "#DIV/0!", "cat"]]), "row 5, column 'net weight': '#DIV/0!' is not a finite"),
        (lambda: save([*ROWS, [7, 8, "cat", "note"]]), "row 5: column 4 has a value but no name"),
        (lambda: save([["day", "y"], [datetime.date(2024, 1, 31), 1]]), "turn a date into numbers"),
        (lambda: save([[1.5, 2, 1], [3, 4, 0]]), "row 1 holds data"),
        (lambda: save([[1, 2, "y"], [3, 4, "n"]]), "looks like data"),
        (lambda: save(ROWS[:1]), "no rows"),
        (lambda: save([]), "is empty"),
        (lambda: (save(), edit_xml(rb"</sheetData>", b"")), "cannot be read as an Excel workbook"),
        (lambda: (save(), Path("a.xlsx").write_bytes(Path("a.xlsx").read_bytes()[:-99])), "cannot be read"),
        (lambda: (np.savez("a.npz", x=[1]), Path("a.npz").rename("a.xlsx")), "If it is a zip archive, unpack it"),
    ],
)
def test_a_broken_workbook_is_explained(make, expected):
    make()
    with pytest.raises(UserError, match=rf"a\.xlsx.*{expected}"):
        converted(**DATA)


def test_a_workbook_that_unpacks_to_more_than_the_memory_is_refused(monkeypatch):
    save()
    monkeypatch.setattr(machine, "total_memory", lambda: Path("a.xlsx").stat().st_size)
    with pytest.raises(UserError, match=r"Unpacking a\.xlsx would take"):
        converted(**DATA)
