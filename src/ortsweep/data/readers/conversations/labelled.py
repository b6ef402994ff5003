"""Conversations with labels, for a classifier. The labels are read as those of any other table are."""

import itertools
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, replace

import pyarrow as pa

from ortsweep.config.data import Data
from ortsweep.data.readers.conversations.messages import Columns, Conversation, Missing, conversation_in
from ortsweep.data.readers.conversations.records import Records
from ortsweep.data.readers.names import find_labels
from ortsweep.data.readers.tables.table import Rows, Table

COLUMN = "the conversation"


class LabelledConversations(Table):
    """A table's labels, and one column with each row's checked conversation, which `conversation_of` reads."""

    def __init__(self, table: Table, data: Data, keeps_spaces: bool) -> None:
        self._table, self._columns, self._drops = table, Columns.of(data), data.missing == "drop"
        self._records = Records(table.path, data.format, self._columns.names, data.sheet, keeps_spaces)
        self._labels = find_labels(table.names, data.label, table.path)
        self.unit, self.delimiter = table.unit, table.delimiter
        super().__init__(table.path, [COLUMN, *self._labels])

    def _read(self, places: list[int]) -> Iterator[Rows]:
        conversations = self._conversations()
        for numbers, labels in self._table.rows(self._labels or self._table.names[:1]):
            own = pa.array(itertools.islice(conversations, len(numbers)) if 0 in places else [], pa.string())
            yield Rows(numbers, [[own, *labels][place] for place in places])

    def _conversations(self) -> Iterator[str]:
        """An incomplete one is an empty cell, if such rows are dropped."""
        for record in self._records:
            cell = ""
            with suppress(*[Missing] * self._drops):
                found = conversation_in(record, self._columns.found_in(record))
                cell = json.dumps(asdict(replace(found, answers=[])), default=str)
            yield cell


def conversation_of(cell: str) -> Conversation:
    """Reads a cell of that column."""
    return Conversation(**json.loads(cell))
