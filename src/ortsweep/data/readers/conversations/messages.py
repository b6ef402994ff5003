"""Finds the conversation in a record, in any usual spelling, and gives it the form that chat templates take."""

import json
import re
import unicodedata
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ortsweep.config.data import Data
from ortsweep.data.readers.conversations.records import Record, lookup
from ortsweep.data.readers.names import is_identifier, key_of
from ortsweep.errors import UserError, list_some, suggest

ASSISTANT = "assistant"
USUAL_MESSAGES = ("messages", "conversations", "conversation")
PROMPT, COMPLETION = "prompt", "completion"
INSTRUCTION, OUTPUT, _INPUT = "instruction", "output", "input"  # Alpaca's
USUAL_PAIRS = ((PROMPT, COMPLETION), (INSTRUCTION, OUTPUT))
ANSWERS = ("chosen", "rejected")  # of a row of preferences
ROW_ARGS = "chat_template_kwargs"  # TRL's column
CALLS = "tool_calls"
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # which templates read
_OF_REASONING = re.compile(r"(\w+_)?(reasoning|think(ing)?|thoughts?|analysis|rationale|plan)(_content|_text|_trace)?")
_BESIDE_ANY = ("system", "tools", ROW_ARGS)
_CALL = "function_call"  # ShareGPT's role, and OpenAI's former key, for the assistant's call of a tool
_ROLES = {
    **{name: name for name in ("system", "developer", "user", ASSISTANT, "tool", "ipython")},
    **{"human": "user", "gpt": ASSISTANT, "chatgpt": ASSISTANT, "model": ASSISTANT, "bot": ASSISTANT},
    **{_CALL: ASSISTANT, "function": "tool", "observation": "tool"},
}
_READ_HERE = {"role", "from", "content", "value", CALLS, _CALL, "weight"}
_READ_BY_TEMPLATES = {*REASONING_KEYS, "name", "tool_call_id"}

Message = dict[str, Any]


class Missing(UserError):
    """A record lacks a value, so that `data.missing: drop` leaves it out."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"{problem}. Fill it in, or set `data.missing` to drop.")
        self.problem = problem


class Columns(NamedTuple):
    """The keys of `data` with these names. If none is set, each record's conversation is found by the usual names."""

    messages: str | None = None
    prompt: str | None = None
    completion: str | None = None

    @classmethod
    def of(cls, data: Data) -> "Columns":
        return cls(data.messages, data.prompt, data.completion)

    @property
    def names(self) -> list[str]:
        """The columns that a file may have."""
        return list(filter(None, self)) or [*USUAL_MESSAGES, *(name for pair in USUAL_PAIRS for name in pair)]

    def found_in(self, record: Record) -> "Columns":
        """Names the record's columns, so that others beside them, such as a label, raise no doubt."""
        return self if self.messages or self.of_messages(record) else Columns(None, *self.of_pair(record))

    def of_messages(self, record: Record) -> str | None:
        """Returns the column in which the record has its messages, if it has any."""
        names = () if self.prompt else [self.messages] if self.messages else USUAL_MESSAGES
        return next((name for name in names if record.get(name) is not None), None)

    def of_pair(self, record: Record) -> tuple[str, str]:
        """Returns the columns in which the record would have a prompt and its completion."""
        if self.prompt:
            return self.prompt, self.completion or COMPLETION
        names = set(map(key_of, record.cells))
        return max(USUAL_PAIRS, key=lambda pair: (record.get(pair[0]) is not None, len(names.intersection(pair))))


@dataclass
class Conversation:
    """What a chat template is given."""

    place: str  # its file and line, for messages
    messages: list[Message] = field(default_factory=list)
    answers: list[int] = field(default_factory=list)  # the numbers of the assistant's messages that the loss counts
    tools: list[Any] | None = None
    template_args: dict[str, Any] = field(default_factory=dict)

    def add(self, value: Any, column: str, role_of_a_text: str | None = None, counts: bool = True) -> None:
        """Appends the messages in a cell. A cell that is plain text is one message, if it is given a role."""
        place = f"{self.place}, column '{column}'"
        if role_of_a_text and not isinstance(value, list | dict):
            value = [{"role": role_of_a_text, "content": value}] if is_filled(value) else []
        if not (turns := _list_in(value, place)):
            raise Missing(f"{place}: the value is missing")
        for number, turn in enumerate(turns, 1):
            self.messages.append(_message(turn, f"{place}, message {number}" if len(turns) > 1 else place))
            if counts and self.messages[-1]["role"] == ASSISTANT and _has_weight(turn, place):
                self.answers.append(len(self.messages) - 1)


def conversation_in(record: Record, columns: Columns, needs_completion: bool = True) -> Conversation:
    """Reads a record's conversation, with the columns `system`, `tools` and `chat_template_kwargs` if it has them."""
    found, (prompt, completion) = opened(record), columns.of_pair(record)
    of_prompt = [prompt] if key_of(completion) == _INPUT else with_input(prompt)
    if column := columns.of_messages(record):
        found.add(record.get(column), column)
    elif not columns.messages and record.get(*of_prompt) is not None:
        found.add(prompt_in(record, of_prompt), prompt, "user", counts=False)
        if needs_completion:
            if not columns.prompt:
                _check_all_is_read(record, *of_prompt, completion)
            found.add(record.get(completion), completion, ASSISTANT)
    else:
        wanted = " or ".join(f"'{name}'" for name in columns.names if name not in (completion, COMPLETION, OUTPUT))
        raise Missing(f"{record.place} has no value for {wanted}. Its columns are {list_some(record.cells)}")
    return with_system(found, record)


def opened(record: Record) -> Conversation:
    """Returns a conversation with the record's tools and arguments, and no message yet."""
    args = _args_in(record)
    tools = _list_in(args.pop("tools", None) or record.get("tools"), f"{record.place}, column 'tools'")
    return Conversation(record.place, tools=tools or None, template_args=args)


def with_system(found: Conversation, record: Record) -> Conversation:
    """Puts the record's system prompt first, unless the conversation has one."""
    system = record.get("system")
    if isinstance(system, str | list) and is_filled(system) and found.messages[0]["role"] != "system":
        found.messages.insert(0, {"role": "system", "content": _text(system, record.place)})
        found.answers = [number + 1 for number in found.answers]
    return found


def reasoning_in(message: Message) -> dict[str, str]:
    """Returns the entries whose keys say that they hold reasoning. Other keys may be mere notes on a message."""
    entries = message.items() if message["role"] == ASSISTANT else ()
    return {key: x for key, x in entries if isinstance(x, str) and _OF_REASONING.fullmatch(key.lower())}


def holds_turns(cell: Any) -> bool:
    """Whether a cell is a list of messages, which a CSV file has as JSON."""
    return isinstance(cell, list | dict) or bool(isinstance(cell, str) and re.match(r'\s*\[\s*\{\s*["\']', cell))


def with_input(column: str) -> list[str]:
    """Returns the columns that make up the prompt in this one."""
    return [column, _INPUT] if key_of(column) == INSTRUCTION else [column]


def is_filled(value: Any) -> bool:
    """Whether a cell holds more than spaces."""
    return value not in (None, [], {}) and bool(str(value).strip())


def prompt_in(record: Record, columns: list[str]) -> Any:
    """Alpaca's input follows its instruction, after an empty line."""
    first, *others = map(record.get, columns)
    if not any(map(is_filled, others)):
        return first
    return "\n\n".join(_text(each, record.place) for each in (first, *others) if is_filled(each))


def _check_all_is_read(record: Record, *columns: str) -> None:
    """A column beside a prompt and its completion is often the context without which they make no sense."""
    others = (name for name, cell in record.cells.items() if is_filled(cell) and not is_identifier(name))
    # pandas writes its index without a name.
    if unread := [name for name in others if key_of(name) not in (*columns, *_BESIDE_ANY, "", "unnamed:_0")]:
        raise UserError(
            f"{record.place}: these columns would be left out: {list_some(unread)}. Put them into the prompt, or set "
            f"`data.prompt: {columns[0]}` and `data.completion: {columns[-1]}` to confirm that."
        )


def _args_in(record: Record) -> dict[str, Any]:
    args, place = record.get(ROW_ARGS), f"{record.place}, column '{ROW_ARGS}'"
    if isinstance(args, str):
        args = _json_in(args, place) if args.strip() else None
    if args is not None and not isinstance(args, dict):
        raise UserError(f'{place} is no JSON object. Write it as {{"enable_thinking": false}}.')
    return {name: value for name, value in (args or {}).items() if value is not None}


def _has_weight(turn: dict[str, Any], place: str) -> bool:
    weight = lookup(turn, "weight")
    spelt = key_of(str(weight)).removesuffix(".0")
    if spelt not in ("0", "false", "1", "true", "none", ""):
        raise UserError(f"{place}: a message has the weight {weight!r}. Give 1 to count it, or 0 not to.")
    return spelt not in ("0", "false")


def _list_in(value: Any, place: str) -> list[Any]:
    """A table's cell holds a list as JSON, and Hugging Face datasets may store one as an object of lists."""
    if isinstance(value, str):
        value = _json_in(value, place) if value.strip() else None
    if isinstance(value, dict):
        if all(isinstance(each, list) for each in value.values()) and len(set(map(len, value.values()))) == 1:
            return [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]
        return [value]
    if value is not None and not isinstance(value, list):
        raise UserError(f"{place}: {str(value)[:60]!r} is no list. Give a list of JSON objects.")
    return value or []


def _json_in(text: str, place: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise UserError(f"{place}: {text[:60]!r} is not JSON. Write it with `json.dumps`.") from None


def _message(turn: Any, place: str) -> Message:
    if not isinstance(turn, dict) or not isinstance(speaker := lookup(turn, "role", "from"), str):
        raise UserError(f'{place} names no role. Write each message as {{"role": "user", "content": "..."}}.')
    if (speaker := key_of(speaker)) not in _ROLES:
        raise UserError(f"{place}: {speaker!r} is no known role. {suggest(speaker, _ROLES)}")
    content, calls = lookup(turn, "content", "value"), lookup(turn, CALLS) or lookup(turn, _CALL)
    if speaker == _CALL:
        content, calls = None, content
    calls = [_tool_call(each, place) for each in _list_in(calls, place)]
    if content is None and not calls:
        raise Missing(f"{place} has no content")
    given = ((key, key_of(key), value) for key, value in turn.items() if value is not None)
    others = {usual if usual in _READ_BY_TEMPLATES else key: x for key, usual, x in given if usual not in _READ_HERE}
    message = {"role": _ROLES[speaker], "content": _text("" if content is None else content, place), **others}
    return message | ({CALLS: calls} if calls else {})


def _text(content: Any, place: str) -> str:
    if isinstance(content, list) and all(isinstance(each, str) or "type" in _keys(each) for each in content):
        for kind in {each["type"] for each in content if not isinstance(each, str)} - {"text"}:
            raise UserError(f"{place} has a part of the type {kind!r}, but only text can be learnt. Remove it.")
        content = "".join(x if isinstance(x, str) else str(lookup(x, "text", "content") or "") for x in content)
    # A number, or a tool's result.
    text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False, default=str)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{place} holds {text[error.start]!r}, which is half of a character. Remove it.") from None
    return unicodedata.normalize("NFC", text)


def _keys(value: Any) -> Any:
    return value if isinstance(value, dict) else ()


def _tool_call(call: Any, place: str) -> dict[str, Any]:
    """The arguments stay an object or JSON, since templates differ in which they take."""
    call = {key_of(key): value for key, value in call.items()} if isinstance(call, dict) else {}
    function = {key_of(key): call.get("function", call)[key] for key in _keys(call.get("function", call))}
    if not function.get("name"):
        raise UserError(f'{place}: a tool call names no function. Write {{"name": ..., "arguments": {{...}}}}.')
    arguments = lookup(function, "arguments", "parameters", "args") or {}
    if isinstance(arguments, str):
        _json_in(arguments, place)
    return (call if "function" in call else {}) | {"type": "function", "function": function | {"arguments": arguments}}
