"""Tables as a source. A first reading checks every row, and finds the labels and the categories."""

import fnmatch
import logging
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ortsweep.config.data import USUAL_LABELS, Data
from ortsweep.data.image_processor import ImageProcessor, processor_in
from ortsweep.data.loader.feed import LABELS
from ortsweep.data.readers.names import USUAL_TEXTS, in_order, key_of, unknown_class
from ortsweep.data.readers.pixels import Embedded, has_colour, sample_shape
from ortsweep.data.readers.source import FEATURES, IMAGES, Files, SampleRange, SampleSize, Source, Workers
from ortsweep.data.readers.tables import cells
from ortsweep.data.readers.tables.formats import open_table
from ortsweep.data.readers.tables.header import doubt_header
from ortsweep.data.readers.tables.infer import infer_schema
from ortsweep.data.readers.tables.schema import Parsed, Reader, Schema
from ortsweep.data.readers.tables.table import Table
from ortsweep.errors import UserError, list_some

logger = logging.getLogger(__name__)

_MOST_CATEGORIES = 1000  # unless `data.categorical` asks for them
_ROWS_TO_JUDGE_BY = 50


@dataclass
class _Survey:
    """Of one file."""

    reader: Reader
    rows: int = 0
    dropped: int = 0
    gaps: Counter[str] = field(default_factory=Counter)
    first_lines: dict[str, dict[str, int]] = field(default_factory=dict)  # of each column's categories
    labels: list[tuple[np.ndarray, list[str]]] = field(default_factory=list)  # for each chunk, with their names
    whole_labels: bool = True
    first_image: Embedded | None = None
    has_colour: bool = False

    def add(self, parsed: Parsed, schema: Schema) -> None:
        self.rows += len(parsed.numbers)
        self.dropped += len(parsed.is_kept) - len(parsed.numbers)
        for name, names in parsed.names.items():
            seen = self.first_lines.setdefault(name, {})
            for place, row in zip(*np.unique(parsed.values[name], return_index=True), strict=True):
                if names[place]:
                    seen.setdefault(names[place], int(parsed.numbers[row]))
            if len(seen) > _MOST_CATEGORIES and name in schema.features and name not in schema.may_hold_numbers:
                raise _too_many(self.reader.table, name, f"over {_MOST_CATEGORIES:,} different texts")
        for name in schema.features if schema.missing in ("mean", "zero") else ():
            values, names = parsed.values[name], parsed.names.get(name, [])
            self.gaps[name] += int(((np.array(names) == "")[values] if names else np.isnan(values)).sum())
        if schema.image and len(images := parsed.values[schema.image]):
            self.first_image = self.first_image or images[0]
            self.has_colour = self.has_colour or any(map(has_colour, images))
        for name in schema.labels:
            labels = parsed.values[name]
            self.whole_labels &= bool(((labels == labels.round()) & (np.abs(labels) < 2**53)).all())
            if len(schema.labels) == 1:
                self.labels.append((labels.astype(np.float32), parsed.names.get(name, [])))


def read_tables(
    files: Files,
    data: Data,
    workers: Workers,
    processor: ImageProcessor | None = None,
    seen_as: Callable[[Table], Table] = lambda table: table,
) -> Source:
    """The reader of CSV, TSV, Parquet, JSON Lines and workbooks. It checks every row before any is converted."""
    expected = [*(data.label or USUAL_LABELS), *(data.text or USUAL_TEXTS if data.tokenizer else ())]
    tables = workers.map(
        "files opened", lambda path: seen_as(open_table(path, data.format, expected, data.sheet)), files
    )
    schema = infer_schema(tables["train"][0], data)

    def survey(table: Table) -> _Survey:
        if not (data.columns or schema.texts or schema.image):
            _refuse_further_columns(table, tables["train"][0], data)
        found = _Survey(Reader(table, schema))
        for parsed in found.reader.parsed():
            found.add(parsed, schema)
            workers.advance(len(parsed.is_kept))
        if not found.rows + found.dropped:
            raise UserError(f"{table.path} has a header but no rows. Add the samples, or leave the file out.")
        return found

    surveys = workers.map("rows checked", survey, tables)
    every = [each for part in surveys.values() for each in part]
    doubt_header(tables["train"][0], schema, every[0].first_lines, data)
    for name in schema.categories:
        schema.categories[name] = _categories(name, schema, surveys["train"])
    schema.whole_labels = all(each.whole_labels for each in every)
    classes = schema.categories.get(schema.labels[0], []) if schema.labels else []
    for each in every:
        _report(each, schema, classes)
    logger.info("Columns: %s", list_some([name for name in schema.columns if name not in schema.labels], most=100))

    scalable = {FEATURES: schema.is_numeric} if schema.features else {}
    size = (
        SampleSize(4 * len(schema.is_numeric), "Name fewer columns in `data.categorical`.")
        if schema.may_hold_numbers
        else None
    )
    if first_image := next((each.first_image for each in surveys["train"] if each.first_image), None):
        schema.image_shape = sample_shape(first_image, any(each.has_colour for each in surveys["train"]), data)
        schema.processor = processor
        scalable[IMAGES] = np.ones((schema.image_shape[0], 1, 1), bool)
        size = SampleSize.of_images(schema.image_shape)
    if schema.labels and not classes:
        scalable[LABELS] = np.ones([len(schema.labels)] * (len(schema.labels) > 1), bool)
    sample_ranges = {
        part: [SampleRange(each.rows, each.reader.chunks) for each in found] for part, found in surveys.items()
    }
    strata = _strata(surveys["train"], classes) if len(schema.labels) == 1 else None
    return Source(sample_ranges, _facts(schema, classes), strata, scalable=scalable, size=size)


def schema_in(description: Mapping[str, Any]) -> Schema:
    """Rebuilds the schema from a dataset's description, for new rows that have no labels."""
    columns, categories = description.get("columns", []), description.get("categories", {})
    texts = columns if "tokenizer" in description else []
    missing, decimal = description.get("missing", "error"), description.get("decimal")
    schema = Schema([] if texts else columns, [], texts, missing, decimal, categories, set(categories))
    if IMAGES in description["shapes"]:
        schema.image, schema.image_shape = description.get("image_column"), description["shapes"][IMAGES]
        schema.resize, schema.processor = description.get("resize", False), processor_in(description, IMAGES)
    return schema


def _facts(schema: Schema, classes: list[str]) -> dict[str, Any]:
    facts = {
        "columns": schema.features or schema.texts,
        "categories": {name: schema.categories[name] for name in schema.features if name in schema.categories},
        "image_column": schema.image,
        "resize": schema.resize,
        "missing": schema.missing,
        "decimal": schema.decimal,
        "label": schema.labels,
        "classes": classes,
    }
    return {key: value for key, value in facts.items() if value}


def _refuse_further_columns(table: Table, first: Table, data: Data) -> None:
    known = set(map(key_of, [*first.names, *table.index]))
    for name in table.names:
        if key_of(name) not in known and not any(
            fnmatch.fnmatchcase(key_of(name), key_of(each)) for each in data.drop_columns
        ):
            raise UserError(
                f"{table.path} has a column '{name}', which {first.path} has not. "
                "Remove it, or choose the features with `data.columns`."
            )


def _too_many(table: Table, name: str, count: str) -> UserError:
    return UserError(
        f"{table.path}: the column '{name}' has {count}, as names or prose do. Leave it out with "
        "`data.drop_columns`, read it with `data.tokenizer`, or name it in `data.categorical`."
    )


def _categories(name: str, schema: Schema, surveys: list[_Survey]) -> list[str]:
    names = {category for each in surveys for category in each.first_lines.get(name, {})}
    rows, table = sum(each.rows for each in surveys), surveys[0].reader.table
    if name in schema.may_hold_numbers:
        return in_order(names, "classes" if name in schema.labels else f"categories of '{name}'")
    if name in schema.features and len(names) > min(_MOST_CATEGORIES, max(rows, _ROWS_TO_JUDGE_BY) / 2):
        raise _too_many(table, name, f"{len(names):,} different texts in {rows:,} rows")
    for each in surveys:
        for category, line in each.first_lines.get(name, {}).items():
            if cells.is_missing(category):
                each.reader.table.warn_once(
                    f"gap in {name}",
                    f"{each.reader.table.place(line, name)}: {category!r} is taken for a name, since among text only "
                    "an empty cell is missing. Empty such cells, or name the column in `data.categorical`.",
                )
    return in_order(names, "classes" if name in schema.labels else f"categories of '{name}'")


def _report(survey: _Survey, schema: Schema, classes: list[str]) -> None:
    table, known = survey.reader.table, set(classes)
    for name, line in survey.first_lines.get(schema.labels[0], {}).items() if classes else ():
        if name not in known:
            raise unknown_class(table.place(line, schema.labels[0]), name, classes)
    if survey.dropped:
        total = survey.rows + survey.dropped
        logger.warning("%s: dropping %d of %d rows, which lack a value.", table.path, survey.dropped, total)
    if survey.gaps.total():
        counts = list_some(f"{count} in '{name}'" for name, count in survey.gaps.items() if count)
        logger.warning("%s: filling in missing values, %s.", table.path, counts)


def _strata(surveys: list[_Survey], classes: list[str]) -> np.ndarray:
    strata, done = np.empty(sum(each.rows for each in surveys), np.float32), 0
    numbers = {name: number for number, name in enumerate(classes)}
    for survey in surveys:
        for labels, names in survey.labels:
            if names:
                labels = np.array([numbers.get(name, -1) for name in names])[labels.astype(np.int64)]
            strata[done : done + len(labels)] = labels
            done += len(labels)
    return strata
