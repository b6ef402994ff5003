"""Which columns of a CoNLL file hold the words and the tags. Its first sentences tell, or else the user is asked."""

import itertools
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from ortsweep.data.readers.names import key_of
from ortsweep.errors import UserError

USUAL_WORDS = ("words", "tokens", "text", "sentence")
USUAL_TAGS = ("tags", "ner_tags", "labels", "label")
NO_WORD = re.compile(r"\d+[-.]\d+")  # as its number in CoNLL-U: 1-2 repeats words, and the text leaves out 1.1

_WORD_NAMES = ("words", "word", "tokens", "token", "form", "text")
_TAG_NAMES = (*USUAL_TAGS, "tag", "ner_tag", "ner", "ne", "entity", "iob", "bio", "upos", "pos", "pos_tags", "pos_tag")
_ENTITY_TAG = re.compile(r"O|-100|[BIESLU]([-_].+)?|o|[bieslu][-_].+")
_NUMBER = re.compile(r"-?\d+([-.:_]\d+)?\.?")
_OF_CONLL_U = 10  # columns: the word's number, the word, its lemma, its part of speech, and so on
_ROWS_FOR_A_HABIT = 10

Row = list[str]


class Wanted(NamedTuple):
    """What is known of a file before it is read."""

    text: Sequence[str] = ()  # `data.text`
    label: Sequence[str] = ()  # `data.label`
    classes: Collection[str] = ()  # of a trained model. Then the file needs no tags


class Layout(NamedTuple):
    """The places of a file's columns, from 0."""

    places: dict[str, int]  # under each name that a column has
    counter: int | None  # of the one that numbers the words


class _Column:
    def __init__(self, sentences: list[list[Row]], place: int) -> None:
        self.place, self._runs = place, [[row[place] for row in rows] for rows in sentences]
        self.cells = list(itertools.chain(*self._runs))
        self.values = set(self.cells)
        self.is_numbers = all(map(_NUMBER.fullmatch, self.values))
        self.is_entities = _are_entity_tags(self.values)

    def counts(self) -> bool:
        """Whether it numbers the words."""
        if not self.is_numbers:
            return False
        runs = [[int(cell.rstrip(".")) for cell in run if re.fullmatch(r"\d+\.?", cell)] for run in self._runs]
        pairs = [pair for run in runs for pair in itertools.pairwise(run)]
        restarts = [after for before, after in pairs if after != before + 1]
        firsts = {*restarts, *(number for run in runs for number in run[:1])}
        return any(runs) and 2 * len(restarts) <= len(pairs) and (firsts in ({0}, {1}) or bool(pairs and not restarts))

    def names_sentences(self) -> bool:
        return all(len(set(run)) == 1 for run in self._runs) and len(self.cells) > len(self._runs)


def _are_entity_tags(values: Collection[str]) -> bool:
    return all(map(_ENTITY_TAG.fullmatch, values)) and any(each in ("O", "o") or len(each) > 2 for each in values)


def is_header(first: Row, below: list[Row], wanted: Wanted) -> bool:
    """Whether the first row has a name of the tags that is no tag, or breaks a habit of the rows below."""
    below = [row for row in below if row != first]  # files that were joined repeat it
    names = {*_TAG_NAMES, *(key_of(name) for name in wanted.label if not name.isdecimal())}
    if len(first) < 2 or _are_entity_tags(first[-1:]):
        return False
    for place, cell in enumerate(first):
        values = {row[place] for row in below}
        has_habit = len(below) >= _ROWS_FOR_A_HABIT and cell[:1].isalpha()
        if cell not in values and (
            # POS and NE are also parts of speech, and "label" is a word.
            (key_of(cell) in names and ((place and not cell.isupper()) or set(map(key_of, first)) & set(_WORD_NAMES)))
            or (len(below) > 1 and len(values) > 1 and _are_entity_tags(values) and not _ENTITY_TAG.fullmatch(cell))
            or (has_habit and all(map(_NUMBER.fullmatch, values)))
            or (has_habit and place and not cell.isupper() and all(map(str.isupper, values)))
        ):
            return True
    return False


def is_title(first: Row, second: Row, below: list[Row]) -> bool:
    """Whether the second row names both the words and the tags, and the first is no word with a known tag."""
    keys = set(map(key_of, second))
    is_named = not keys.isdisjoint(_WORD_NAMES) and not keys.isdisjoint(_TAG_NAMES)
    return is_named and is_header(second, below, Wanted()) and all(row[-1] != first[-1] for row in below)


def layout_of(sentences: list[list[Row]], header: Row, wanted: Wanted, path: Path) -> Layout:
    """The settings come first, then the header's names, then what the columns hold. Raises UserError if in doubt."""
    columns = [_Column(sentences, place) for place in range(len(sentences[0][0]))]
    places = {str(each.place + 1): each.place for each in columns}
    places |= {name: place for place, name in enumerate(header) if name}
    by_key = {key_of(name): columns[place] for name, place in places.items()}

    def named(names: Sequence[str], but: _Column | None = None) -> _Column | None:
        return next((by_key[key] for key in map(key_of, names) if by_key.get(key, but) is not but), None)

    words, tags = named(wanted.text), named(wanted.label)
    if words and words is tags:
        raise UserError(f"{path}: `data.text` and `data.label` name the same column. Change one.")
    words = words or named(_WORD_NAMES, but=tags)
    tags = tags or named(_TAG_NAMES, but=words)
    # Numbers further right may be tags, and a single column can only be words.
    leading = itertools.takewhile(lambda each: each.is_numbers and each not in (words, tags), columns[:-1])
    counter = next((each for each in leading if each.counts()), None)
    free = [each for each in columns[counter.place + 1 if counter else 0 :] if each not in (words, tags)]
    if counter and len(columns) == _OF_CONLL_U and not counter.place:
        words, tags = words or columns[1], tags or columns[3]
    elif wanted.classes:
        free = [each for each in free if not each.values <= set(wanted.classes)] or free
        words = words or (free[0] if len(free) == 1 else _words_among(free, free))
    elif len(columns) == 1:
        words = columns[0]
    else:
        tags = tags or _tags_among(free, has_words=bool(words), is_numbered=bool(counter))
        free = [each for each in free if each is not tags]
        # With the tags first, no custom says which of several columns holds the words.
        if not words and tags and free and (len(free) == 1 or tags.place > free[0].place):
            words = _words_among(free, [*free, *([] if wanted.label else [tags])])
        words = words if tags else None
    if not words:
        shown = "; ".join(f"{each.place + 1}: {' '.join(each.cells[:3])}" for each in columns)
        remedy = "Set `data.text` and `data.label` to their numbers" if not wanted.classes else "Give only the words"
        raise UserError(f"{path}: which columns hold the words and the tags? They start with ({shown}). {remedy}.")
    places |= {"words": words.place} | ({"tags": tags.place} if tags else {})
    return Layout(places, counter.place if counter else None)


def _tags_among(free: list[_Column], has_words: bool, is_numbered: bool) -> _Column | None:
    """The last column, unless the file speaks against it. Numbered files have no such custom for several tags."""
    if not free:
        return None
    first, last, of_entities = free[0], free[-1], [each for each in free if each.is_entities]
    is_usual = has_words or not is_numbered
    if last.is_entities:
        return last if is_usual or len(of_entities) == 1 else None
    if first.is_entities and not has_words:
        return first
    is_lemmas = len(free) > 2 and 2 * sum(map(str.__eq__, first.cells, last.cells)) > len(last.cells)
    return None if is_lemmas or last.values <= {"_", "-"} or (len(free) > 2 and not is_usual) else last


def _words_among(free: list[_Column], rivals: list[_Column]) -> _Column | None:
    """The first column, unless it looks like identifiers, or like tags beside a column that looks more like words."""
    if not free:
        return None
    first = free[0]
    if len(free) > 1 and (first.is_numbers or first.names_sentences()):
        return None
    for other in (each for each in rivals if each is not first and not each.is_entities and not each.is_numbers):
        is_capitals = not any(map(_has_lower_case, first.values)) and any(map(_has_lower_case, other.values))
        is_like_tags = is_capitals and any(map(str.isupper, first.values)) and len(other.values) >= len(first.values)
        if is_like_tags or len(other.values) > 1.25 * len(first.values):
            return None
    return first


def _has_lower_case(cell: str) -> bool:
    return cell != cell.upper()
