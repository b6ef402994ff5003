"""New prompts and conversations for a model that learnt from conversations."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ortsweep.config.data import TABLES, format_of
from ortsweep.data.readers.conversations.messages import ASSISTANT, PROMPT, Columns, Missing, conversation_in
from ortsweep.data.readers.conversations.records import Record, Records
from ortsweep.data.readers.conversations.template import ChatTemplate
from ortsweep.data.readers.flags import bare
from ortsweep.data.readers.names import is_identifier, key_of
from ortsweep.data.readers.opening import TextFile
from ortsweep.errors import UserError


class Prompts:
    """Reads tables as the training data was read. A text file has a user's message on each line."""

    def __init__(
        self, paths: Sequence[Path], description: Mapping[str, Any], template: ChatTemplate, sheet: str | None
    ) -> None:
        self._template, self._is_classifier = template, "packed" not in description
        self._named, self._drops = Columns(**description["conversations"]), description.get("missing") == "drop"
        self._files: list[Records | list[Record]] = []
        for path in paths:
            if (kind := format_of(path.name) or description["format"]) not in (*TABLES, "text"):
                raise UserError(f"{path} does not fit the model, which takes prompts or conversations as text.")
            expected = [*self._named.names, *Columns().names]
            self._files.append(
                lines_of(path, PROMPT) if kind == "text" else Records(path, kind, expected, sheet, template.is_plain)
            )
        firsts = (record for each in self._files for record in itertools.islice(each, 1))
        names = (name for record in firsts for name, cell in record.cells.items() if not isinstance(cell, list | dict))
        self.identifiers = list({key_of(name): name for name in names if is_identifier(name)}.values())
        """The columns to pass on."""

    def read(self) -> Iterator[tuple[list[int] | None, dict[str, str]]]:
        """Yields each row's tokens, or None if it is dropped, and its identifiers."""
        for record in itertools.chain(*self._files):
            cells = {name: record.get(name) for name in self.identifiers}
            yield self._tokens(record), {name: "" if x is None else str(x) for name, x in cells.items()}

    def _tokens(self, record: Record) -> list[int] | None:
        has_named = record.get(*filter(None, [self._named.messages, self._named.prompt])) is not None
        try:
            columns = self._named if has_named else Columns()
            if self._is_classifier:
                whole = replace(conversation_in(record, columns.found_in(record)), answers=[])
                return list(bare(self._template.encode([whole])[0]))
            found = conversation_in(record, columns, needs_completion=False)
        except Missing as error:
            if self._drops:
                return None
            raise UserError(f"{error.problem}. Fill it in, or remove the row.") from None
        while found.messages and found.messages[-1]["role"] == ASSISTANT:  # it is answered anew
            found.messages.pop()
        if not found.messages:
            raise UserError(f"{record.place} has nothing to answer. Add a message of the user.")
        return self._template.prompt(found)


def lines_of(path: Path, column: str) -> list[Record]:
    """Returns a record for each line of a text file that is not empty."""
    with TextFile(path).open() as text:
        lines = [(number, line.rstrip("\n")) for number, line in enumerate(text, 1) if line.strip()]
    return [Record(f"{path}, line {number}", {column: line}) for number, line in lines]
