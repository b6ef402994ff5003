"""Where a template puts each part of a conversation.

A mark is put at the end of each text, reasoning, call's name and argument, and the conversation is rendered with them.
Marks that change anything else in the result are left out. So no part is ever looked for by its own words.
"""

import itertools
import re
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from typing import Any, NamedTuple

from ortsweep.data.readers.conversations.messages import ASSISTANT, CALLS, Conversation, Message, reasoning_in
from ortsweep.data.readers.conversations.rendering import ANOTHER, Renderer
from ortsweep.errors import UserError

_MARK = "~^8510372:{}^~"  # no change of letter case and no escaping alters it
_MARKS = re.compile(r"~\^8510372:(\d+)\^~")
_TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]|◁[^◁▷\s]+▷")  # at which templates cut a text


class Kind(Enum):
    """What a mark stands in. The values are for messages."""

    TEXT = "the text"
    PIECE = "a part of the text"  # before its end, such as reasoning within tags
    REASONING = "the reasoning"
    CALL = "the tool call"
    ARGUMENT = "the arguments of the tool call"


class Part(NamedTuple):
    """What a mark follows."""

    message: int
    kind: Kind
    value: str  # the text that holds the mark
    end: int  # where in it


@dataclass(frozen=True)
class Marked:
    """A conversation with marks, and its text without them."""

    conversation: Conversation
    text: str
    parts: dict[int, Part]  # by the number of the mark
    places: dict[int, int]  # in the text, in order. The marks of what the template leaves out have none

    @cached_property
    def runs(self) -> list[tuple[int, list[int]]]:
        """A message's number with marks of it that follow each other. Gemma 4 puts results amid their call's turn."""
        return [(number, list(run)) for number, run in itertools.groupby(self.places, lambda x: self.parts[x].message)]

    def start_of(self, mark: int) -> int | None:
        """Returns where the text that holds a mark begins, if the template wrote it unchanged."""
        part = self.parts[mark]
        before = part.value[: part.end].lstrip()
        return self.places[mark] - len(before) if self.text.endswith(before, 0, self.places[mark]) else None


def marked(conversation: Conversation, renderer: Renderer) -> Marked:
    """Renders a conversation, and finds its parts."""
    text = renderer.text(conversation)

    def attempt(chosen: Container[int] | None) -> Marked | None:
        with_marks, parts = _with_marks(conversation, chosen)
        try:
            found, places = without_marks(renderer.text(with_marks))
        except UserError:
            return None
        return Marked(with_marks, text, parts, places) if found == text else None

    def harmless(marks: Sequence[int]) -> list[int]:
        if attempt(set(marks)):
            return list(marks)
        half = len(marks) // 2
        return harmless(marks[:half]) + harmless(marks[half:]) if half else []

    if found := attempt(None) or attempt(set(harmless(list(_with_marks(conversation, None)[1])))):
        return found
    raise UserError(f"{conversation.place}: the answers cannot be found in the chat template's text, so {ANOTHER}.")


def without_marks(text: str) -> tuple[str, dict[int, int]]:
    """Returns the text without marks, and where in it each one first stood."""
    pieces = _MARKS.split(text)
    places: dict[int, int] = {}
    for mark, place in zip(pieces[1::2], itertools.accumulate(map(len, pieces[::2])), strict=False):
        places.setdefault(int(mark), place)
    return "".join(pieces[::2]), places


def _with_marks(conversation: Conversation, chosen: Container[int] | None) -> tuple[Conversation, dict[int, Part]]:
    parts: dict[int, Part] = {}
    numbers = itertools.count()

    def message_with_marks(number: int, message: Message) -> Message:
        def put(value: str, kind: Kind) -> str:
            ends = _ends_in(value, message["role"] == ASSISTANT) if kind is Kind.TEXT else [len(value.rstrip())]
            pieces, start = [], 0
            for end in filter(None, ends):
                mark = next(numbers)
                if chosen is None or mark in chosen:
                    parts[mark] = Part(number, kind if end == ends[-1] else Kind.PIECE, value, end)
                    pieces += [value[start:end], _MARK.format(mark)]
                    start = end
            return "".join([*pieces, value[start:]])

        # The same reasoning under several keys is one part, since a template reads only one of them.
        given = reasoning_in(message)
        reasoning = {each: put(each, Kind.REASONING) for each in dict.fromkeys(given.values())}
        changed: Message = {key: reasoning[each] for key, each in given.items()}
        if "content" in message:
            changed["content"] = put(message["content"], Kind.TEXT)
        for call in message.get(CALLS, []):
            name = put(str(call["function"]["name"]), Kind.CALL)
            arguments = with_texts(call["function"]["arguments"], lambda each: put(each, Kind.ARGUMENT))
            function = call["function"] | {"name": name, "arguments": arguments}
            changed.setdefault(CALLS, []).append(call | {"function": function})
        return message | changed

    messages = list(itertools.starmap(message_with_marks, enumerate(conversation.messages)))
    return replace(conversation, messages=messages), parts


def _ends_in(content: str, is_answer: bool) -> list[int]:
    """Where a content's marks go: after each piece between tags, before the spaces that a template may trim."""
    edges = [0, *(edge for tag in _TAG.finditer(content) for edge in tag.span()), len(content)]
    pieces = ((start, content[start:end].rstrip()) for start, end in zip(edges[::2], edges[1::2], strict=True))
    ends = [start + len(piece) for start, piece in pieces if piece]
    if len(edges) == 2 and (first_word := re.search(r"\S+", content)):
        ends.append(first_word.end())
    # Qwen3's tells a tool's result by the tag with which a user's message ends.
    return sorted({*ends, len(content.rstrip())} if is_answer or not ends else set(ends))


def with_texts(value: Any, change: Callable[[str], str]) -> Any:
    """Returns a JSON value with each of its texts changed."""
    if isinstance(value, dict):
        return {key: with_texts(each, change) for key, each in value.items()}
    if isinstance(value, list):
        return [with_texts(each, change) for each in value]
    return change(value) if isinstance(value, str) else value
