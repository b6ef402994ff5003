"""A tokenizer's chat template: the tokens of a conversation, and which of them the assistant writes."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date
from typing import Any

import numpy as np

from ortsweep.data.readers.conversations.calendar import day_in, reads_the_clock
from ortsweep.data.readers.conversations.dialect import Dialect
from ortsweep.data.readers.conversations.excerpts import Excerpts
from ortsweep.data.readers.conversations.losses import check_nothing_is_lost
from ortsweep.data.readers.conversations.marks import marked
from ortsweep.data.readers.conversations.messages import ASSISTANT, CALLS, ROW_ARGS, Conversation
from ortsweep.data.readers.conversations.rendering import Renderer, check_template_args
from ortsweep.data.readers.conversations.spans import Answers, Span
from ortsweep.data.readers.flags import UNCOUNTED
from ortsweep.data.tokenizer import TOKENIZING, end_token, own_start_tokens, tokens_of
from ortsweep.errors import UserError
from ortsweep.store.template_days import USUAL_DAY

TEMPLATE_ARGS = "chat_template_args"  # in dataset.json, if there are any
AS_TEXTS = "as_texts"  # there, if the rows went through no template, though the tokenizer keeps its own
_GENERATION_TAG = re.compile(r"\{%-?\s*generation\s*-?%\}")
_PLAIN = "{# Each completion follows its prompt directly. #}"
_MOST_DIALECTS = 64  # that are kept, since each row may have arguments of its own


def plain_template(tokenizer: Any) -> str:
    """Returns a template that writes no roles: only the tokenizer's own start, and its end token after each answer."""
    start = "".join(tokenizer.convert_ids_to_tokens(own_start_tokens(tokenizer)))
    end = tokenizer.convert_ids_to_tokens(end_token(tokenizer))
    turn = "{{ message.content }}{% if message.role == 'assistant' %}{{ " + repr(end) + " }}{% endif %}"
    return _PLAIN + "{{ " + repr(start) + " }}{% for message in messages %}" + turn + "{% endfor %}"


def named_turns_template(tokenizer: Any) -> str:
    """Returns a template for a classifier: a line for each message, within the tokens that frame any of its texts."""
    with TOKENIZING:
        framed = tokenizer("a", return_special_tokens_mask=True)
    marked = zip(tokenizer.convert_ids_to_tokens(framed["input_ids"]), framed["special_tokens_mask"], strict=True)
    start, *_, end = "".join(token if is_special else "\n" for token, is_special in marked).split("\n")
    turns = "{% for message in messages %}{{ message.role + ': ' + message.content + '\\n' }}{% endfor %}"
    return "{{ " + repr(start) + " }}" + turns + "{{ " + repr(end) + " }}"


class ChatTemplate:
    """Turns conversations into tokens, with the template that the tokenizer has."""

    def __init__(self, tokenizer: Any, day: date = USUAL_DAY, args: Mapping[str, Any] | None = None) -> None:
        """The template gets `args`, unless a conversation has its own value for one."""
        self._tokenizer, self._args = tokenizer, dict(args or {})
        self.day = day if reads_the_clock(tokenizer) else None
        """The day that the template takes for today, if it asks."""
        self.is_plain = str(tokenizer.chat_template).startswith(_PLAIN)
        """Then only the data's own spaces part a prompt from its completion."""
        self._dialects: dict[str, Dialect] = {}
        self._answer_ends: set[tuple[str, ...]] = set()
        self._call_ends: set[str] = set()
        self.end_text = ""
        """What ends the answers that were encoded, if no special token does."""

    @classmethod
    def of(cls, description: Mapping[str, Any], tokenizer: Any) -> "ChatTemplate":
        """Returns the template as the samples of which this is the dataset.json went through it."""
        if AS_TEXTS in description and "packed" in description:
            tokenizer.chat_template = plain_template(tokenizer)
        return cls(tokenizer, day_in(description), description.get(TEMPLATE_ARGS))

    @property
    def end_tokens(self) -> list[str]:
        """The special tokens that end the answers and the calls that were encoded."""
        of_answers = (token for each in sorted(self._answer_ends) for token in each)
        return list(dict.fromkeys(filter(None, [*of_answers, *sorted(self._call_ends)])))

    @property
    def end_token_ids(self) -> list[int]:
        return list(self._tokenizer.convert_tokens_to_ids(self.end_tokens))

    def usual_dialect(self) -> Dialect:
        """Returns that of a conversation without tools or arguments of its own."""
        return self._fitted(Conversation("`data.chat_template`"))[1]

    def prompt(self, conversation: Conversation) -> list[int]:
        """Returns the tokens after which the assistant's next answer starts."""
        conversation, dialect = self._fitted(conversation)
        return tokens_of([dialect.renderer.text(conversation, as_prompt=True)], self._tokenizer)[0]

    def encode(self, conversations: Sequence[Conversation]) -> list[np.ndarray]:
        """Returns each conversation's tokens, as transformers makes them, with the flag UNCOUNTED outside answers."""
        fitted = list(map(self._fitted, conversations))
        texts, spans = zip(*(self._text_and_answers(*each) for each in fitted), strict=True)
        with TOKENIZING:
            encoded = self._tokenizer(list(texts), add_special_tokens=False, return_offsets_mapping=True)
        if "offset_mapping" not in encoded:
            raise UserError("The tokenizer cannot say where its tokens lie. Name one that has a tokenizer.json.")
        sequences = []
        for (conversation, dialect), own_spans, tokens, offsets in zip(
            fitted, spans, encoded["input_ids"], encoded["offset_mapping"], strict=True
        ):
            starts, ends = np.maximum.accumulate(np.array(offsets, int).reshape(-1, 2)).T.copy()
            answers = [slice(ends.searchsorted(start, "right"), starts.searchsorted(end)) for start, end in own_spans]
            is_counted = _counted(conversation, dialect.renderer, answers, len(tokens))
            sequences.append(np.array(tokens, np.int64) | np.where(is_counted, 0, UNCOUNTED))
        return sequences

    def _fitted(self, conversation: Conversation) -> tuple[Conversation, Dialect]:
        own = conversation.template_args
        conversation = replace(conversation, template_args=self._args | own)
        key = json.dumps([own, bool(conversation.tools), any(CALLS in x for x in conversation.messages)], default=str)
        if not (dialect := self._dialects.get(key)):
            check_template_args(own, self._tokenizer, f"{conversation.place}, column '{ROW_ARGS}'", may_be_idle=True)
            dialect = Dialect(self._tokenizer, self.day, conversation)
            if len(self._dialects) < _MOST_DIALECTS:
                self._dialects[key] = dialect
        return dialect.fitted(conversation), dialect

    def _text_and_answers(self, conversation: Conversation, dialect: Dialect) -> tuple[str, list[Span]]:
        excerpts = Excerpts(found := marked(conversation, dialect.renderer))
        check_nothing_is_lost(found, dialect, excerpts)
        self._answer_ends.add(tuple(dialect.end_tokens))
        if not dialect.end_tokens:
            self.end_text = dialect.end_text
        if any(CALLS in conversation.messages[number] for number in conversation.answers):
            self._call_ends.add(dialect.call_end.token)
        answers = Answers(found, dialect, excerpts)
        return answers.text, answers.spans()


def _counted(conversation: Conversation, renderer: Renderer, answers: list[slice], length: int) -> np.ndarray:
    """A template's own generation markers decide, if it has them. Some leave out the end token, which is added."""
    counts_all = len(conversation.answers) == sum(each["role"] == ASSISTANT for each in conversation.messages)
    has_markers = bool(answers) and counts_all and _GENERATION_TAG.search(renderer.source(conversation))
    is_counted = np.zeros(length, bool)
    if has_markers:
        with TOKENIZING:
            mask = renderer.apply(conversation, return_assistant_tokens_mask=True)["assistant_masks"][:length]
        is_counted[: len(mask)] = mask
    for each in answers:
        is_counted[each] = np.logical_or.accumulate(is_counted[each]) if has_markers else True
    return is_counted
