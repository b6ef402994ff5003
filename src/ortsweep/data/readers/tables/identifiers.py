"""The columns that say which row is which, and that a prediction therefore passes on."""

import itertools
from collections.abc import Iterable, Sequence

from ortsweep.data.readers.names import is_identifier, key_of
from ortsweep.data.readers.tables.cells import texts_in
from ortsweep.data.readers.tables.table import Table


def identifiers_of(tables: Iterable[Table], labels: Sequence[str]) -> list[str]:
    """Returns the columns that are pandas' index or are named like `id`, in any of the tables, less the labels."""
    found: dict[str, str] = {}
    for table in tables:
        for name in (name for name in table.names if name in table.index or is_identifier(name)):
            if name in table.opaque:
                table.warn_once(
                    name, f"{table.path}: the column '{name}' is neither numbers nor text, and is left out."
                )
            elif key_of(name) not in map(key_of, labels):
                found.setdefault(key_of(name), name)
    return list(found.values())


class Identifiers:
    """Reads those of the named columns that a table has, as text, in step with another reader of its rows."""

    def __init__(self, table: Table, names: Sequence[str]) -> None:
        opaque = set(map(key_of, table.opaque))
        self._names = [name for name in names if table.has(name) and key_of(name) not in opaque]
        self._rows = (
            row
            for chunk in (table.rows(self._names) if self._names else ())
            for row in zip(*(texts_in(column).to_pylist() for column in chunk.cells), strict=True)
        )

    def take(self, count: int) -> dict[str, list[str]]:
        """Returns each column's cells in the next `count` rows."""
        rows = list(itertools.islice(self._rows, count))
        return {name: [row[place].strip() for row in rows] for place, name in enumerate(self._names)}
