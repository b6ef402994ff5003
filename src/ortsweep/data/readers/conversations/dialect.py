"""What a template takes, and how it ends an answer or a call. Both are learnt by giving it made-up conversations."""

import json
from contextlib import suppress
from dataclasses import replace
from datetime import date
from typing import Any, NamedTuple

from ortsweep.data.readers.conversations.marks import Kind, Marked, marked, with_texts
from ortsweep.data.readers.conversations.messages import ASSISTANT, CALLS, REASONING_KEYS, Conversation, Message
from ortsweep.data.readers.conversations.rendering import ANOTHER, Renderer, any_of, shared_start
from ortsweep.errors import UserError

_ARGUMENT = {"key": "value"}
_AS_PYTHON, _AS_JSON = str(_ARGUMENT).strip("{}"), json.dumps(_ARGUMENT).strip("{}")
_IDS = ("call00001", "call00002")  # Mistral's must have nine characters
_QUESTION: Message = {"role": "user", "content": "Question"}
_ANSWER: Message = {"role": ASSISTANT, "content": "Answer"}
_WITH_TAGS = _ANSWER | {"content": "<think>Reasoning</think>Answer"}
_RESULT: Message = {"role": "tool", "content": "Result", "name": "act", "tool_call_id": _IDS[0]}
_REASONED = dict.fromkeys(REASONING_KEYS, "Reasoning")


class _CallForm(NamedTuple):
    """How a template wants a message with calls."""

    as_json: bool = False  # the arguments
    without_content: bool = False  # if that is empty

    def of(self, message: Message) -> Message:
        if CALLS not in message:
            return message
        calls = [
            x | {"function": x["function"] | {"arguments": self._arguments(x["function"]["arguments"])}}
            for x in message[CALLS]
        ]
        is_idle = self.without_content and not message["content"]
        return {key: x for key, x in message.items() if key != "content" or not is_idle} | {CALLS: calls}

    def _arguments(self, given: Any) -> Any:
        if isinstance(given, str):
            return given if self.as_json else json.loads(given)
        return json.dumps(given, ensure_ascii=False, default=str) if self.as_json else given


class CallEnd(NamedTuple):
    """What follows a call when its result comes next."""

    token: str = ""  # at which the model hands over
    instead_of: str = ""  # a conversation that ends in a call ends in this
    text: str = ""  # and must end in this, if that is not empty


class Dialect:
    """Holds for all conversations that have the example's arguments for the template, and tools and calls if it has."""

    def __init__(self, tokenizer: Any, day: date | None, example: Conversation) -> None:
        special = {each.content for each in tokenizer.added_tokens_decoder.values() if each.special}
        self.special_tokens = {each for each in {*special, *tokenizer.all_special_tokens} if each.strip()}
        self.special = any_of(self.special_tokens)
        self._example, self._form = example, _CallForm()
        self._plain = plain = self._choose_renderer(tokenizer, day)
        calls = _calls_like(example)
        self._call = call = {"role": ASSISTANT, "content": "", CALLS: calls[:1]}
        self._choose_form()
        of_several_parts = (_ANSWER | _REASONED, _WITH_TAGS, call | _REASONED, call | _ANSWER, call | {CALLS: calls})
        self._of_several_parts = several = [x for each in of_several_parts if (x := self._probe(_QUESTION, each))]
        # Such as the one that closes gpt-oss's reasoning. A model must write on after them.
        self._inner = {token for each in several for token in self.special.findall(_within(each, 1))}

        last, earlier = _after(plain, 3), _after(plain, 1) if plain.runs[-2:-1] and plain.runs[-2][0] == 2 else ""
        shared = shared_start(last, *filter(None, [earlier]))
        self.end_text: str = shared.strip() or shared
        """What ends an answer where no special token does."""
        has_eos = tokenizer.eos_token and tokenizer.eos_token in shared
        self.closers: list[str] = [tokenizer.eos_token] if has_eos else self._closers(last, earlier)
        """The special tokens that end an answer. The last one of a conversation may have a token of its own."""
        self.end_tokens = [each for each in self.closers if each not in self._inner] or self.closers
        """Those of them at which generating stops."""
        self.last_end = "" if self.special.search(last) else "".join(self.end_tokens[:1])
        """GLM's answers end with the header of the next turn, which the last one lacks."""
        self.call_end = self._call_end()
        self._last = last

    def fitted(self, conversation: Conversation) -> Conversation:
        """Returns the conversation with its calls in the form that the template takes."""
        return replace(conversation, messages=list(map(self._form.of, conversation.messages)))

    def frame(self) -> tuple[str, str]:
        """Returns what a model writes before a plain answer, and between that and the end token."""
        closing = self._last[: found.start()] if (found := any_of(self.end_tokens).search(self._last)) else ""
        if not (answered := self._probe(_QUESTION, _ANSWER)) or not answered.runs:
            return "", closing
        return answered.text[self._start_in(answered) : answered.start_of(answered.runs[-1][1][0]) or 0], closing

    def tags(self) -> set[str]:
        """Returns the special tokens that set off the parts of an answer."""
        written = (x for each in self._of_several_parts for x in self.special.findall(each.text, self._start_in(each)))
        named = set(self.special.findall(str(self.renderer.tokenizer.chat_template)))
        paired = (each for each in self.special_tokens if each.replace("<", "</", 1) in self.special_tokens - {each})
        pairs = (tag for each in paired for tag in (each, each.replace("<", "</", 1)))
        return {*written, *pairs, *named.difference(self.special.findall(self._plain.text))}

    def _start_in(self, answered: Marked) -> int:
        prompt = self.renderer.text(replace(self._example, messages=[_QUESTION]), as_prompt=True)
        return len(shared_start(prompt, answered.text))

    def _marked(self, *messages: Message) -> Marked:
        return marked(self.fitted(replace(self._example, messages=list(messages))), self.renderer)

    def _probe(self, *messages: Message) -> Marked | None:
        with suppress(UserError):
            return self._marked(*messages)
        return None

    def _choose_renderer(self, tokenizer: Any, day: date | None) -> Marked:
        errors = []
        for takes_parts in (False, True):
            self.renderer = Renderer(tokenizer, day, takes_parts)
            try:
                if 3 in dict((plain := self._marked(*[_QUESTION, _ANSWER] * 2)).runs):
                    return plain
                raise UserError(f"The chat template does not write the assistant's answers. Correct it, or {ANOTHER}.")
            except UserError as error:
                errors.append(error)
        raise errors[0]

    def _choose_form(self) -> None:
        as_python = None  # which is how an object comes out of a template that expects text
        for form in (_CallForm(as_json, bare) for bare in (False, True) for as_json in (False, True)):
            self._form = form
            found = self._probe(_QUESTION, self._call)
            if found and any(found.parts[mark].kind is Kind.ARGUMENT for mark in found.places):
                if _AS_PYTHON not in found.text and (not as_python or _AS_JSON in found.text):
                    return
                as_python = as_python or form
        self._form = as_python or _CallForm()

    def _first_outer(self, text: str) -> str:
        return next((each for each in self.special.findall(text) if each not in self._inner), "")

    def _closers(self, last: str, earlier: str) -> list[str]:
        of_last, of_earlier = (self.special.findall(each) for each in (last, earlier))
        own = self._first_outer(last) or "".join(of_last[:1])
        if own in of_earlier and of_earlier[0] in self._inner:
            return [own]
        return list(dict.fromkeys(filter(None, [own, *of_earlier[:1]])))

    def _call_end(self) -> CallEnd:
        if not (found := self._probe(_QUESTION, self._call)) or 1 not in dict(found.runs):
            return CallEnd()
        alone, answered = _after(found, 1), self._probe(_QUESTION, self._call, _RESULT, _ANSWER)
        has_result = answered and {1, 2} <= dict(answered.runs).keys()
        followed = _after(answered, 1) if answered and has_result else alone + self.last_end
        shared, stops = shared_start(alone, followed), any_of(self.end_tokens)
        if usual := stops.search(shared) or (stops.search(alone) and stops.search(followed)):
            return CallEnd(usual[0])
        own = next((each for each in self.special.findall(shared)[-1:] if shared.rstrip().endswith(each)), "")
        rest = followed[len(shared) :]
        if (not own or own in self._inner or self.last_end) and (token := self._first_outer(rest)):
            return CallEnd(token, alone[len(shared) :], "".join(rest.partition(token)[:2]))
        return CallEnd(own)


def _calls_like(example: Conversation) -> list[dict[str, Any]]:
    """They also have the arguments of the example's first call, since a template may ask for those by name."""
    calls = (call for each in example.messages for call in _CallForm().of(each).get(CALLS, []))
    own = next((each for call in calls if isinstance(each := call["function"]["arguments"], dict)), {})
    function = {"name": "act", "arguments": with_texts(own, lambda _: "value") | _ARGUMENT}
    return [{"id": each, "type": "function", "function": function} for each in _IDS]


def _within(found: Marked, message: int) -> str:
    """The text from a message's first mark to its last."""
    marks = dict(found.runs).get(message)
    return found.text[found.places[marks[0]] : found.places[marks[-1]]] if marks else ""


def _after(found: Marked, message: int) -> str:
    """The text from a message's last mark to the next mark."""
    if not (marks := dict(found.runs).get(message)):
        return ""
    start = found.places[marks[-1]]
    return found.text[start : min((each for each in found.places.values() if each > start), default=None)]
