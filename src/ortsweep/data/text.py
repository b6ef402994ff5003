"""Plain text as windows of characters, each labelled with the characters that follow."""

import itertools
import logging
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ortsweep.config.settings import Data
from ortsweep.data.feed import IGNORED_LABEL, LABELS
from ortsweep.data.pb import Batch
from ortsweep.data.source import CHUNK_VALUES, Source, encoding_of
from ortsweep.errors import UserError

logger = logging.getLogger(__name__)


def read_text(files: dict[str, list[Path]], data: Data) -> Source:
    texts = {part: "".join(map(_read, paths)) for part, paths in files.items()}
    if "test" not in texts and data.test_fraction:
        cut = int(len(texts["train"]) * (1 - data.test_fraction))
        texts = {"train": texts["train"][:cut], "test": texts["train"][cut:]}
    if len(texts["train"]) <= data.context:
        raise UserError(
            f"`data.context: {data.context}` is too long for a training text of {len(texts['train'])} characters. "
            "Lower it, or give more text."
        )
    vocabulary = sorted(set().union(*texts.values()))
    # Test windows never overlap, so that each character is predicted once.
    strides = {"train": data.stride or data.context, "test": data.context}
    chunks = (
        (part, chunk)
        for part, text in texts.items()
        for chunk in _windows(_code_points(text), _code_points("".join(vocabulary)), data.context, strides[part])
    )
    return Source(chunks, {"vocabulary": vocabulary})


def _read(path: Path) -> str:
    encoding = encoding_of(path)
    if encoding == "cp1252":
        logger.warning("%s is not UTF-8, and is read as Windows-1252.", path)
    return unicodedata.normalize("NFC", path.read_text(encoding))


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


def _windows(characters: np.ndarray, vocabulary: np.ndarray, context: int, stride: int) -> Iterator[Batch]:
    whole = sliding_window_view(characters, context + 1)[::stride] if len(characters) > context else characters[:0]
    step = max(1, CHUNK_VALUES // context)
    pieces = (whole[first : first + step] for first in range(0, len(whole), step))

    # The text's end goes into a last window, padded with labels that are ignored.
    rest = characters[len(whole) * stride :]
    for piece in itertools.chain(pieces, [rest[np.newaxis]] if len(rest) > 1 else []):
        tokens = np.searchsorted(vocabulary, piece).astype(np.int64)
        padding = [(0, 0), (0, context + 1 - tokens.shape[1])]
        yield {
            "input_ids": np.pad(tokens[:, :-1], padding),
            LABELS: np.pad(tokens[:, 1:], padding, constant_values=IGNORED_LABEL),
        }
