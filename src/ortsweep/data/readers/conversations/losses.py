"""Refuses a conversation of which the template leaves something out."""

from contextlib import suppress
from dataclasses import replace

from ortsweep.data.readers.conversations.dialect import Dialect
from ortsweep.data.readers.conversations.excerpts import Excerpts
from ortsweep.data.readers.conversations.marks import Kind, Marked, Part, without_marks
from ortsweep.data.readers.conversations.messages import ASSISTANT, CALLS, Conversation, Message
from ortsweep.data.readers.conversations.rendering import ANOTHER, Renderer
from ortsweep.errors import UserError

_TO_LEARN_REASONING = (
    " To learn it, give a template that writes it in `data.chat_template`, or switch it on in "
    "`data.chat_template_args` if the template has a switch. Otherwise remove it from the data."
)


def check_nothing_is_lost(found: Marked, dialect: Dialect, excerpts: Excerpts) -> None:
    """A template may drop by design what it wrote while the turn was the latest, as Qwen3's does with reasoning."""
    conversation, written, counted = found.conversation, dict(found.runs), set(found.conversation.answers)
    when_latest: dict[int, dict[int, int]] = {}
    for mark, part in found.parts.items():
        if mark in found.places:
            continue
        number = part.message
        is_answer = conversation.messages[number]["role"] == ASSISTANT and number in written
        if is_answer and number not in counted and part.kind in (Kind.REASONING, Kind.PIECE):
            continue
        if is_answer and part.kind not in (Kind.CALL, Kind.ARGUMENT):
            if number not in when_latest:
                when_latest[number] = _marks_when_latest(number, dialect.renderer, excerpts)
            if mark in when_latest[number]:
                continue
        raise _error_for(conversation, part, number in written)
    # These have no marks, so the text must depend on them.
    if conversation.tools and _gives(found.text, replace(conversation, tools=None), dialect.renderer):
        raise _left_out(conversation, "the column 'tools'")
    if not any(part.kind is Kind.ARGUMENT for part in found.parts.values()):
        emptied = replace(conversation, messages=list(map(_without_arguments, conversation.messages)))
        if emptied != conversation and _gives(found.text, emptied, dialect.renderer):
            raise _left_out(conversation, "the arguments of the tool calls")


def _marks_when_latest(number: int, renderer: Renderer, excerpts: Excerpts) -> dict[int, int]:
    with suppress(UserError):
        return without_marks(renderer.text(excerpts.short(number + 1)))[1]
    return without_marks(renderer.text(excerpts.whole(number + 1)))[1]


def _gives(text: str, conversation: Conversation, renderer: Renderer) -> bool:
    with suppress(UserError):
        return without_marks(renderer.text(conversation))[0] == text
    return False


def _without_arguments(message: Message) -> Message:
    calls = [each | {"function": each["function"] | {"arguments": {}}} for each in message.get(CALLS, [])]
    return message | {CALLS: calls} if calls else message


def _error_for(conversation: Conversation, part: Part, has_other_parts: bool) -> UserError:
    message, where = conversation.messages[part.message], f"in message {part.message + 1}"
    if part.kind is Kind.REASONING:
        return _left_out(conversation, f"the reasoning {where}", _TO_LEARN_REASONING)
    if part.kind in (Kind.CALL, Kind.ARGUMENT):
        return _left_out(conversation, f"{part.kind.value} {where}")
    if not has_other_parts:
        is_answer = message["role"] == ASSISTANT
        what = f"the answer {where}" if is_answer else f"message {part.message + 1}, of the role {message['role']!r}"
        return _left_out(conversation, what)
    lost = f"{part.value[: part.end][-40:]!r} {where}"
    if CALLS in message:
        return _left_out(conversation, f"the text beside the tool call, {lost}")
    if message["role"] == ASSISTANT:
        return _left_out(conversation, f"the reasoning or other text that ends in {lost}", _TO_LEARN_REASONING)
    return _left_out(conversation, f"the text that ends in {lost}")


def _left_out(conversation: Conversation, what: str, remedy: str = f" Remove that, or {ANOTHER}.") -> UserError:
    return UserError(f"{conversation.place}: the chat template leaves out {what}.{remedy}")
