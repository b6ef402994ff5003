"""New samples for a trained model, read as dataset.json says that the training data was."""

import itertools
import logging
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ortsweep.config.data import ARRAYS, TABLES, USUAL_LABELS, format_of
from ortsweep.data.context import warn_of_truncation
from ortsweep.data.image_processor import processor_in
from ortsweep.data.loader.feed import fitted_shape, pair_names
from ortsweep.data.readers import tokenized
from ortsweep.data.readers.array_files import arrays_in
from ortsweep.data.readers.arrays import Arrays, chunks_of, only_array
from ortsweep.data.readers.conversations.prompts import Prompts
from ortsweep.data.readers.conversations.template import ChatTemplate
from ortsweep.data.readers.images import find_images
from ortsweep.data.readers.names import is_identifier, key_of
from ortsweep.data.readers.opening import ZIP, TextFile, first_bytes
from ortsweep.data.readers.pixels import load_images
from ortsweep.data.readers.rows import in_groups
from ortsweep.data.readers.source import IMAGES, length_of, steps
from ortsweep.data.readers.tables.formats import open_table
from ortsweep.data.readers.tables.identifiers import Identifiers, identifiers_of
from ortsweep.data.readers.tables.schema import Reader, Schema, text_key
from ortsweep.data.readers.tables.survey import schema_in
from ortsweep.data.readers.tables.table import Table
from ortsweep.data.readers.text import ATTENTION_MASK, INPUT_IDS, POSITION_IDS
from ortsweep.data.shards.pb import Batch, Feature
from ortsweep.data.shards.reader import Shards
from ortsweep.data.tokenizer import end_token, load_stored_tokenizer, tokens_of
from ortsweep.errors import UserError, list_some
from ortsweep.ir.inputs import Input
from ortsweep.store.sources import files_of, shard_files

logger = logging.getLogger(__name__)

_LINES_AT_ONCE, _CONVERSATIONS_AT_ONCE = 256, 8


class NewSamples(NamedTuple):
    """A chunk of samples to predict on, and where they came from."""

    batch: Batch  # not yet scaled. It is empty if all rows were dropped
    is_kept: np.ndarray | None = None  # for each row of a table, dropped ones included
    files: list[str] | None = None  # of images
    positions: np.ndarray | None = None  # of each prompt's last token
    identifiers: Mapping[str, list[str]] = {}  # columns to pass on, with a cell for each row, dropped ones included
    prompts: list[list[int]] | None = None  # a language model's, of which the batch may hold only the ends


def refuse_sheet(source: Path, sheet: str | None) -> None:
    """Raises UserError if a sheet is named, and no file of the source is a workbook."""
    if sheet and not any(first_bytes(path, len(ZIP)) == ZIP for path in files_of(str(source))):
        raise UserError(f"--sheet {sheet} has no effect, since {source} is no workbook. Remove it.")


class NewData:
    """Reads files to predict on, in the way that a trained model's data was read."""

    def __init__(self, folder: Path, description: Mapping[str, Any], labels: str, width: int | None) -> None:
        """The description is empty for a model that was trained on ready shards. It takes `width` values."""
        self._description, self._width = description, width
        self._shapes = {name: shape for name, shape in description.get("shapes", {}).items() if name != labels}
        self._names = description.get("vocabulary") or description.get("classes", [])
        self.continues_text = "vocabulary" in description or "packed" in description
        self._takes_pictures = (
            description.get("format") in ("images", "idx", "digits", "parquet") and IMAGES in self._shapes
        )
        self.identifiers: list[str] = []  # the columns to pass on. They are known once the first chunk is read
        self.tokenizer: Any = load_stored_tokenizer(folder) if "tokenizer" in description else None
        self._truncated = 0

    def class_name(self, number: int) -> str | int:
        if self.continues_text and self.tokenizer is not None:
            return str(self.tokenizer.decode([number]))
        return self._names[number] if number < len(self._names) else number

    def read(self, source: Path, sheet: str | None = None) -> Iterator[NewSamples]:
        if not source.is_dir() and not files_of(str(source)):
            raise UserError(f"{source} matches no file. Correct it; relative paths start at {Path.cwd()}.")
        refuse_sheet(source, sheet)
        if "conversations" in self._description:
            yield from self._conversations(source, sheet)
        elif source.is_dir() and shard_files(source):
            shards = Shards(source)
            if "scaling" in self._description:
                raise UserError(f"{source} holds shards, which may be standardized already. Give the original files.")
            runs = steps(len(shards), sum(int(np.prod(each.shape)) for each in shards.features.values()))
            yield from (NewSamples(shards.read(np.arange(run.start, run.stop), shards.features)) for run in runs)
        elif source.is_dir() or format_of(source.name) == "images":
            yield from self._images(source)
        else:
            yield from self._files(files_of(str(source)), sheet)
        warn_of_truncation(source, self._truncated, self._description)

    def _conversations(self, source: Path, sheet: str | None) -> Iterator[NewSamples]:
        if source.is_dir():
            raise UserError(f"{source} is a folder. Give a file of prompts or conversations, or a glob in quotes.")
        template = ChatTemplate.of(self._description, self.tokenizer)
        prompts = Prompts(files_of(str(source)), self._description, template, sheet)
        self.identifiers, rows = prompts.identifiers, prompts.read()
        as_samples = self.as_inputs if self.continues_text else self._whole
        for group in in_groups(rows, _CONVERSATIONS_AT_ONCE):
            kept = [tokens for tokens, _ in group if tokens]
            yield (as_samples(kept) if kept else NewSamples({}))._replace(
                is_kept=np.array([bool(tokens) for tokens, _ in group]),
                identifiers={name: [cells[name] for _, cells in group] for name in self.identifiers},
            )

    def _whole(self, tokens: list[list[int]]) -> NewSamples:
        context, trained = self._description["context"], self._shapes[INPUT_IDS]
        self._truncated += sum(len(each) > context for each in tokens)
        return NewSamples(tokenized.as_batch(list(map(np.array, tokens)), self.tokenizer, context, *trained))

    def _files(self, paths: list[Path], sheet: str | None) -> Iterator[NewSamples]:
        kinds = {path: format_of(path.name) or self._description.get("format") for path in paths}
        expected = self._description.get("columns", USUAL_LABELS)
        # All are opened first, since any may bring a column for the output's header.
        tables = {
            path: open_table(path, kind if kind in TABLES else "csv", expected, sheet)
            for path, kind in kinds.items()
            if self._is_table(kind)
        }
        self.identifiers = identifiers_of(tables.values(), self._description.get("label", []))
        for path, kind in kinds.items():
            yield from self._table(tables.pop(path)) if path in tables else self._file(path, kind)

    def _is_table(self, kind: str | None) -> bool:
        takes_text = self.continues_text or self.tokenizer is not None
        return kind not in ARRAYS and not (takes_text and (kind == "text" or "columns" not in self._description))

    def _file(self, path: Path, kind: str | None) -> Iterator[NewSamples]:
        if kind in ARRAYS:
            for chunk in chunks_of(self._arrays(path), {}, []):
                yield NewSamples(self._as_in_training(chunk, path))
        else:
            if kind != "text" or len(self._description.get("columns", [])) > 1:
                needed = "a text file with a prompt on each line" if kind != "text" else "a table with pairs of texts"
                raise UserError(f"{path} does not fit the model, which takes {needed}.")
            yield from self._lines(path)

    def _arrays(self, path: Path) -> Arrays:
        arrays = arrays_in(path)
        if "" in arrays:
            return only_array(path)
        if self._shapes and self._shapes.keys() <= arrays.keys():
            return {name: arrays[name] for name in self._shapes}
        return {name: array for name, array in arrays.items() if key_of(name) not in USUAL_LABELS}

    def _as_in_training(self, batch: Batch, path: Path) -> Batch:
        """Under the names and in the shapes to which the scaling applies."""
        features = {name: Feature(values.dtype, values.shape[1:]) for name, values in batch.items()}
        if not self._shapes:
            return batch
        arranged = {}
        for name, feature in pair_names(list(self._shapes), features, {}).items():
            if (shape := fitted_shape(Input(name, feature, "", self._shapes[name]), features[feature])) is None:
                raise UserError(
                    f"{path} gives {features[feature]} for each sample, but the model was trained on "
                    f"{self._shapes[name]}. Give samples of that shape."
                )
            arranged[name] = batch[feature].reshape(-1, *shape)
        if self._takes_pictures and (highest := arranged[IMAGES].max()) > 1:
            raise UserError(f"{path} has pixels of up to {highest}, but the model was trained on 0 to 1. Divide them.")
        return arranged

    def _table(self, table: Table) -> Iterator[NewSamples]:
        schema = self._schema_for(table)
        reader, identifiers = Reader(table, schema), Identifiers(table, self.identifiers)
        for parsed in reader.parsed():
            rest = parsed.is_kept
            for batch in reader.batches(parsed):
                is_kept, rest = np.split(rest, [np.flatnonzero(rest)[length_of(batch) - 1] + 1])
                samples = self._texts(batch) if schema.texts else NewSamples(self._as_in_training(batch, table.path))
                yield samples._replace(is_kept=is_kept, identifiers=identifiers.take(len(is_kept)))
            if len(rest):
                yield NewSamples({}, rest, identifiers=identifiers.take(len(rest)))
            if not parsed.is_kept.all():
                table.warn_once("dropped", f"{table.path}: rows that lack a value get an empty prediction.")

    def _schema_for(self, table: Table) -> Schema:
        if "columns" in self._description or "image_column" in self._description:
            return schema_in(self._description)
        if self._takes_pictures and len(table.images) == 1:
            return schema_in({**self._description, "image_column": table.images[0]})
        names = [name for name in table.names if key_of(name) not in USUAL_LABELS]
        # Only the number of values that the model takes tells whether an index or an identifier is one of them.
        without_index = [name for name in names if name not in table.index]
        plain = [name for name in without_index if not is_identifier(name)]
        features = next((each for each in (plain, without_index, names) if len(each) == self._width), without_index)
        if not features:
            raise UserError(f"{table.path} has no column besides the label. Add the features.")
        logger.warning("The model knows no column names, so it gets these in order: %s.", list_some(features))
        return Schema(features, [], [], "error", None)

    def _images(self, source: Path) -> Iterator[NewSamples]:
        if not self._takes_pictures or len(self._shapes) > 1:
            raise UserError(f"{source}: the model was not trained on images alone. Give a file like its training data.")
        paths = list(find_images(str(source)))
        resize, processor = self._description.get("resize", False), processor_in(self._description, IMAGES)
        for run, images in load_images(paths, self._shapes[IMAGES], resize, processor):
            names = [str(path).encode(errors="backslashreplace").decode() for path in paths[run]]
            yield NewSamples({IMAGES: images}, files=names)

    def _lines(self, path: Path) -> Iterator[NewSamples]:
        with TextFile(path).open() as text:
            lines = ((number, unicodedata.normalize("NFC", line.rstrip("\n"))) for number, line in enumerate(text, 1))
            filled = (each for each in lines if each[1].strip())
            while group := dict(itertools.islice(filled, _LINES_AT_ONCE)):
                if self.tokenizer is None:
                    yield self.as_inputs(self._characters(line, f"{path}, line {at}") for at, line in group.items())
                else:
                    yield self._texts({text_key(0): np.array(list(group.values()), object)})

    def _characters(self, line: str, place: str) -> list[int]:
        if unknown := sorted(set(line) - set(self._names)):
            raise UserError(f"{place}: {unknown[0]!r} is not in the model's vocabulary. Replace it.")
        return [self._names.index(character) for character in line]

    def _texts(self, chunk: Batch) -> NewSamples:
        if self.continues_text:
            # The first release started every document with the end token.
            start = self._description.get("start_token_ids") or [end_token(self.tokenizer)]
            return self.as_inputs([*start, *each] for each in tokens_of(chunk[text_key(0)].tolist(), self.tokenizer))
        context = self._description["context"]
        batch, lengths = tokenized.padded(chunk, context, self.tokenizer, *self._shapes[INPUT_IDS])
        self._truncated += int((lengths > context).sum())
        return NewSamples(batch)

    def as_inputs(self, tokens: Iterable[list[int]], is_padded: bool = True) -> NewSamples:
        """Gives a language model the end of each prompt, padded as its samples were or else to the longest."""
        prompts, (trained,) = list(tokens), self._shapes[INPUT_IDS]
        ends = [each[-self._description.get("context", trained) :] for each in prompts]
        counts = np.array([len(each) for each in ends])
        places = np.arange(max(trained * is_padded, counts.max()))
        is_text = (places < counts[:, np.newaxis]).astype(np.int64)
        batch = {INPUT_IDS: tokenized.filled(ends, len(places), 0), ATTENTION_MASK: is_text}
        batch[POSITION_IDS] = places * is_text
        return NewSamples({name: batch[name] for name in self._shapes}, positions=counts - 1, prompts=prompts)
