"""What a table's first record tells: whether it holds conversations, and which template they go through."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ortsweep.config.data import OWN, PLAIN, TABLES, USUAL_LABELS, Data, template_file
from ortsweep.data.readers.conversations.messages import ANSWERS, USUAL_MESSAGES, USUAL_PAIRS, Columns, holds_turns
from ortsweep.data.readers.conversations.records import Record, Records
from ortsweep.data.readers.conversations.template import named_turns_template, plain_template
from ortsweep.data.readers.names import USUAL_TEXTS, key_of
from ortsweep.data.readers.opening import TextFile
from ortsweep.errors import UserError

logger = logging.getLogger(__name__)


def holds_conversations(path: Path, data: Data) -> bool:
    """Whether the settings name columns of conversations, or else the file has them by name and no column of text."""
    if data.messages or data.prompt:
        return True
    if data.format not in TABLES or data.text:
        return False
    record = first_record(path, data)
    names, turns = set(map(key_of, record.cells)), record.get(*USUAL_MESSAGES)
    is_prose = isinstance(turns, str) and not holds_turns(turns)
    has_turns = not is_prose and not names.isdisjoint(USUAL_MESSAGES)
    if not (has_turns or any(map(names.issuperset, USUAL_PAIRS))):
        if names.issuperset(ANSWERS) and names.isdisjoint(USUAL_TEXTS) and not has_labels(path, data):
            raise UserError(f"{path} holds preferences. Set `loss` to dpo or ipo, or for a reward model to pairwise.")
        return False
    if not has_turns and set(map(key_of, data.label)) & {name for pair in USUAL_PAIRS for name in pair}:
        return False
    if not names.isdisjoint(USUAL_TEXTS):
        keys = "`data.messages`" if has_turns else "`data.prompt` and `data.completion`"
        logger.warning("%s has conversations beside its texts. To learn from those instead, set %s.", path, keys)
        return False
    return True


def has_labels(path: Path, data: Data) -> bool:
    """Whether the table is a classifier's."""
    names = map(key_of, first_record(path, data).cells)
    return data.pack is None and (bool(data.label) or not set(USUAL_LABELS).isdisjoint(names))


def choose_template(tokenizer: Any, path: Path, data: Data, for_classifier: bool = False) -> None:
    """Gives the tokenizer the chat template that the conversations in `path` go through."""
    if file := template_file(data):
        with TextFile(file).open() as text:
            tokenizer.chat_template = text.read()
    elif data.chat_template not in (None, OWN):
        tokenizer.chat_template = plain_template(tokenizer) if data.chat_template == PLAIN else data.chat_template
    elif not tokenizer.chat_template and for_classifier and not data.chat_template:
        logger.info("The tokenizer has no chat template, so each message is a line that starts with its role.")
        tokenizer.chat_template = named_turns_template(tokenizer)
    elif not tokenizer.chat_template:
        problem = f"The tokenizer '{data.tokenizer}' has no chat template for the conversations in {path}."
        if data.chat_template or not _has_plain_prompts(path, data):
            raise UserError(f"{problem} Choose the model's instruct variant, or give one in `data.chat_template`.")
        logger.warning(
            "%s So each completion follows its prompt directly. Set `data.chat_template: plain` to confirm that.",
            problem,
        )
        tokenizer.chat_template = plain_template(tokenizer)


def _has_plain_prompts(path: Path, data: Data) -> bool:
    record, columns = first_record(path, data), Columns.of(data)
    has_messages = columns.messages or columns.of_messages(record) or holds_turns(record.get(*ANSWERS))
    return not has_messages and not isinstance(record.get(columns.of_pair(record)[0]), list | dict)


def first_record(path: Path, data: Data, expected: Sequence[str] = ()) -> Record:
    """It gives no warnings, since the reader that is then chosen does."""
    expected, level = expected or [*Columns.of(data).names, *USUAL_LABELS, *USUAL_TEXTS], logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        return next(iter(Records(path, data.format, expected, data.sheet, keeps_spaces=True)), Record(str(path), {}))
    finally:
        logging.disable(level)
