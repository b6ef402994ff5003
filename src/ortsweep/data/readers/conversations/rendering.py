"""Runs a tokenizer's chat template."""

import inspect
import re
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from datetime import date
from os.path import commonprefix
from typing import Any

from ortsweep.data.readers.conversations.calendar import on_day
from ortsweep.data.readers.conversations.messages import Conversation
from ortsweep.errors import UserError, first_line

ANOTHER = "give another template in `data.chat_template`"


class Renderer:
    """The template as a function of a conversation. Its failures are UserErrors."""

    def __init__(self, tokenizer: Any, day: date | None, takes_parts: bool = False) -> None:
        """With `takes_parts`, each content is a list of one text, as the templates of models that see images want."""
        self.tokenizer, self._day, self._takes_parts = tokenizer, day, takes_parts

    def apply(self, conversation: Conversation, **options: bool) -> Any:
        """As transformers' `apply_chat_template`."""
        messages = conversation.messages
        if self._takes_parts:
            messages = [x | {"content": [{"type": "text", "text": x.get("content", "")}]} for x in messages]
        given: dict[str, Any] = conversation.template_args | options
        try:
            with on_day(self._day) if self._day else nullcontext():
                return self.tokenizer.apply_chat_template(messages, tools=conversation.tools, **given)
        except Exception as error:  # a template is a program, and may fail in any way
            line = f" in its line {error.lineno}" if hasattr(error, "lineno") else ""
            raise UserError(
                f"{conversation.place}: the chat template fails{line} ({first_line(error)}). "
                f"Correct that, or {ANOTHER}."
            ) from None

    def text(self, conversation: Conversation, as_prompt: bool = False) -> str:
        return str(self.apply(conversation, tokenize=False, add_generation_prompt=as_prompt))

    def source(self, conversation: Conversation) -> str:
        return str(self.tokenizer.get_chat_template(tools=conversation.tools))


def check_template_args(args: Mapping[str, Any], tokenizer: Any, place: str, may_be_idle: bool = False) -> None:
    """Refuses those that no template reads, unless they `may_be_idle` and hold no text."""
    of_transformers = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters} - {"documents"}
    for name, value in args.items():
        if name in of_transformers:
            raise UserError(f"{place}: {name!r} is transformers' own argument, and not the template's. Remove it.")
        matters = not may_be_idle or (isinstance(value, str | list | dict) and bool(value))
        if matters and not re.search(rf"(?:\b|(?<=\\n)){re.escape(name)}\b", str(tokenizer.chat_template)):
            raise UserError(f"{place}: the chat template never reads {name!r}. Correct or remove that, or {ANOTHER}.")


def shared_start(*texts: str) -> str:
    """Texts that go on with different tags, such as <think> and <tool_call>, share no part of those."""
    shared = commonprefix(texts)  # noqa: RUF071 (these are no paths)
    return shared if shared in texts else re.sub(r"<[^<>\s]*\Z", "", shared)


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Returns a pattern that matches the longest of the texts, and nothing if there are none."""
    return re.compile("|".join(map(re.escape, sorted(filter(None, texts), key=len, reverse=True))) or "(?!)")
