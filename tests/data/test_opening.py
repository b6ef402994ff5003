import logging

import pytest

from ortsweep.data.readers import opening
from ortsweep.data.readers.opening import TextFile, reading_as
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


@pytest.mark.parametrize("encoding", UNICODE)
def test_a_block_may_end_within_a_letter(encoding, tmp_path, monkeypatch):
    for size in range(8, 14):
        monkeypatch.setattr(opening, "_BLOCK_BYTES", size)
        assert read(tmp_path, (text := "text, label\n" + "a 😊 한국어 ok\n" * 9).encode(encoding)) == text


@pytest.mark.parametrize("content", [b"a,b\n1\0,2\n3", b"a,b\n\xe9\0,2\n3"])
def test_a_stray_nul_does_not_make_a_file_utf_16(content, tmp_path):
    with pytest.raises(UserError, match="line 2 holds a NUL"):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("stated", "text"),
    [
        ("cp1251", "Привет\n"),
        ("shift_jis", "こんにちは\n"),
        ("iso2022_jp", "今日\n"),
        ("utf-16-be", "你好\n"),
        ("utf-16", "é\n"),
    ],
)
def test_a_stated_encoding_holds_for_the_files_that_are_not_unicode(stated, text, tmp_path, caplog):
    with reading_as(stated):
        assert [read(tmp_path, text.encode(each)) for each in (stated, "utf-8", "utf-16")] == [text] * 3
    assert not caplog.records


def test_a_file_that_does_not_fit_names_the_line_and_the_setting(tmp_path):
    with pytest.raises(UserError, match=r"line 2 is not text in .*`data\.encoding`"):
        read(tmp_path, "text\nこんにちは、世界\n".encode("shift_jis"))
    with reading_as("ascii"), pytest.raises(UserError, match="line 2 is not text in UTF-8, UTF-16 or ascii"):
        read(tmp_path, "text\ncafé\n".encode("cp1252"))
