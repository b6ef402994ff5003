import logging

import pytest

from ortsweep.data.readers import opening
from ortsweep.data.readers.opening import TextFile
from ortsweep.errors import UserError

UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


def read(folder, content):
    (path := folder / "a.txt").write_bytes(content)
    with TextFile(path).open() as text:
        return text.read()


# Statistical detectors get short texts and symbols wrong.
@pytest.mark.parametrize("text", ["±1", "a\n€5", "b\n??", "size\tkind\n43\t✓\n99\t✓\n59\t한국어\n", "ok 😊\n"])
@pytest.mark.parametrize("encoding", UNICODE)
def test_unicode_is_read_exactly_and_without_a_warning(text, encoding, tmp_path, caplog):
    assert read(tmp_path, text.encode(encoding)) == text
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_utf_16_without_a_mark_may_start_with_any_letter(tmp_path):
    assert read(tmp_path, "“Well,” she said.".encode("utf-16-le")) == "“Well,” she said."


@pytest.mark.parametrize("encoding", [*UNICODE, "cp1252"])
def test_the_first_accent_may_come_many_blocks_into_the_file(encoding, tmp_path, monkeypatch):
    monkeypatch.setattr(opening, "_BLOCK_BYTES", 7)
    text = "plain\n" * 50 + "Spaß…\ncafé\n"
    assert read(tmp_path, text.encode(encoding)) == text


@pytest.mark.parametrize(("encodings", "line"), [(("utf-8", "cp1252"), 2), (("cp1252", "utf-8"), 1)])
def test_mixed_encodings_are_refused_in_either_order(encodings, line, tmp_path):
    with pytest.raises(UserError, match=f"line {line} is not text in UTF-8"):
        read(tmp_path, b"".join("café\n".encode(each) for each in encodings))
