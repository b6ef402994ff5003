"""Giving each word of a sentence a tag, as for named entities or parts of speech."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ortsweep.config.data import format_of
from ortsweep.data.convert import Conversion
from ortsweep.data.loader.feed import IGNORED_LABEL, LABELS
from ortsweep.data.pretrained_classes import in_pretrained_order
from ortsweep.data.readers.conll import is_tagged
from ortsweep.data.readers.conll_columns import USUAL_WORDS, Wanted
from ortsweep.data.readers.conversations.records import Record
from ortsweep.data.readers.opening import TextFile
from ortsweep.data.readers.rows import choose_column, files_to_predict_on, identifiers_in, ranges_of_rows
from ortsweep.data.readers.source import Source
from ortsweep.data.readers.tagged import TaggedFiles, encode_tagged, encode_words, list_in, records_in
from ortsweep.data.readers.text import INPUT_IDS
from ortsweep.data.readers.tokenized import fillers_of, require_room_for_text
from ortsweep.data.readers.unlabelled import NewSamples
from ortsweep.data.tokenizer import load_stored_tokenizer, require_offsets
from ortsweep.errors import UserError
from ortsweep.tasks.entities import EntityScore
from ortsweep.tasks.task import Columns, Description, Prediction, Predictions, Score, TextTask

_WORD = re.compile(r"\w+(?:[-'\u2019.,]\w+)*|\S")  # of running text


class TokenClassification(TextTask):
    """A word's first token carries its tag. The loss and the metrics leave out its other tokens."""

    auto_class, auto_mapping = "AutoModelForTokenClassification", "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING"
    peft_type = "TOKEN_CLS"
    classifies = True

    def read_with(self, tokenizer: Any, conversion: Conversion) -> Source:
        files, data, tagged = conversion.files, conversion.data, TaggedFiles(conversion.data)
        require_offsets(tokenizer, conversion.tokenizer)
        require_room_for_text(data, tokenizer)
        ranges = ranges_of_rows(
            files,
            conversion.workers,
            tagged.sentences,
            lambda sentences: encode_tagged(sentences, classes, data.context, tokenizer),
            data.shown(),
        )
        assert conversion.tokenizer
        classes = in_pretrained_order(tagged.classes(files["train"]), conversion.tokenizer.folder)
        of_words, of_tags = tagged.columns[files["train"][0]]
        facts = {"columns": [of_words], "label": [of_tags], "classes": classes}
        return Source(ranges, facts, fillers=fillers_of(tokenizer) | {LABELS: IGNORED_LABEL})

    def score(self, description: Description) -> Score:
        return EntityScore(description["classes"])

    def predict(self, prediction: Prediction) -> Predictions:
        """Yields a row for each word."""
        prediction.refuse_generating()
        if prediction.sheet:
            raise UserError(f"--sheet {prediction.sheet} has no effect, since this model reads no workbook. Remove it.")
        description, tokenizer, passed_on = prediction.description, load_stored_tokenizer(prediction.folder), None
        records = (each for path in files_to_predict_on(prediction.source) for each in _new_records(path, description))
        for number, record in enumerate(records, 1):
            column = choose_column(record, (), [*description["columns"], *USUAL_WORDS], "data.text")
            if words := list_in(record, column):
                tags, probabilities = zip(*_tags_of(words, tokenizer, prediction), strict=True)
                columns: Columns = {"sentence": [number] * len(words), "word": words}
                columns |= {"tag": tags, "probability_tag": probabilities}
                passed_on = list(cells := identifiers_in([record] * len(words), passed_on))
                yield NewSamples({}, np.ones(len(words), bool), identifiers=cells), columns, passed_on


def _new_records(path: Path, description: Description) -> Iterable[Record]:
    """A text file has a sentence on each line, unless its lines have tags as in CoNLL."""
    if format_of(path.name) != "text" or is_tagged(path, description["classes"]):
        return records_in(path, description["format"], Wanted(description["columns"], (), description["classes"]))
    with TextFile(path).open() as text:
        lines = [(number, unicodedata.normalize("NFC", line)) for number, line in enumerate(text, 1) if line.strip()]
    return (Record(f"{path}, line {number}", {"words": _WORD.findall(line)}) for number, line in lines)


def _tags_of(words: list[str], tokenizer: Any, prediction: Prediction) -> Iterator[tuple[str, float | str]]:
    """Yields each word's tag and its probability. A sentence that is too long goes through the model in parts."""
    classes, context = prediction.description["classes"], prediction.description["context"]
    done, (trained,) = 0, prediction.description["shapes"][INPUT_IDS]
    while done < len(words):
        # No more words than that can fit, and tokenizing all the rest for each part would take quadratic time.
        batch, (places,) = encode_words([words[done : done + context]], context, tokenizer, trained)
        numbers, probabilities = prediction.likeliest({name: x[0] for name, x in batch.items()}, places)
        for place, number, probability in zip(places, numbers, probabilities.tolist(), strict=True):
            yield (classes[number], probability) if place >= 0 else ("", "")
        done += len(places)


TASK = TokenClassification()
