"""What `ortsweep predict` writes to a terminal, a pipe and a file, of text that a terminal would obey."""

import contextlib
import csv
import io
import os
import pty
import tty
from pathlib import Path

import pytest
from PIL import Image

from ortsweep.cli import main
from support import project
from support.pretrained import write_table

pytestmark = pytest.mark.usefixtures("workdir")

CLASSES = ["a\x1b]0;title\x07b", "c\x9b2Jd"]


def trained(data):
    return project.run({"train_data_dir": None, "test_data_dir": None, "data": data | {"test_fraction": 0}}).folder


def printed(ends, *arguments):
    reading, writing = ends
    with os.fdopen(writing, "w", encoding="utf-8") as stream, contextlib.redirect_stdout(stream):
        assert main(["predict", *map(str, arguments)]) == 0
        content = os.read(reading, 2**16)
    os.close(reading)
    return content


def terminal():
    ends = pty.openpty()
    tty.setraw(ends[1])
    return ends


def assert_only_a_terminal_gets_escapes(folder, source, exact, shown):
    assert main(["predict", str(folder), source, "--output", "out.csv"]) == 0
    written = Path("out.csv").read_bytes()
    assert printed(os.pipe(), folder, source) == written
    cells = {cell for row in csv.reader(io.StringIO(written.decode(), newline="")) for cell in row}
    assert cells >= set(exact)
    on_terminal = printed(terminal(), folder, source).decode()
    assert on_terminal.replace("\n", "").isprintable()
    assert all(each in on_terminal for each in shown)


def test_class_names_column_names_and_identifiers():
    rows = [(f"x\x1b[{number}m", number, CLASSES[number % 2]) for number in range(4)]
    write_table(rows=rows, header=("id", "size", "kind\x1b[2J"))
    folder = trained({"train": "a.csv", "label": "kind\x1b[2J", "drop_columns": ["id"]})
    exact = ["kind\x1b[2J", "x\x1b[3m", *(f"probability_{each}" for each in CLASSES)]
    shown = [r"kind\x1b[2J", r"x\x1b[3m", r"a\x1b]0;title\x07b", r"c\x9b2Jd"]
    assert_only_a_terminal_gets_escapes(folder, "a.csv", exact, shown)


def test_file_names():
    names = ["pets/cat/\x1b[2J.png", "pets/dog/a\rb.png"]
    for name in names:
        Path(name).parent.mkdir(parents=True)
        Image.new("L", (2, 2)).save(name)
    assert_only_a_terminal_gets_escapes(trained({"train": "pets"}), "pets", names, [r"\x1b[2J.png", r"a\rb.png"])
