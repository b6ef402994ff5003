"""Giving each text a vector, so that texts which belong together lie close, as in sentence-transformers."""

import functools
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ortsweep.config.data import TABLES, format_of
from ortsweep.data.context import limit_key, warn_of_truncation
from ortsweep.data.convert import Conversion
from ortsweep.data.readers.conversations.records import Record, Records
from ortsweep.data.readers.names import USUAL_TEXTS, is_identifier, key_of
from ortsweep.data.readers.opening import TextFile
from ortsweep.data.readers.pair_columns import ANCHORS, POSITIVES, named_as, names_in, texts_in
from ortsweep.data.readers.pairs import read_pairs, tokens_within
from ortsweep.data.readers.rows import files_to_predict_on, identifiers_in, in_groups
from ortsweep.data.readers.source import Source
from ortsweep.data.readers.text import ATTENTION_MASK
from ortsweep.data.readers.tokenized import as_inputs, require_room_for_text
from ortsweep.data.readers.unlabelled import NewSamples, refuse_sheet
from ortsweep.data.sentence_files import (
    DOCUMENT,
    QUERY,
    Pooling,
    pooling_of,
    preparation_of,
    prepared,
    require_prompts,
    write_sentence_files,
)
from ortsweep.data.tokenizer import load_stored_tokenizer
from ortsweep.errors import UserError, list_some
from ortsweep.store.pretrained import Pretrained
from ortsweep.tasks.task import Columns, Description, Prediction, Predictions, TextTask

if TYPE_CHECKING:
    from torch import Tensor

logger = logging.getLogger(__name__)

_VECTOR = "embedding"  # the start of its columns' names
_TEXTS_AT_ONCE = 16


@dataclass(frozen=True)
class Embedding(TextTask):
    """The graph ends in the pooling, so `model.onnx` returns a vector for each text."""

    auto_class, auto_mapping, peft_type = "AutoModel", "MODEL_MAPPING", "FEATURE_EXTRACTION"

    pooling: Pooling = field(default_factory=Pooling)
    width: int = 0  # of a token's vector

    def read_with(self, tokenizer: Any, conversion: Conversion) -> Source:
        assert conversion.tokenizer
        files, data = conversion.files, conversion.data
        require_room_for_text(data, tokenizer)
        facts = preparation_of(conversion.tokenizer, tokenizer, data)
        data = data.within({"context": facts[limit_key()]}) if data.is_limit() else data
        source = read_pairs(files, data, conversion.workers, tokenizer, functools.partial(prepared, facts=facts))
        return replace(source, facts=source.facts | facts)

    def for_model(self, source: Pretrained, config: Any, description: Description) -> "Embedding":
        if getattr(config, "is_encoder_decoder", False):
            raise UserError(f"{source} has an encoder and a decoder. Choose a model with one, such as BERT or Qwen.")
        require_prompts(source, description)
        pooling = pooling_of(source)
        if not pooling.includes_prompt and any(description.get("prompts", {}).values()):
            raise UserError(
                f"{source} leaves its prompts out of the pooling, which is not supported. Choose another model, or set "
                "`include_prompt` in the pooling's config.json, in a copy of its folder."
            )
        return replace(self, pooling=pooling, width=config.get_text_config().hidden_size)

    def output(self, result: Any, inputs: Mapping[str, "Tensor"]) -> "Tensor":
        from ortsweep.tasks.pooling import pooled  # which imports torch

        return pooled(result.last_hidden_state, inputs[ATTENTION_MASK], self.pooling)

    def write_files(self, source: Pretrained, description: Description, folder: Path) -> None:
        write_sentence_files(self.pooling, self.width, description, folder)

    def predict(self, prediction: Prediction) -> Predictions:
        """Yields a row for each row or line. If that has several of the columns, it gets a vector for each."""
        prediction.refuse_generating()
        paths, embed, passed_on = files_to_predict_on(prediction.source), _Embedder(prediction), None
        refuse_sheet(prediction.source, prediction.sheet)
        for path in paths:
            roles: dict[str, str | None] = {}
            for records in in_groups(_new_records(path, prediction)):
                roles = roles or _roles_of_columns(records[0], prediction.description)
                if len(roles) > 1 and len(paths) > 1:
                    raise UserError(f"{path} has several columns of texts. Predict on such files one at a time.")
                rows = [[_one_text(record, column) for column in roles] for record in records]
                is_kept, columns = np.array([all(row) for row in rows]), Columns()
                for (name, role), texts in zip(roles.items(), zip(*filter(all, rows), strict=True), strict=False):
                    columns |= columns_of_vectors(embed(list(texts), role), name if len(roles) > 1 else _VECTOR)
                embed.empty += len(rows) - int(is_kept.sum())
                passed_on = list(cells := identifiers_in(records, passed_on))
                yield NewSamples({}, is_kept, identifiers=cells), columns, passed_on
        embed.report()


def columns_of_vectors(vectors: np.ndarray, name: str = _VECTOR) -> Columns:
    """Returns a column of `ortsweep predict` for each dimension."""
    return {f"{name}_{number}": each for number, each in enumerate(vectors.reshape(len(vectors), -1).T)}


class _Embedder:
    """Runs the trained model on new texts. They may be longer than those that it trained on."""

    def __init__(self, prediction: Prediction) -> None:
        self._prediction, self._tokenizer = prediction, load_stored_tokenizer(prediction.folder)
        self._most = prediction.description["context"]
        self._truncated = self.empty = 0

    def __call__(self, texts: list[str], role: str | None) -> np.ndarray:
        prediction, tokenizer = self._prediction, self._tokenizer
        texts = [prepared(text, role, prediction.description) for text in texts]
        tokens, truncated = tokens_within(texts, self._most, tokenizer)
        self._truncated += len(truncated)
        order, length = np.argsort([len(each) for each in tokens]), 0 if prediction.takes_any_length else self._most
        batches = (as_inputs([tokens[at] for at in run], tokenizer, length) for run in in_groups(order, _TEXTS_AT_ONCE))
        return np.concatenate(list(map(prediction.scores, batches)))[np.argsort(order)]

    def report(self) -> None:
        warn_of_truncation(self._prediction.source, self._truncated, self._prediction.description)
        if self.empty:
            logger.warning("%s: %d rows lack a text, and get an empty prediction.", self._prediction.source, self.empty)


def _new_records(path: Path, prediction: Prediction) -> Iterator[Record]:
    """A text file has a text on each line."""
    description, kind = prediction.description, format_of(path.name)
    if kind == "text":
        with TextFile(path).open() as text:
            lines = ((number, line.strip()) for number, line in enumerate(text, 1))
            yield from (Record(f"{path}, line {number}", {"text": line}) for number, line in lines if line)
    elif kind in (None, *TABLES):
        expected = (*description["columns"], *USUAL_TEXTS, *ANCHORS, *POSITIVES)
        yield from Records(path, description["format"], expected, prediction.sheet, keeps_spaces=False)
    else:
        raise UserError(f"{path} does not fit the model, which takes a table, or a text file with a text on each line.")


def _roles_of_columns(record: Record, description: Description) -> dict[str, str | None]:
    """The columns to embed. One that is named like those of the training data gets their prompt."""
    names, roles = list(names_in(record)), dict[str, str | None]()
    trained = description["columns"] if len(description["columns"]) == 2 else ["", ""]
    for role, own, usual in zip((QUERY, DOCUMENT), trained, (ANCHORS, POSITIVES), strict=True):
        found = [name for name in names if key_of(name) == key_of(own)]
        found += [name for name in named_as(usual, names) if key_of(name) not in map(key_of, trained)]
        roles |= dict.fromkeys(found[:1], role)
    roles |= {name: None for name in named_as(USUAL_TEXTS, names)[:1] if name not in roles}
    others = [name for name in names if not is_identifier(name)]
    if not roles and len(others) != 1:
        wanted = ", ".join(f"'{name}'" for name in dict.fromkeys([*filter(None, trained), "query", "document"]))
        raise UserError(f"{record.place} has no column {wanted} or 'text'. Rename one of {list_some(names)}.")
    return roles or {others[0]: None}


def _one_text(record: Record, column: str) -> str:
    if len(texts := texts_in(record, column)) > 1:
        raise UserError(f"{record.place}: the column '{column}' has several texts. Give each a row.")
    return "".join(texts)


TASK = Embedding()
