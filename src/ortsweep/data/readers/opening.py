"""Opens a file as bytes or as text, however it is compressed or encoded."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from ortsweep.errors import UserError, first_line

_BLOCK_BYTES = 1 << 20
_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}
_NOT_TEXT = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "is a spreadsheet or a zip archive. Save it as CSV, or unpack it",
    (b"version https://git-lfs",): "is a Git LFS pointer. Fetch the file with `git lfs pull`",
}
_UTF_8_LETTER = re.compile(rb"[\xc2-\xd1][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}")


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """By its content, since a download has no ending."""
    try:
        with path.open("rb") as plain:
            start = plain.peek(16)
            opener = next((each for magic, each in _DECOMPRESSORS.items() if re.match(magic, start)), None)
            with opener(plain) if opener else plain as stream:
                yield stream
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise UserError(f"{path} cannot be read ({first_line(error)}). Save or copy it again.") from None


def first_bytes(path: Path, count: int) -> bytes:
    with open_bytes(path) as stream:
        return stream.read(count)


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[IO[str]]:
    """Every kind of line end becomes a line feed."""
    with open_bytes(path) as stream, io.TextIOWrapper(stream, encoding) as text:
        yield text


def encoding_of(path: Path) -> str:
    """UTF-16 or UTF-32 by its first bytes, else UTF-8, else what Windows writes in Western Europe."""
    start = first_bytes(path, 64)
    for magic, problem in _NOT_TEXT.items():
        if start.startswith(magic):
            raise UserError(f"{path} {problem}.")
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif start.count(0) > len(start) / 3:
        encoding = "utf-16-le" if start[0] else "utf-16-be"
    else:
        encoding = "utf-8-sig"
    if (line := _first_bad_line(path, encoding)) is None:
        return encoding
    # With a single letter in UTF-8, the file is damaged or pieced together, and a guess would garble that letter.
    if encoding == "utf-8-sig" and not _has_utf_8(path) and _first_bad_line(path, "cp1252") is None:
        return "cp1252"
    raise UserError(
        f"{path}, line {line} is not text in UTF-8, UTF-16 or Windows-1252, or not in the same as the other lines. "
        "Save the file as UTF-8."
    )


def _blocks(path: Path) -> Iterator[bytes]:
    with open_bytes(path) as stream:
        yield from iter(lambda: stream.read(_BLOCK_BYTES), b"")
    yield b""


def _has_utf_8(path: Path) -> bool:
    return any(_UTF_8_LETTER.search(block) for block in _blocks(path) if not block.isascii())


def _first_bad_line(path: Path, encoding: str) -> int | None:
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    for block in _blocks(path):
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            return line + error.object.count(b"\n", 0, error.start)
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise UserError(f"{path}, line {line} holds a NUL character. Remove it, or give a file of text.")
        line += text.count("\n")
    return None
