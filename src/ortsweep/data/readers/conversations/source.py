"""The reader of conversations. A first reading checks every record, and a second tokenizes them."""

import functools
import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np

from ortsweep.config.data import Data
from ortsweep.config.values import show
from ortsweep.data.readers.conversations.messages import Columns, Conversation, Missing, conversation_in
from ortsweep.data.readers.conversations.records import Records
from ortsweep.data.readers.conversations.rendering import check_template_args
from ortsweep.data.readers.conversations.template import TEMPLATE_ARGS, ChatTemplate
from ortsweep.data.readers.rows import in_groups
from ortsweep.data.readers.sequences import Encoding, whole_sequences
from ortsweep.data.readers.source import Files, SampleRange, Source, Workers
from ortsweep.data.shards.pb import Batch
from ortsweep.errors import UserError
from ortsweep.store.template_days import TEMPLATE_DATE

logger = logging.getLogger(__name__)

_AT_ONCE = 1024  # conversations that are tokenized, and packed, together
_CONVERSATION = "conversation"  # the key of a chunk


def read_conversations(files: Files, data: Data, workers: Workers, tokenizer: Any, day: date) -> Source:
    """Makes a sample of each conversation, or packs several into one. The loss counts the assistant's turns."""
    columns, template = Columns.of(data), ChatTemplate(tokenizer, day, data.chat_template_args)
    packs = data.pack is True
    if data.stride:
        raise UserError(f"{show('data.stride', data.stride)} has no effect on conversations. Remove it.")
    if data.separate_documents and not packs:
        raise UserError("`data.separate_documents: true` has no effect on conversations without `data.pack: true`.")
    check_template_args(data.chat_template_args, tokenizer, "`data.chat_template_args`")
    usual_args: list[dict[str, Any]] = []  # for each file, those that all of its rows give to the template

    def conversations(records: Records) -> Iterator[Conversation | None]:
        for record in records:
            found = None
            with suppress(*[Missing] * (data.missing == "drop")):
                found = conversation_in(record, columns)
            yield found

    def chunks(records: Records) -> Iterator[Batch]:
        for group in in_groups(filter(None, conversations(records)), _AT_ONCE):
            yield {_CONVERSATION: np.array(group, object)}

    def checked(path: Path) -> SampleRange:
        records, total, kept = Records(path, data.format, columns.names, data.sheet, template.is_plain), 0, 0
        shared: dict[str, Any] = {}
        for each in conversations(records):
            total, kept = total + 1, kept + bool(each)
            if each:
                shared = _in_both(shared, each.template_args) if kept > 1 else each.template_args
            workers.advance(1)
        if not kept:
            raise UserError(f"{path} holds no whole conversation. Add some, or leave the file out.")
        if kept < total:
            logger.warning("%s: dropping %d of %d rows, which lack a value.", path, total - kept, total)
        usual_args.append(shared)
        return SampleRange(kept, functools.partial(chunks, records))

    rows = Source(workers.map("conversations checked", checked, files))
    padding = tokenizer.pad_token_id or 0
    encoding = Encoding("conversations", lambda chunk: template.encode(chunk[_CONVERSATION].tolist()), padding, packs)
    source = whole_sequences(rows, data, workers, encoding)
    if not template.end_tokens:
        logger.warning(
            "The chat template ends an answer with %r, which is no special token, so transformers will not know when "
            "to stop generating. Have it write {{ eos_token }} after each answer.",
            template.end_text,
        )
    facts = {
        "conversations": {key: name for key, name in columns._asdict().items() if name},
        "end_token_ids": tokenizer.convert_tokens_to_ids(template.end_tokens),
        "missing": data.missing,
    }
    facts |= {TEMPLATE_DATE: template.day.isoformat()} if template.day else {}
    # New prompts get what all rows had, so that they look as the model has always seen them.
    args = data.chat_template_args | functools.reduce(_in_both, usual_args)
    facts |= {TEMPLATE_ARGS: dict(sorted(args.items()))} if args else {}
    return replace(source, facts=source.facts | facts)


def _in_both(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in first.items() if second.get(name) == value}
