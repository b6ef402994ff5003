"""Opens a file as bytes or as text, however it is compressed or encoded."""

import bz2
import codecs
import gzip
import io
import json
import logging
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from ortsweep.errors import UserError, first_line

logger = logging.getLogger(__name__)

ZIP = b"PK\x03\x04"  # how an archive starts, and so a workbook
_BLOCK_BYTES = 1 << 20
_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}
_NOT_TEXT = {
    ZIP: "is a workbook or a zip archive. Save it as text, or unpack it",
    b"\xd0\xcf\x11\xe0": "is an old .xls spreadsheet, or has a password. Save it as .xlsx without one, or as CSV",
    b"version https://git-lfs": "is a Git LFS pointer. Fetch the file with `git lfs pull`",
}
_UTF_8_LETTER = re.compile(rb"[\xc2-\xd1][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}")


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Opens a file and decompresses it. The content tells the compression, since a download has no ending."""
    try:
        with path.open("rb") as plain:
            start = plain.peek(16)
            opener = next((each for magic, each in _DECOMPRESSORS.items() if re.match(magic, start)), None)
            with opener(plain) if opener else plain as stream:
                yield stream
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise UserError(f"{path} cannot be read ({first_line(error)}). Save or copy it again.") from None


def first_bytes(path: Path, count: int) -> bytes:
    """The start of a file, after decompression."""
    with open_bytes(path) as stream:
        return stream.read(count)


class TextFile:
    """A file of text in UTF-8, UTF-16, UTF-32 or Windows-1252. Making one reads the file through, to check that."""

    def __init__(self, path: Path) -> None:
        self.path, start = path, first_bytes(path, 64)
        for magic, problem in _NOT_TEXT.items():
            if start.startswith(magic):
                raise UserError(f"{path} {problem}.")
        # Not a statistical detector such as charset-normalizer, which takes some valid UTF-8 for other encodings.
        self._encoding: str = json.detect_encoding(start)
        if self._encoding == "utf-8" and start.count(0) > len(start) / 3:
            self._encoding = "utf-16-le"  # without a byte-order mark, and the first letter is not a Latin one
        if (line := self._first_bad_line()) is None:
            return
        # With a single letter in UTF-8, the file is damaged or pieced together, and a guess would garble that letter.
        is_legacy = self._encoding == "utf-8" and not self._has_utf_8()
        self._encoding = "cp1252"
        if not is_legacy or self._first_bad_line():
            raise UserError(
                f"{path}, line {line} is not text in UTF-8, UTF-16 or Windows-1252, or not in the same as the other "
                "lines. Save the file as UTF-8."
            )
        logger.warning("%s is not UTF-8, and is read as Windows-1252.", path)

    @contextmanager
    def open(self) -> Iterator[IO[str]]:
        """Streams the text from its start. Every kind of line end becomes a line feed."""
        with open_bytes(self.path) as stream, io.TextIOWrapper(stream, self._encoding) as text:
            yield text

    def _blocks(self) -> Iterator[bytes]:
        with open_bytes(self.path) as stream:
            yield from iter(lambda: stream.read(_BLOCK_BYTES), b"")
        yield b""

    def _has_utf_8(self) -> bool:
        return any(_UTF_8_LETTER.search(block) for block in self._blocks() if not block.isascii())

    def _first_bad_line(self) -> int | None:
        decoder, line = codecs.getincrementaldecoder(self._encoding)(), 1
        for block in self._blocks():
            try:
                text = decoder.decode(block, final=not block)
            except UnicodeDecodeError as error:
                return line + error.object.count(b"\n", 0, error.start)
            if "\0" in text:
                line += text.count("\n", 0, text.index("\0"))
                raise UserError(f"{self.path}, line {line} holds a NUL character. Remove it, or give a file of text.")
            line += text.count("\n")
        return None
