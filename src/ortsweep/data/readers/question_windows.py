"""Makes a sample of a question and a window of its context. A long context has several, which overlap."""

import json
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ortsweep.data.loader.feed import IGNORED_LABEL, LABELS
from ortsweep.data.readers.questions import Question
from ortsweep.data.readers.rows import in_groups
from ortsweep.data.readers.text import ATTENTION_MASK, INPUT_IDS, TOKEN_TYPE_IDS
from ortsweep.data.readers.tokenized import filled
from ortsweep.data.shards.pb import Batch
from ortsweep.data.tokenizer import TOKENIZING

START, END = 1, 2  # the labels of an answer's first and last token. One that is both has their sum
# Further tensors, from which an answer's text is put together. The training samples have none of them.
QUESTION = "question"  # a number that all of its windows share
NULL_PLACE = "null_place"  # of the token that stands for no answer
TOKEN_STARTS, TOKEN_ENDS = "token_starts", "token_ends"  # in the context's characters, or -1 for other tokens
TEXTS = "texts"  # the window's part of the context, where that starts, and the true answers: JSON, padded with spaces

_QUESTIONS_AT_ONCE = 64


class Window(NamedTuple):
    """One sample."""

    question: Question
    tokens: dict[str, np.ndarray]  # the model's inputs, TOKEN_STARTS and TOKEN_ENDS
    null_place: int
    answer: tuple[int, int] | None  # the places of its first and last token, if the window holds all of it

    def texts(self) -> bytes:
        """Returns the content of TEXTS."""
        starts, ends = self.tokens[TOKEN_STARTS], self.tokens[TOKEN_ENDS]
        first, answers = int(starts[starts >= 0].min()), [each.text for each in self.question.answers]
        return json.dumps([self.question.context[first : ends.max()], first, answers], ensure_ascii=False).encode()


class Windowing(NamedTuple):
    """How questions become samples. `context` and `stride` are the keys of `data`."""

    tokenizer: Any
    context: int
    stride: int | None

    @property
    def fillers(self) -> dict[str, int]:
        """The value that pads each tensor of tokens."""
        of_model = {INPUT_IDS: self.tokenizer.pad_token_id or 0, ATTENTION_MASK: 0}
        of_model |= {TOKEN_TYPE_IDS: 0} if TOKEN_TYPE_IDS in self.tokenizer.model_input_names else {}
        return of_model | {LABELS: IGNORED_LABEL}

    def windows(self, questions: Iterable[Question]) -> Iterator[list[Window]]:
        """Yields each question's windows. One that leaves its context less than a quarter of a sample has none."""
        for group in in_groups(questions, _QUESTIONS_AT_ONCE):
            texts = [each.text for each in group], [each.context for each in group]
            with TOKENIZING:
                encoded = self.tokenizer(*texts, return_attention_mask=True, return_offsets_mapping=True, verbose=False)
            for row, question in enumerate(group):
                tokens = {name: np.array(encoded[name][row], np.int64) for name in self.fillers if name != LABELS}
                in_context = np.array([each == 1 for each in encoded.sequence_ids(row)], bool)
                offsets = np.array(encoded["offset_mapping"][row], np.int64).reshape(-1, 2)
                if not question.context.isascii():
                    offsets[:, 1] = [_after_marks(question.context, end) for end in offsets[:, 1].tolist()]
                tokens |= zip((TOKEN_STARTS, TOKEN_ENDS), np.where(in_context, offsets.T, -1), strict=True)
                yield self._cut(question, tokens, np.flatnonzero(in_context))

    def _cut(self, question: Question, tokens: dict[str, np.ndarray], of_context: np.ndarray) -> list[Window]:
        length = len(tokens[INPUT_IDS])
        room = self.context - (length - len(of_context))
        if not len(of_context) or room < min(self.context / 4, len(of_context)):
            return []
        first, end = of_context[0], of_context[-1] + 1
        step = min(self.stride, room) if self.stride else room - min(self.context // 3, room // 2)
        bounds = [(start, min(start + room, end)) for start in range(first, max(end - room, first) + step, step)]

        def is_within(span: tuple[int, int], bound: tuple[int, int]) -> bool:
            return bound[0] <= span[0] and span[1] < bound[1]

        spans = filter(None, (_tokens_of(each.span, tokens) for each in question.answers if each.span))
        span = next((span for span in spans if any(is_within(span, each) for each in bounds)), None)
        windows = []
        for start, stop in bounds:
            own = {name: np.concatenate([x[:first], x[start:stop], x[end:]]) for name, x in tokens.items()}
            answer = span if span and is_within(span, (start, stop)) else None
            answer = answer and (answer[0] - start + first, answer[1] - start + first)
            windows.append(Window(question, own, int(np.argmax(own[INPUT_IDS] == self.tokenizer.cls_token_id)), answer))
        return windows

    def batch(self, windows: Sequence[Window], length: int | None = None) -> Batch:
        """Returns the model's inputs and the labels, padded to `length` or else to the longest window."""
        length, fillers = length or max(len(each.tokens[INPUT_IDS]) for each in windows), self.fillers
        batch = {name: _stacked(windows, name, length, x) for name, x in fillers.items() if name != LABELS}
        labels = np.zeros((len(windows), length), np.int64)
        for row, window in zip(labels, windows, strict=True):
            np.add.at(row, list(window.answer or [window.null_place] * 2), [START, END])
        return batch | {LABELS: np.where(labels, labels, IGNORED_LABEL)}


def places_in(windows: Sequence[Window], length: int) -> Batch:
    """Returns the tensors that say which tokens can be an answer."""
    offsets = {name: _stacked(windows, name, length, -1).astype(np.int32) for name in (TOKEN_STARTS, TOKEN_ENDS)}
    return offsets | {NULL_PLACE: np.array([each.null_place for each in windows])}


def _stacked(windows: Sequence[Window], name: str, length: int, filler: int) -> np.ndarray:
    return filled([each.tokens[name].tolist() for each in windows], length, filler)


def _after_marks(context: str, end: int) -> int:
    """A tokenizer that strips or composes accents ends a token before its last letter's marks."""
    while end < len(context) and unicodedata.category(context[end]) == "Mn":
        end += 1
    return end


def _tokens_of(span: tuple[int, int], tokens: dict[str, np.ndarray]) -> tuple[int, int] | None:
    """The first and the last that overlap these characters."""
    places = np.flatnonzero((tokens[TOKEN_ENDS] > span[0]) & (tokens[TOKEN_STARTS] < span[1]))
    return (int(places[0]), int(places[-1])) if len(places) else None
