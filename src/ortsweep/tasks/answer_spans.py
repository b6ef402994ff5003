"""Finds the best answer in a question's windows, and compares it with the true ones as SQuAD does."""

import json
import re
import string
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ortsweep.data.readers.question_windows import NULL_PLACE, QUESTION, TEXTS, TOKEN_ENDS, TOKEN_STARTS
from ortsweep.data.shards.pb import Batch
from ortsweep.data.shards.reader import Shards

_WITHOUT_PUNCTUATION = str.maketrans("", "", string.punctuation)


class Choice(NamedTuple):
    """A window's best answer. A score is the sum of a start's logit and an end's."""

    score: float
    null_score: float  # that there is no answer
    start: float  # in the context's characters
    end: float


def choices_in(logits: np.ndarray, places: Batch, description: Mapping[str, Any]) -> np.ndarray:
    """Returns a row with the `Choice` of each window. `logits` is [windows, tokens, 2]."""
    rows, length = np.arange(len(logits)), logits.shape[1]
    longest, in_context = min(description["longest_answer"], length), places[TOKEN_STARTS][:, :length] >= 0
    starts, ends = (np.where(in_context, logits[..., side].astype(np.float64), -np.inf) for side in range(2))
    following = sliding_window_view(np.pad(ends, [(0, 0), (0, longest - 1)], constant_values=-np.inf), longest, 1)
    scores = starts + following.max(2)
    first = scores.argmax(1)
    last = (first + following[rows, first].argmax(1)).clip(max=length - 1)
    offsets = places[TOKEN_STARTS][rows, first], places[TOKEN_ENDS][rows, last]
    return np.column_stack([scores[rows, first], logits[rows, places[NULL_PLACE]].sum(1), *offsets])


def best_of(choices: np.ndarray, description: Mapping[str, Any]) -> tuple[int, slice | None]:
    """Returns the window that decides a question, and the answer's characters. None says that there is no answer.

    A window that lacks the answer says so too. So only the one that is least sure of that counts.
    """
    best, least_sure = int(choices[:, 0].argmax()), int(choices[:, 1].argmin())
    choice = Choice(*choices[best])
    if description["has_unanswerable"] and Choice(*choices[least_sure]).null_score > choice.score:
        return least_sure, None
    return best, slice(int(choice.start), int(choice.end))


class SpanAnswers:
    """The `Answers` to the questions of held-out shards."""

    def __init__(self, description: Mapping[str, Any], shards: Shards) -> None:
        self._description, self._shards = description, shards

    def choices(self, samples: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        places = self._shards.read(samples, (TOKEN_STARTS, TOKEN_ENDS, NULL_PLACE))
        return choices_in(outputs, places, self._description)

    def texts(self, choices: np.ndarray) -> tuple[list[str], list[list[str]]]:
        samples, found, true = np.arange(len(choices)), [], []
        questions = self._shards.read(samples, (QUESTION,))[QUESTION]
        for own in np.split(samples, np.flatnonzero(np.diff(questions)) + 1):
            window, span = best_of(choices[own], self._description)
            text, first, answers = json.loads(self._shards.read(own[[window]], (TEXTS,))[TEXTS].tobytes())
            found.append(text[span.start - first : span.stop - first].strip() if span else "")
            true.append(answers)
        return found, true

    def figures(self, found: Sequence[str], true: Sequence[Sequence[str]]) -> dict[str, float]:
        """Each question counts by the true answer that suits it best."""
        matches, f1s = [], []
        for words, answers in zip(map(_words, found), true, strict=True):
            wanted = list(filter(None, map(_words, answers))) or [[]]
            matches.append(words in wanted)
            f1s.append(max(_f1(words, each) for each in wanted))
        return {"exact_match": float(np.mean(matches)), "answer_f1": float(np.mean(f1s))}


def _words(text: str) -> list[str]:
    return re.sub(r"\b(?:an?|the)\b", " ", text.lower().translate(_WITHOUT_PUNCTUATION)).split()


def _f1(found: list[str], true: list[str]) -> float:
    return 2 * (Counter(found) & Counter(true)).total() / (len(found) + len(true)) if found or true else 1.0
