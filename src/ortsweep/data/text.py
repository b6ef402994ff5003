"""Plain text as windows of characters, each labelled with the characters that follow."""

import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ortsweep.config.data import Data
from ortsweep.data.feed import IGNORED_LABEL, LABELS
from ortsweep.data.pb import Batch
from ortsweep.data.source import CHUNK_VALUES, Source, encoding_of_text, stretches
from ortsweep.errors import UserError


def read_text(files: dict[str, list[Path]], data: Data) -> Source:
    texts = {part: "".join(map(read_file, paths)) for part, paths in files.items()}
    texts |= {part: texts["train"][start:end] for part, (start, end) in stretches(len(texts["train"]), data).items()}
    vocabulary = sorted(set().union(*texts.values()))
    known = _code_points("".join(vocabulary))
    streams = {part: _code_points(text) for part, text in texts.items()}
    chunks = windows_of(streams, data, "characters", lambda piece: np.searchsorted(known, piece))
    return Source(chunks, {"vocabulary": vocabulary})


def read_file(path: Path) -> str:
    return unicodedata.normalize("NFC", path.read_text(encoding_of_text(path)))


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


def windows_of(
    streams: dict[str, np.ndarray], data: Data, unit: str, to_ids: Callable[[np.ndarray], np.ndarray] = np.asarray
) -> Iterator[tuple[str, Batch]]:
    if len(streams["train"]) <= data.context:
        raise UserError(
            f"`data.context: {data.context}` is too long for a training text of {len(streams['train'])} {unit}. "
            "Lower it, or give more text."
        )
    # Test windows never overlap, so that each character or token is predicted once.
    strides = {"train": data.stride or data.context, "validation": data.context, "test": data.context}
    for part, stream in streams.items():
        for piece in _pieces(stream, data.context, strides[part]):
            tokens = to_ids(piece).astype(np.int64)
            padding = [(0, 0), (0, data.context + 1 - tokens.shape[1])]
            labels = np.pad(tokens[:, 1:], padding, constant_values=IGNORED_LABEL)
            yield part, {"input_ids": np.pad(tokens[:, :-1], padding), LABELS: labels}


def _pieces(stream: np.ndarray, context: int, stride: int) -> Iterator[np.ndarray]:
    whole = sliding_window_view(stream, context + 1)[::stride] if len(stream) > context else stream[:0]
    step = max(1, CHUNK_VALUES // context)
    yield from (whole[first : first + step] for first in range(0, len(whole), step))
    # The text's end goes into a last window, which is padded with labels that are ignored.
    if len(rest := stream[len(whole) * stride :]) > 1:
        yield rest[np.newaxis]
