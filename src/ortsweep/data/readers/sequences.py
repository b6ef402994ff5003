"""A language model's samples from sequences that must stay whole, such as conversations: one in each, or several."""

import bisect
import functools
import itertools
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ortsweep.config.data import PARTS, Data
from ortsweep.data.context import length_to_fill, length_to_hold
from ortsweep.data.loader.feed import LABELS
from ortsweep.data.readers.flags import FIRST, UNCOUNTED, bare, without_flags
from ortsweep.data.readers.source import SampleRange, Source, Workers, steps
from ortsweep.data.readers.text import ATTENTION_MASK, INPUT_IDS, Spool, size_of_tokens
from ortsweep.data.shards.pb import Batch
from ortsweep.data.split import Assignment, assign_samples
from ortsweep.errors import UserError

logger = logging.getLogger(__name__)

# Why rows are left out, by their keys in dataset.json.
_FLAWS = {
    "without_answer": "have no answer within {context}",
    "equal": "have two equal answers",
    "cut_to_equal": "have answers that differ only beyond {context}",
}


@dataclass(frozen=True)
class Encoding:
    """How rows become samples."""

    noun: str  # what a row holds, in the plural
    tokens_of: Callable[[Batch], list[np.ndarray]]  # with the flag UNCOUNTED, `together` of them for each row
    padding: int
    packs: bool
    together: int = 1  # a row in which those are equal is left out
    has_labels: bool = True


class _Samples:
    """Those that one file gives to one part. They wait on disk without their padding."""

    def __init__(self, spool: Spool, data: Data, encoding: Encoding) -> None:
        self._spool, self._data, self._encoding = spool, data, encoding
        self.ends = [0]  # of the samples in the spool
        self._groups = [0]  # the ends of those that were added together, as places in `ends`
        self.counts: Counter[str] = Counter()
        self.longest = 0

    def add(self, rows: Batch) -> None:
        context, whole = self._data.context, self._encoding.tokens_of(rows)
        cut = [np.concatenate([each[:1] | FIRST | UNCOUNTED, each[1:context]]) for each in whole]
        kept, together = list[np.ndarray](), self._encoding.together
        for row in (slice(first, first + together) for first in range(0, len(whole), together)):
            flaw = self._flaw_of(whole[row], cut[row])
            self.counts.update(["read", *["truncated"] * (max(map(len, whole[row])) > context), *filter(None, [flaw])])
            kept += [] if flaw else cut[row]
        self.longest = max(self.longest, *map(len, whole))
        if kept:
            self._append(kept)

    def _append(self, samples: list[np.ndarray]) -> None:
        self.ends += (self.ends[-1] + np.cumsum([len(each) for each in samples])).tolist()
        self._groups.append(len(self.ends) - 1)
        self._spool.append(np.concatenate(samples))

    def packed(self, spool: Spool, context: int) -> "_Samples":
        """Returns the samples that these fill. Only those that were added together share one."""
        packed = _Samples(spool, self._data, self._encoding)
        for first, last in itertools.pairwise(self._groups):
            start, *cuts, end = self.ends[first : last + 1]
            packed._append(_packed(np.split(self._spool.read(start, end), [cut - start for cut in cuts]), context))
        return packed

    def _flaw_of(self, whole: list[np.ndarray], cut: list[np.ndarray]) -> str | None:
        """Returns the one of _FLAWS for which a row is left out."""
        if whole[1:] and np.array_equal(bare(whole[0]), bare(whole[1])):
            return "equal"
        if self._encoding.has_labels and any((each & UNCOUNTED).all() for each in cut):
            return "without_answer"
        return "cut_to_equal" if cut[1:] and np.array_equal(bare(cut[0]), bare(cut[1])) else None

    def __len__(self) -> int:
        return (len(self.ends) - 1) // self._encoding.together

    def chunks(self, context: int) -> Iterator[Batch]:
        together = self._encoding.together
        for run in steps(len(self), context * together):
            ends = self.ends[run.start * together : run.stop * together + 1]
            is_text = np.arange(context + 1) < np.diff(ends)[:, np.newaxis]
            tokens = np.full(is_text.shape, self._encoding.padding | FIRST | UNCOUNTED, np.int64)
            tokens[is_text] = self._spool.read(ends[0], ends[-1])
            batch = {INPUT_IDS: tokens[:, :-1], ATTENTION_MASK: is_text[:, :-1].astype(np.int64), LABELS: tokens[:, 1:]}
            batch = without_flags(batch, self._data.separate_documents)
            batch = {name: x for name, x in batch.items() if name != LABELS or self._encoding.has_labels}
            yield batch if together == 1 else {name: x.reshape(-1, together, x.shape[1]) for name, x in batch.items()}


def whole_sequences(rows: Source, data: Data, workers: Workers, encoding: Encoding) -> Source:
    """Tokenizes the rows, truncates them to `data.context`, and leaves out those in which the loss counts nothing.

    The rows are split first, so the same ones are held out at any length, packed or not.
    """

    def spooled(assignment: Assignment) -> dict[str, _Samples]:
        samples = {part: _Samples(Spool(workers.scratch), data, encoding) for part in PARTS}
        for part, chunk in assignment.chunks(workers):
            samples[part].add(chunk)
        return samples

    assignments = assign_samples(rows, data)
    total = sum(each.sample_range.samples for each in assignments)
    of_files = workers.map(f"{encoding.noun} tokenized", spooled, {"": assignments}, total)[""]
    parts = {part: [each[part] for each in of_files] for part in PARTS}
    counts = {part: _report(part, each, data, encoding.noun) for part, each in parts.items()}
    facts = rows.facts | ({"packed": encoding.packs} if encoding.has_labels else {})
    facts |= {"rows": {part: each for part, each in counts.items() if each}}
    context = data.context
    if data.is_limit():
        context = length_to_hold(np.concatenate([np.diff(x.ends) for each in parts.values() for x in each]), data)
        if encoding.packs:
            context = max(context, length_to_fill(sum(each.ends[-1] for each in parts["train"]), data))
        facts["context"] = context
    if encoding.packs:
        parts = workers.map("files packed", lambda each: each.packed(Spool(workers.scratch), context), parts)
    sample_ranges = {
        part: [SampleRange(len(x), functools.partial(x.chunks, context)) for x in each] for part, each in parts.items()
    }
    return Source(sample_ranges, facts, together=encoding.together, is_split=True, size=size_of_tokens(data, tensors=3))


def _packed(sequences: Sequence[np.ndarray], context: int) -> list[np.ndarray]:
    """Puts each sequence, from the longest down, into the fullest sample that has room for it."""
    samples: list[list[np.ndarray]] = []
    rooms: list[tuple[int, int]] = []  # each sample's free places and its number, in order
    for sequence in sorted(sequences, key=len, reverse=True):
        if (place := bisect.bisect_left(rooms, (len(sequence), 0))) == len(rooms):
            rooms.append((context, len(samples)))
            samples.append([])
        room, number = rooms.pop(place)
        samples[number].append(sequence)
        bisect.insort(rooms, (room - len(sequence), number))
    return [np.concatenate(each) for each in samples]


def _report(part: str, samples: list[_Samples], data: Data, noun: str) -> dict[str, int]:
    """Warns of what a part has lost, and returns the counts. Raises UserError if nothing is left of it."""
    counts: Counter[str] = Counter()
    for each in samples:
        counts.update(each.counts)
    which = f"the {counts['read']:,} {part.replace('train', 'training')} {noun} in {getattr(data, part) or data.train}"
    context, longest = data.shown(), max(each.longest for each in samples)
    if counts and counts["without_answer"] == counts["read"]:
        remedy = "Shorten them" if data.is_limit() else "Raise it"
        remedy = remedy if counts["truncated"] else "Give each a turn of the assistant"
        raise UserError(f"None of {which} has an answer within {context}. {remedy}. The longest has {longest} tokens.")
    if counts["truncated"]:
        logger.warning(
            "%d of %s were truncated to %s. The longest has %d tokens.", counts["truncated"], which, context, longest
        )
    flaws = {words.format(context=context): counts[flaw] for flaw, words in _FLAWS.items() if counts[flaw]}
    if flaws and sum(flaws.values()) == counts["read"]:
        raise UserError(f"All of {which} {' or '.join(flaws)}, so there is nothing to learn from.")
    for words, count in flaws.items():
        logger.warning("%d of %s %s, and are left out.", count, which, words)
    return dict.fromkeys(["read", "truncated", "without_answer"], 0) | counts if counts else {}
