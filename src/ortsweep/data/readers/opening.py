"""Opens a file as bytes or as text, however it is compressed or encoded."""

import bz2
import codecs
import gzip
import io
import logging
import lzma
import math
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import IO, Any, cast

import charset_normalizer

from ortsweep.errors import UserError, first_line

logger = logging.getLogger(__name__)

ZIP = b"PK\x03\x04"  # how an archive starts, and so a workbook
_BLOCK_BYTES = 1 << 16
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
_CUT_LETTER = re.compile(rb"([\x80-\xff]|[\xd8-\xdb].)\Z", re.DOTALL)
_ESCAPES = re.compile(rb"[\0\x1b]")  # UTF-16 and ISO-2022 may be valid as UTF-8, but then have these
_WINDOWS, _WITHOUT_MARK = "cp1252", ("utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be")
_REMEDY = "Save the file as UTF-8, or name its encoding in `data.encoding`, or for `ortsweep predict` in --encoding."
_FAULT, _AS_FAULT = "\udfff", "ortsweep.fault"  # no text holds half of a surrogate pair
codecs.register_error(_AS_FAULT, lambda error: (_FAULT, cast(UnicodeDecodeError, error).end))

_stated_encoding: ContextVar[str | None] = ContextVar("encoding", default=None)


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


@contextmanager
def reading_as(encoding: str | None) -> Iterator[None]:
    """Makes `data.encoding` hold for every text file that is opened within, whichever reader does that."""
    token = _stated_encoding.set(encoding)
    try:
        yield
    finally:
        _stated_encoding.reset(token)


class TextFile:
    """A file of text. Making one finds its encoding, and reads the file through to check that."""

    def __init__(self, path: Path) -> None:
        self.path, sample, stated = path, _sample_of(path), _stated_encoding.get()
        for magic, problem in _NOT_TEXT.items():
            if sample.startswith(magic):
                raise UserError(f"{path} {problem}.")
        stated = None if stated in ("utf-16", "utf-32") else stated  # these leave the order of the bytes open
        self._encoding = _encoding_of(sample, stated)
        is_guessed = self._encoding == _WINDOWS and not stated
        self._check(stated, is_guessed)
        if is_guessed:
            logger.warning("%s is not UTF-8, and is read as Windows-1252. If that is wrong, set `data.encoding`.", path)

    @contextmanager
    def open(self, errors: str = "strict") -> Iterator[IO[str]]:
        """Streams the text from its start. Every kind of line end becomes a line feed."""
        with open_bytes(self.path) as stream, io.TextIOWrapper(stream, self._encoding, errors) as text:
            yield text

    def _check(self, stated: str | None, is_guessed: bool) -> None:
        line = 1
        with self.open(errors=_AS_FAULT) as text:
            while block := text.read(_BLOCK_BYTES):
                if (place := block.find("\0")) >= 0:
                    line += block.count("\n", 0, place)
                    raise UserError(f"{self.path}, line {line} holds a NUL character. Remove it. {_REMEDY}")
                if (place := block.find(_FAULT)) >= 0:
                    line += block.count("\n", 0, place)
                    raise UserError(
                        f"{self.path}, line {line} is not text in UTF-8, UTF-16 or {stated or 'Windows-1252'}, or not "
                        f"in the same as the other lines. {_REMEDY}"
                    )
                if is_guessed and _UTF_8_LETTER.search(block.encode(_WINDOWS)):
                    # The file is pieced together, and that letter would be garbled. This names the first other line.
                    self._encoding = "utf_8"
                    self._check(stated, is_guessed=False)
                line += block.count("\n")


def _sample_of(path: Path) -> bytes:
    """The first block, and a few with more than ASCII. They end between letters, in any kind of Unicode."""
    sample = bytearray()
    with open_bytes(path) as stream:
        while len(sample) < 16 * _BLOCK_BYTES and (block := stream.read(4 * _BLOCK_BYTES)):
            if not sample or not block.isascii():
                sample += block
                while _CUT_LETTER.search(sample[-2:]) and (more := stream.read(4)):
                    sample += more
    return bytes(sample)


def _encoding_of(sample: bytes, stated: str | None) -> str:
    """Unicode comes first, so one `data.encoding` also suits the files that are saved as UTF-8."""
    # On short texts and symbols the library's ranking prefers garbled readings, so it only breaks ties here.
    usual = ["utf_8", "utf_16", "utf_32", _WINDOWS, *(_WITHOUT_MARK if b"\0" in sample else ())]
    matches = charset_normalizer.from_bytes(sample, cp_isolation=usual, threshold=math.inf, preemptive_behaviour=False)
    found = min(matches, key=lambda x: (not x.bom, "\n" not in str(x), x.encoding == _WINDOWS), default=None)
    if found is None or (stated and not found.bom and (found.encoding != "utf_8" or _ESCAPES.search(sample))):
        return stated or "utf_8"
    return "utf_8_sig" if found.encoding == "utf_8" else found.encoding
