"""Samples that a task makes itself, one from each row of its files."""

import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from ortsweep.config.values import show
from ortsweep.data.readers.conversations.records import Record, lookup
from ortsweep.data.readers.names import is_identifier, key_of
from ortsweep.data.readers.source import Files, SampleRange, Workers
from ortsweep.data.shards.pb import Batch
from ortsweep.errors import UserError, list_some, suggest
from ortsweep.store.sources import files_of

logger = logging.getLogger(__name__)

Row = TypeVar("Row")

_ROWS_AT_ONCE = 256


def in_groups(rows: Iterable[Row], size: int = _ROWS_AT_ONCE) -> Iterator[list[Row]]:
    """Yields the rows a few at a time."""
    remaining = iter(rows)
    while group := list(itertools.islice(remaining, size)):
        yield group


def ranges_of_rows(
    files: Files,
    workers: Workers,
    rows_in: Callable[[Path], Iterable[Row | None]],
    encode: Callable[[list[Row]], tuple[Batch, Sequence[int]]],
    limit: str,
) -> dict[str, list[SampleRange]]:
    """Reads every file through, to check and count its rows. A row of None is one that is dropped.

    `encode` is called later. It returns the samples, and how many words each has lost to the setting `limit`.
    """

    def chunks(path: Path, count: int) -> Iterator[Batch]:
        truncated = words = 0
        for group in in_groups(row for row in rows_in(path) if row is not None):
            batch, lost = encode(group)
            truncated, words = truncated + sum(map(bool, lost)), words + sum(lost)
            yield batch
        if truncated:
            logger.warning(
                "%d of the %d rows in %s were truncated to %s. Training and metrics leave out %d of their words.",
                *(truncated, count, path, limit, words),
            )

    def surveyed(path: Path) -> SampleRange:
        kept = total = 0
        for group in in_groups(rows_in(path)):
            kept, total = kept + sum(row is not None for row in group), total + len(group)
            workers.advance(len(group))
        if not total:
            raise UserError(f"{path} has no rows. Add the samples, or leave the file out.")
        if kept < total:
            logger.warning("%s: dropping %d of %d rows, which lack a value.", path, total - kept, total)
        return SampleRange(kept, functools.partial(chunks, path, kept))

    return workers.map("rows checked", surveyed, files)


def choose_column(record: Record, given: Sequence[str], usual: Sequence[str], key: str) -> str:
    """Returns the column that the setting `key` names, or else the first with a usual name. `a.b` is a field of `a`."""
    if len(given) > 1:
        raise UserError(f"{show(key, given)} names too many columns. Name one.")
    names = list(record.cells)
    names += [f"{name}.{field}" for name, cell in record.cells.items() if isinstance(cell, dict) for field in cell]
    spelt = {key_of(name): name for name in names}
    if found := next((spelt[key_of(name)] for name in given or usual if key_of(name) in spelt), None):
        return found
    if given:
        raise UserError(f"{record.place} has no column '{given[0]}', which is `{key}`. {suggest(given[0], names)}")
    raise UserError(f"{record.place} has no column '{usual[0]}'. Set `{key}` to one of {list_some(names)}.")


def cell_of(record: Record, column: str) -> Any:
    """Returns a cell of a column that `choose_column` has named, or None."""
    outer, _, field = column.partition(".")
    if (cell := record.get(column)) is None and isinstance(around := record.get(outer), dict):
        return lookup(around, field)
    return cell


class Lacking(UserError):
    """A cell is empty, or has a gap."""

    def __init__(self, record: Record, column: str, problem: str) -> None:
        super().__init__(f"{record.place}: the column '{column}' {problem}. Fill it in, or set `data.missing: drop`.")


def identifiers_in(records: Sequence[Record], names: Sequence[str] | None) -> dict[str, list[str]]:
    """Returns the cells that a prediction passes on. Without `names`, the first record says which those are."""
    names = list(filter(is_identifier, records[0].cells)) if names is None else names
    return {name: ["" if (cell := each.get(name)) is None else str(cell) for each in records] for name in names}


def files_to_predict_on(source: Path) -> list[Path]:
    """Returns the file, or those that a glob matches."""
    if source.is_dir() or not (paths := files_of(str(source))):
        raise UserError(
            f"{source} matches no file. Give one, or a glob in quotes; relative paths start at {Path.cwd()}."
        )
    return paths
