"""The reader of conversations. A first reading checks every record, and a second tokenizes them."""

import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np

from ortsweep.config.data import Data
from ortsweep.config.values import show
from ortsweep.data.readers.conversations.messages import Columns, Conversation, Missing, conversation_in
from ortsweep.data.readers.conversations.records import Record, Records
from ortsweep.data.readers.conversations.rendering import check_template_args
from ortsweep.data.readers.conversations.template import TEMPLATE_ARGS, ChatTemplate
from ortsweep.data.readers.rows import in_groups
from ortsweep.data.readers.sequences import Encoding, whole_sequences
from ortsweep.data.readers.source import Files, SampleRange, Source, Workers
from ortsweep.data.shards.pb import Batch
from ortsweep.errors import UserError
from ortsweep.store.template_days import TEMPLATE_DATE

logger = logging.getLogger(__name__)

_AT_ONCE = 1024  # rows that are tokenized, and packed, together
ROWS = "rows"  # the key of a chunk


def read_conversations(files: Files, data: Data, workers: Workers, tokenizer: Any, day: date) -> Source:
    """Makes a sample of each conversation, or packs several into one. The loss counts the assistant's turns."""
    columns, packs = Columns.of(data), data.pack is True
    if data.stride:
        raise UserError(f"{show('data.stride', data.stride)} has no effect on conversations. Remove it.")
    if data.separate_documents and not packs:
        raise UserError("`data.separate_documents: true` has no effect on conversations without `data.pack: true`.")
    template = checked_template(tokenizer, data, day)

    def records_in(path: Path) -> Records:
        return Records(path, data.format, columns.names, data.sheet, template.is_plain)

    rows, args = checked_rows(files, data, workers, "conversation", records_in, lambda x: [conversation_in(x, columns)])
    padding = tokenizer.pad_token_id or 0
    encoding = Encoding("conversations", lambda chunk: template.encode([x for (x,) in chunk[ROWS]]), padding, packs)
    source = whole_sequences(rows, data, workers, encoding)
    return replace(source, facts=source.facts | facts_of(template, columns, data, args, writes=True))


def checked_template(tokenizer: Any, data: Data, day: date) -> ChatTemplate:
    """Returns the tokenizer's template with `data.chat_template_args`, or refuses those."""
    check_template_args(data.chat_template_args, tokenizer, "`data.chat_template_args`")
    return ChatTemplate(tokenizer, day, data.chat_template_args)


def checked_rows(
    files: Files,
    data: Data,
    workers: Workers,
    noun: str,
    records_in: Callable[[Path], Records],
    read: Callable[[Record], Sequence[Any]],
) -> tuple[Source, dict[str, Any]]:
    """Returns a source with what `read` makes of each record under ROWS, and the template's shared arguments."""
    usual_args: list[dict[str, Any]] = []  # for each file

    def rows_in(records: Records) -> Iterator[Sequence[Any] | None]:
        for record in records:
            found = None
            with suppress(*[Missing] * (data.missing == "drop")):
                found = read(record)
            yield found

    def chunks(records: Records) -> Iterator[Batch]:
        for group in in_groups(filter(None, rows_in(records)), _AT_ONCE):
            yield {ROWS: np.fromiter(group, object)}

    def checked(path: Path) -> SampleRange:
        records, total, kept = records_in(path), 0, 0
        shared: dict[str, Any] = {}
        for each in rows_in(records):
            total, kept = total + 1, kept + bool(each)
            if each and isinstance(first := each[0], Conversation):
                shared = _in_both(shared, first.template_args) if kept > 1 else first.template_args
            workers.advance(1)
        if not kept:
            raise UserError(f"{path} holds no whole {noun}. Add some, or leave the file out.")
        if kept < total:
            logger.warning("%s: dropping %d of %d rows, which lack a value.", path, total - kept, total)
        usual_args.append(shared)
        return SampleRange(kept, functools.partial(chunks, records))

    return Source(workers.map(f"{noun}s checked", checked, files)), functools.reduce(_in_both, usual_args)


def facts_of(
    template: ChatTemplate, columns: Columns, data: Data, args: dict[str, Any], writes: bool
) -> dict[str, Any]:
    """Returns what dataset.json says of conversations that have been encoded, for a model that `writes` or not."""
    facts: dict[str, Any] = {"conversations": {key: name for key, name in columns._asdict().items() if name}}
    if writes:
        if not template.end_tokens:
            logger.warning(
                "The chat template ends an answer with %r, which is no special token, so transformers will not know "
                "when to stop generating. Have it write {{ eos_token }} after each answer.",
                template.end_text,
            )
        facts["end_token_ids"] = template.end_token_ids
    facts |= {"missing": data.missing} | ({TEMPLATE_DATE: template.day.isoformat()} if template.day else {})
    # New prompts get what all rows had, so that they look as the model has always seen them.
    args = data.chat_template_args | args
    return facts | ({TEMPLATE_ARGS: dict(sorted(args.items()))} if args else {})


def _in_both(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in first.items() if second.get(name) == value}
