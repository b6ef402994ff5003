"""Chooses the columns and their kinds by the first training file. All rows are then held to that."""

import logging
import re
from collections import Counter

import numpy as np
import pyarrow as pa

from ortsweep.config.data import Data
from ortsweep.config.values import show
from ortsweep.data.readers.names import USUAL_TEXTS, find_features, find_labels, key_of, select, tidied
from ortsweep.data.readers.tables import cells
from ortsweep.data.readers.tables.schema import Schema
from ortsweep.data.readers.tables.table import Table
from ortsweep.errors import UserError, list_some

logger = logging.getLogger(__name__)

_CELLS_JUDGED = 200
_QUANTITY = re.compile(r"[-+(<>~ ]*([$€£¥₹]|[A-Z]{3} )?[- ]*[.,]?\d.*")  # such as $5, 12%, 3 kg or 2024-01-31


def infer_schema(table: Table, data: Data) -> Schema:
    """Decides which columns are features, texts and labels, and which of them hold numbers."""
    labels = [] if data.pack else find_labels(table.names, data.label, table.path)
    if not labels and not data.pack:
        raise UserError(
            f"{table.path}: which column is the label? Set `data.label` to one of {list_some(table.names)}. "
            "If those are values, add a header that names the columns."
        )
    texts = _text_columns(table, labels, data) if data.tokenizer else []
    features = [] if texts else find_features(table.names, labels, data, table.path)
    schema = Schema(features, labels, texts, data.missing, data.decimal)
    schema.may_hold_numbers = set(select([*features, *labels], data.categorical, "data.categorical", table.path))
    undecided = [name for name in [*features, *labels] if name not in schema.may_hold_numbers]
    samples = _first_cells(table, undecided)
    for name in [*features, *labels]:
        if name in schema.may_hold_numbers or _is_text(table, name, samples[name], [name] == labels):
            schema.categories[name] = []
    if len(labels) > 1 and (of_text := [name for name in labels if name in schema.categories]):
        raise UserError(f"{table.path}: the label '{of_text[0]}' names classes, so it must be the only one.")
    if features and _counts_rows(samples.get(features[0], {})):
        logger.warning(
            "%s: the column '%s' counts the rows, and is a feature. Leave it out with `data.drop_columns`.",
            *(table.path, features[0]),
        )
    return schema


def _first_cells(table: Table, names: list[str]) -> dict[str, dict[int, str]]:
    """Some of each column's values by line, from the first chunk in which it has any."""
    found: dict[str, dict[int, str]] = {name: {} for name in names}
    for rows in table.rows(names) if names else ():
        for name, column in zip(names, rows.cells, strict=True):
            if not found[name]:
                found[name] = _present(cells.texts_in(column), rows.numbers)
        if all(found.values()):
            break
    return found


def _present(texts: pa.Array, numbers: np.ndarray) -> dict[int, str]:
    present = {}
    for start in range(0, len(texts), _CELLS_JUDGED):
        some = zip(numbers[start:], map(tidied, texts[start : start + _CELLS_JUDGED].to_pylist()), strict=False)
        if present := {int(line): text for line, text in some if not cells.is_missing(text)}:
            break
    return present


def _is_text(table: Table, name: str, sample: dict[int, str], is_only_label: bool) -> bool:
    def kind_of(text: str) -> str:
        if cells.is_number(text) or (text.lower() in cells.TRUTHS and not is_only_label):
            return "number"
        return "quantity" if _QUANTITY.fullmatch(text) else "text"

    kinds = Counter(map(kind_of, sample.values()))
    if 2 * kinds["number"] >= len(sample):
        return False
    if kinds["quantity"] > kinds["text"]:
        line, text = next((line, text) for line, text in sample.items() if kind_of(text) == "quantity")
        raise UserError(
            f"{table.place(line, name)}: {text[:60]!r} is not a plain number. Remove its unit, turn a date into "
            "numbers, or name the column in `data.categorical` or `data.drop_columns`."
        )
    return True


def _counts_rows(sample: dict[int, str]) -> bool:
    values = list(sample.values())
    return len(values) >= 20 and any(values == [str(first + row) for row in range(len(values))] for first in (0, 1))


def _text_columns(table: Table, labels: list[str], data: Data) -> list[str]:
    if data.text:
        chosen = select(table.names, data.text, "data.text", table.path)
        if both := [name for name in chosen if name in labels]:
            raise UserError(f"{show('data.text', both[0])} is the label of {table.path}. Name another column.")
        if len(chosen) != len(data.text):
            raise UserError(f"{show('data.text', data.text)} means {list_some(chosen)}. Name each column once.")
        return chosen
    others = [name for name in table.names if name not in labels]
    usual = [name for name in others if key_of(name) in USUAL_TEXTS]
    # One column that is not so named may be a first document, in a file without a header.
    chosen = usual or (others if labels or not table.delimiter else [])
    if len(chosen) != 1:
        raise UserError(f"{table.path}: which column is the text? Set `data.text` to one of {list_some(others)}.")
    if left_out := [name for name in others if name not in chosen]:
        logger.warning(
            "%s: the text is the column '%s', and these are left out: %s. Set `data.text` to choose.",
            *(table.path, chosen[0], list_some(left_out)),
        )
    return chosen
