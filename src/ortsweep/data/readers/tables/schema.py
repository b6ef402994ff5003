"""What each column of a table is for and holds, and the rows as tensors. Conversion and prediction share this."""

import math
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ortsweep.data.image_processor import ImageProcessor
from ortsweep.data.loader.feed import LABELS
from ortsweep.data.readers.pixels import Embedded, load_images
from ortsweep.data.readers.source import FEATURES, IMAGES, steps
from ortsweep.data.readers.tables import cells
from ortsweep.data.readers.tables.table import Rows, Table
from ortsweep.data.shards.pb import Batch
from ortsweep.errors import UserError

LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


@dataclass
class Schema:
    """The role and the kind of each column that is read."""

    features: list[str]
    labels: list[str]
    texts: list[str]  # for a tokenizer
    missing: str
    decimal: str | None
    # For each feature or label that is not numbers, its names in the order in which they are numbered.
    categories: dict[str, list[str]] = field(default_factory=dict)
    may_hold_numbers: set[str] = field(default_factory=set)  # among those
    whole_labels: bool = False
    image: str | None = None  # the column of images
    image_shape: Sequence[int] = ()
    resize: bool = False
    processor: ImageProcessor | None = None

    @property
    def columns(self) -> list[str]:
        return [*self.features, *self.texts, *self.labels, *filter(None, [self.image])]

    @property
    def is_numeric(self) -> np.ndarray:
        """Says of each value in the tensor of features whether it is a number, and not the 0 or 1 of a category."""
        widths = [len(self.categories[name]) if name in self.categories else 1 for name in self.features]
        return np.repeat([name not in self.categories for name in self.features], widths)


class Parsed(NamedTuple):
    """A chunk of rows, less those that are dropped."""

    numbers: np.ndarray  # of their lines
    values: dict[str, np.ndarray]  # float64, texts, images, or places in `names`
    names: dict[str, list[str]]
    is_kept: np.ndarray  # for each row of the file

    def first_line_with(self, column: str, place: int) -> int:
        return int(self.numbers[np.argmax(self.values[column] == place)])


class Reader:
    """Turns the rows of one table into tensors, by a schema."""

    def __init__(self, table: Table, schema: Schema) -> None:
        self.table, self._schema = table, schema

    @cached_property
    def _mark(self) -> str:
        schema = self._schema
        numeric = [name for name in [*schema.features, *schema.labels] if name not in schema.categories]
        stated = cells.MARKS.get(str(schema.decimal)) if self.table.delimiter else None
        # Rows to predict have no labels, and no config of their own that could state another mark.
        return stated if stated and schema.labels else cells.decimal_mark(self.table, numeric, in_doubt=stated)

    def parsed(self) -> Iterator[Parsed]:
        return map(self._parse, self.table.rows(self._schema.columns))

    def _parse(self, rows: Rows) -> Parsed:
        schema, is_kept = self._schema, np.ones(len(rows.numbers), bool)
        values, names = {}, {}
        for name, column in zip(schema.columns, rows.cells, strict=True):
            if (name == schema.image) != pa.types.is_large_binary(column.type):
                problem = "holds no images" if name == schema.image else "holds images"
                raise UserError(f"{self.table.path}: the column '{name}' {problem}, unlike that of the training data.")
            if name == schema.image:
                contents = zip(rows.numbers, column.to_pylist(), strict=True)
                values[name] = np.array([Embedded(self.table.place(row, name), each) for row, each in contents], object)
                is_missing = column.is_null().to_numpy(zero_copy_only=False)
            elif name in schema.texts:
                given = map(self.table.text_of, cells.texts_in(column).to_pylist())
                texts = (unicodedata.normalize("NFC", text).strip() for text in given)
                values[name] = np.array([text.replace("\r\n", "\n") for text in texts], object)
                is_missing = values[name] == ""
            elif name in schema.categories:
                values[name], names[name] = self._categories(name, column, rows.numbers)
                is_missing = np.array([not each for each in names[name]])[values[name]]
            else:
                values[name] = self._numbers(name, column, rows.numbers)
                is_missing = np.isnan(values[name])
            if not is_missing.any():
                continue
            if schema.missing == "drop":
                is_kept &= ~is_missing
            elif schema.missing == "error" or name not in schema.features:
                policies = "drop, mean or zero" if name in schema.features else "drop"
                raise UserError(
                    f"{self.table.place(rows.numbers[is_missing.argmax()], name)}: the value is missing. "
                    f"Fill it in, or set `data.missing` to {policies}."
                    + " A list of labels needs a 0 or a 1 for every class."
                    * (name in schema.labels and name.rpartition(".")[2].isdigit())
                )
        if is_kept.all():
            return Parsed(rows.numbers, values, names, is_kept)
        return Parsed(rows.numbers[is_kept], {name: each[is_kept] for name, each in values.items()}, names, is_kept)

    def _numbers(self, name: str, column: pa.Array, numbers: np.ndarray) -> np.ndarray:
        values = cells.numbers_in(column, self._mark)
        for row in np.flatnonzero(np.abs(values) > LARGEST_FLOAT32)[:1]:
            cell = str(column[row].as_py())
            if cells.is_number(cell) and cells.number_in(cell, self._mark) is None:
                problem = f"does not have the file's decimal mark, {self._mark!r}. Write all numbers alike"
            else:
                problem = "is not a finite number. Correct it, or name the column in `data.categorical`"
            raise UserError(f"{self.table.place(numbers[row], name)}: {cell[:60]!r} {problem}.")
        for row in () if self._schema.decimal else cells.guessed_thousands(column, self._mark)[:1]:
            self.table.warn_once(
                f"thousands in {name}",
                f"{self.table.place(numbers[row], name)}: {column[row].as_py()!r} is read as {values[row]:.0f}, since "
                f"the file's decimal mark is {self._mark!r}. Set `data.decimal` to confirm that.",
            )
        return values

    def _categories(self, name: str, column: pa.Array, numbers: np.ndarray) -> tuple[np.ndarray, list[str]]:
        places, names = cells.categories_in(column)
        for place, category in enumerate(names if name not in self._schema.may_hold_numbers else ()):
            if cells.is_number(category):
                raise UserError(
                    f"{self.table.place(numbers[np.argmax(places == place)], name)}: {category!r} is a number among "
                    "text. Correct the column, or name it in `data.categorical`."
                )
        return places, names

    def batches(self, parsed: Parsed) -> Iterator[Batch]:
        """Yields parsed rows as batches. Features keep NaN for a gap, and texts stay under their columns' numbers."""
        schema, width = self._schema, len(self._schema.is_numeric)
        values = dict(parsed.values)
        for name, names in parsed.names.items():
            known = {category: number for number, category in enumerate(schema.categories[name])}
            values[name] = np.array([known.get(category, -1) for category in names], np.int64)[values[name]]
            for place in (place for place, category in enumerate(names) if category and category not in known):
                if (parsed.values[name] == place).any():
                    self.table.warn_once(
                        f"category in {name}",
                        f"{self.table.place(parsed.first_line_with(name, place), name)}: {names[place]!r} is not in "
                        "the training data. Such values count as none of the categories.",
                    )
                    break
        pixels = math.prod(schema.image_shape) if schema.image else 0
        for rows in steps(len(parsed.numbers), max(width // 8, 256 * len(schema.texts), pixels)):
            batch = {text_key(number): values[name][rows] for number, name in enumerate(schema.texts)}
            if schema.features:
                batch[FEATURES] = self._features(values, rows, width)
            if schema.image:
                pictures = values[schema.image][rows].tolist()
                images = load_images(pictures, schema.image_shape, schema.resize, schema.processor)
                batch[IMAGES] = np.concatenate([each for _, each in images])
            if schema.labels:
                labels = np.stack([values[name][rows] for name in schema.labels], 1)
                labels = labels.astype(np.int64) if schema.whole_labels else labels
                batch[LABELS] = labels if len(schema.labels) > 1 else labels[:, 0]
            yield batch

    def _features(self, values: dict[str, np.ndarray], rows: slice, width: int) -> np.ndarray:
        features, start = np.zeros((width, rows.stop - rows.start)), 0
        for name in self._schema.features:
            column = values[name][rows]
            if name in self._schema.categories:
                known = np.flatnonzero(column >= 0)
                features[start + column[known], known] = 1
                start += len(self._schema.categories[name])
            else:
                features[start] = np.nan_to_num(column) if self._schema.missing == "zero" else column
                start += 1
        return features.T

    def chunks(self) -> Iterator[Batch]:
        return (batch for parsed in self.parsed() for batch in self.batches(parsed))


def text_key(number: int) -> str:
    """Returns the name under which a batch holds the text column with this number."""
    return f"text{number}"
