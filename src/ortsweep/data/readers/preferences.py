"""Rows with a chosen and a rejected answer, as texts or as conversations, with or without a column for the prompt."""

import functools
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from os.path import commonprefix
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ortsweep.config.data import PLAIN, TABLES, Data, format_of
from ortsweep.config.values import show
from ortsweep.data.context import warn_of_truncation
from ortsweep.data.convert import Conversion
from ortsweep.data.readers.conversations import messages
from ortsweep.data.readers.conversations.finding import choose_template, first_record
from ortsweep.data.readers.conversations.messages import ANSWERS, ASSISTANT, PROMPT, Columns, Conversation, Missing
from ortsweep.data.readers.conversations.prompts import lines_of
from ortsweep.data.readers.conversations.records import Record, Records
from ortsweep.data.readers.conversations.source import ROWS, checked_rows, checked_template, facts_of
from ortsweep.data.readers.conversations.template import AS_TEXTS, ChatTemplate
from ortsweep.data.readers.flags import UNCOUNTED, bare
from ortsweep.data.readers.names import USUAL_TEXTS, is_identifier, key_of
from ortsweep.data.readers.sequences import Encoding, whole_sequences
from ortsweep.data.readers.source import Source
from ortsweep.data.readers.text import INPUT_IDS
from ortsweep.data.readers.tokenized import as_batch, with_facts_of
from ortsweep.data.shards.pb import Batch
from ortsweep.data.tokenizer import TOKENIZING, load_stored_tokenizer, load_tokenizer
from ortsweep.errors import UserError, list_some, suggest
from ortsweep.store.paths import TOKENIZER

logger = logging.getLogger(__name__)

_USUAL_PROMPTS = (PROMPT, "question", messages.INSTRUCTION, "query")


class Text(NamedTuple):
    """An answer that follows its prompt directly."""

    prompt: str
    answer: str


Answer = Text | Conversation


def read_preferences(conversion: Conversion, has_labels: bool) -> Source:
    """Makes two samples of each row. With `has_labels` they are a language model's, and count the answers' tokens."""
    data, path = conversion.data, conversion.files["train"][0]
    if data.format not in TABLES:
        raise UserError(f"{path} is no table. Give JSON Lines, Parquet or CSV with the columns chosen and rejected.")
    if not conversion.tokenizer:
        raise UserError(f"The answers in {path} need a tokenizer. Name one in `data.tokenizer`.")
    tokenizer, first = load_tokenizer(conversion.tokenizer), first_record(path, data, ANSWERS)
    prompt = _column_of_prompts(first, data)
    if as_texts := _are_texts(first, prompt, data):
        _check_texts(first, prompt, data, is_for_chat=has_labels and bool(tokenizer.chat_template))
    else:
        choose_template(tokenizer, path, data, for_classifier=not has_labels)
    tokenizer.save_pretrained(conversion.folder / TOKENIZER)
    template = checked_template(tokenizer, data, conversion.day)

    def pair_in(record: Record) -> list[Answer]:
        pair = _pair_in(record, prompt, as_texts)
        return pair if has_labels or as_texts else [replace(x, answers=[]) for x in pair if isinstance(x, Conversation)]

    def records_in(path: Path) -> Records:
        return Records(path, data.format, ANSWERS, data.sheet, keeps_spaces=as_texts or template.is_plain)

    def tokens_of(chunk: Batch) -> list[np.ndarray]:
        return _tokens_of(chunk[ROWS].tolist(), tokenizer, template)

    rows, args = checked_rows(conversion.files, data, conversion.workers, "pair", records_in, pair_in)
    encoding = Encoding("pairs", tokens_of, tokenizer.pad_token_id or 0, packs=False, together=2, has_labels=has_labels)
    source = whole_sequences(rows, data, conversion.workers, encoding)
    facts = facts_of(template, Columns(prompt=prompt), data, args, writes=has_labels and not as_texts)
    facts |= {AS_TEXTS: True} if as_texts else {}
    return with_facts_of(tokenizer, replace(source, facts=source.facts | facts), data)


def _column_of_prompts(first: Record, data: Data) -> str | None:
    if not (names := {key_of(name): name for name in first.cells}):
        raise UserError(f"{first.place} has no rows. Add the pairs.")
    for name in (name for name in ANSWERS if name not in names):
        raise UserError(
            f"{first.place} has no column '{name}', only {list_some(first.cells)}. This loss needs a better answer in "
            "'chosen', and a worse one in 'rejected'."
        )
    if data.prompt and key_of(data.prompt) not in names:
        raise UserError(
            f"{first.place} has no column for {show('data.prompt', data.prompt)}. {suggest(data.prompt, names)}"
        )
    return data.prompt or next((names[name] for name in _USUAL_PROMPTS if name in names), None)


def _are_texts(first: Record, prompt: str | None, data: Data) -> bool:
    """As in TRL, plain texts go through no template. A system prompt, or a template that is asked for, needs one."""
    has_turns = any(messages.holds_turns(first.get(name)) for name in filter(None, [prompt, *ANSWERS]))
    has_system = any(key_of(name) == "system" for name in first.cells)
    return not has_turns and not (prompt and (has_system or data.chat_template not in (None, PLAIN)))


def _check_texts(first: Record, prompt: str | None, data: Data, is_for_chat: bool) -> None:
    if data.chat_template_args or data.chat_template not in (None, PLAIN):
        key = "chat_template_args" if data.chat_template_args else "chat_template"
        raise UserError(f"`data.{key}` has no effect, since {first.place} has texts and no conversations. Remove it.")
    others = [name for name, cell in first.cells.items() if isinstance(cell, str) and key_of(name) not in ANSWERS]
    if not prompt and (left_out := [name for name in others if not is_identifier(name)]):
        logger.warning(
            "%s: leaving out %s. If one is the prompt, name it in `data.prompt`.", first.place, list_some(left_out)
        )
    if prompt and is_for_chat and not data.chat_template:
        logger.warning(
            "%s has texts, so each answer follows its prompt directly, as in TRL. To put them through the model's chat "
            "template, set `data.chat_template: own`. `plain` confirms that they are to stay as they are.",
            first.place,
        )


def _pair_in(record: Record, prompt: str | None, as_texts: bool) -> list[Answer]:
    if not as_texts:
        return [*_conversations_in(record, prompt)]
    start = _text_in(record, prompt) if prompt else ""
    wholes = [start + _text_in(record, name) for name in ANSWERS]
    start = start or commonprefix(wholes).removesuffix(" ")  # noqa: RUF071 (these are no paths)
    return [Text(start, whole[len(start) :]) for whole in wholes]


def _text_in(record: Record, column: str) -> str:
    cell = messages.prompt_in(record, messages.with_input(column))
    if messages.holds_turns(cell):
        raise UserError(f"{record.place}, column '{column}' holds messages, and earlier rows texts. Write all alike.")
    (text := Conversation(record.place)).add(cell, column, "user")
    return str(text.messages[0]["content"])


def _conversations_in(record: Record, prompt: str | None) -> list[Conversation]:
    """The loss counts the assistant's turns after those that the two share."""

    def with_cell(conversation: Conversation, column: str, role: str) -> Conversation:
        cell = messages.prompt_in(record, messages.with_input(column))
        conversation.add(cell, column, None if messages.holds_turns(cell) else role, counts=role == ASSISTANT)
        return conversation

    pair = []
    for name in ANSWERS:
        found, own = messages.opened(record), with_cell(Conversation(record.place), name, ASSISTANT)
        if prompt and (own.messages[0]["role"] == ASSISTANT or messages.is_filled(record.get(prompt))):
            with_cell(found, prompt, "user")
            if own.messages[0]["role"] != ASSISTANT and found.messages[-1]["role"] == "user":
                found.messages.clear()  # the answer's column has the whole conversation, with that prompt
        if not found.messages and own.messages[0]["role"] == ASSISTANT:
            raise Missing(f"{record.place} has no prompt before the answer in '{name}'")
        found.answers = [len(found.messages) + number for number in own.answers]
        found.messages += own.messages
        pair.append(messages.with_system(found, record))
    shared = len([*takewhile(lambda x: x[0] == x[1], zip(*(x.messages[:-1] for x in pair), strict=False))])
    return [replace(each, answers=[number for number in each.answers if number >= shared]) for each in pair]


def _tokens_of(groups: Sequence[Sequence[Answer]], tokenizer: Any, template: ChatTemplate) -> list[np.ndarray]:
    """Each answer's tokens, with the flag UNCOUNTED on its prompt."""
    answers = [each for group in groups for each in group]
    if conversations := [each for each in answers if isinstance(each, Conversation)]:
        encoded = template.encode(conversations)
        for conversation, tokens in zip(conversations, encoded, strict=True):
            if conversation.answers[-1:] == [len(conversation.messages) - 1]:
                for last in np.flatnonzero(tokens & UNCOUNTED == 0)[-1:]:
                    tokens[last:] = bare(tokens[last:])  # TRL counts the newline after the end token too
        return encoded
    texts, end = [each for each in answers if isinstance(each, Text)], tokenizer.eos_token or ""
    with TOKENIZING:
        prompts = tokenizer([each.prompt for each in texts])[INPUT_IDS]
        wholes = tokenizer([(x.prompt + x.answer).removesuffix(end) + end for x in texts])[INPUT_IDS]
    # A token may span the prompt's end, and then belongs to the answers.
    shared = np.array([len(commonprefix(each)) for each in zip(prompts, wholes, strict=True)])  # noqa: RUF071
    starts = shared.reshape(len(groups), -1).min(1).repeat(len(groups[0]))
    return [
        np.array(x) | np.where(np.arange(len(x)) < start, UNCOUNTED, 0) for x, start in zip(wholes, starts, strict=True)
    ]


class NewAnswers:
    """Reads what a reward model is to score: pairs as in training, or one text or conversation in each row."""

    def __init__(self, folder: Path, description: Mapping[str, Any]) -> None:
        self._description, self._tokenizer = description, load_stored_tokenizer(folder)
        self._template, self._as_texts = ChatTemplate.of(description, self._tokenizer), AS_TEXTS in description
        self._prompt = description["conversations"].get(PROMPT)
        self._are_pairs: bool | None = None  # as the first row says
        self._truncated = 0

    def records(self, paths: Sequence[Path], sheet: str | None) -> Iterator[Record]:
        expected = [*ANSWERS, *Columns().names, *USUAL_TEXTS]
        for path in paths:
            kind = format_of(path.name) or self._description["format"]
            yield from (
                lines_of(path, "text") if kind == "text" else Records(path, kind, expected, sheet, self._as_texts)
            )

    def batches(self, records: Sequence[Record], takes_any_length: bool) -> dict[str, Batch]:
        """Returns the samples for each column of the prediction."""
        if self._are_pairs is None:
            self._are_pairs = set(ANSWERS) <= set(map(key_of, records[0].cells))
        try:
            groups = list(map(self._answers_in, records))
        except Missing as error:
            raise UserError(f"{error.problem}. Fill it in, or remove the row.") from None
        tokens, context = _tokens_of(groups, self._tokenizer, self._template), self._description["context"]
        self._truncated += sum(len(each) > context for each in tokens)
        names = [f"reward_{name}" for name in ANSWERS] if self._are_pairs else ["reward"]
        at_least = 0 if takes_any_length else context
        as_samples = functools.partial(as_batch, tokenizer=self._tokenizer, context=context, at_least=at_least)
        return {name: as_samples(tokens[number :: len(names)]) for number, name in enumerate(names)}

    def _answers_in(self, record: Record) -> list[Answer]:
        prompt = next((x for x in filter(None, [self._prompt, *_USUAL_PROMPTS]) if record.get(x) is not None), None)
        if self._are_pairs:
            found = _pair_in(record, prompt, self._as_texts)
        elif not self._as_texts:
            found = [
                messages.conversation_in(
                    record, Columns().found_in(record) if Columns().of_messages(record) else Columns(prompt=prompt)
                )
            ]
        else:
            column = next((name for name in USUAL_TEXTS if record.get(name) is not None), None)
            with suppress(Missing):
                start = "" if column or not prompt else _text_in(record, prompt)
                return [Text(start, _text_in(record, column or messages.COMPLETION))]
            raise Missing(f"{record.place} has no 'text', no 'prompt' and 'completion', and no 'chosen' and 'rejected'")
        return [replace(each, answers=[]) if isinstance(each, Conversation) else each for each in found]

    def warn_of_truncation(self, source: Path) -> None:
        warn_of_truncation(source, self._truncated, self._description)
