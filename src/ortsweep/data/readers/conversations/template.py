"""A tokenizer's chat template: the text of a conversation, and which parts of that text the assistant writes.

A template may write a turn differently once more turns follow. Qwen3's drops earlier reasoning, and Mistral's moves the
system prompt. So turns are not found by comparing ever longer beginnings. Instead, a mark is put at the end of each
message, and the whole conversation is rendered with them. An answer starts where the template's own prompt for it ends,
counted from the mark before it. It runs through the end token that follows its own mark.
"""

import logging
import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from datetime import date
from os.path import commonprefix
from typing import Any

import numpy as np

from ortsweep.data.readers.conversations.calendar import on_day, reads_the_clock
from ortsweep.data.readers.conversations.messages import ASSISTANT, Conversation
from ortsweep.data.readers.flags import UNCOUNTED
from ortsweep.data.tokenizer import TOKENIZING, end_token, own_start_tokens, tokens_of
from ortsweep.errors import UserError, first_line
from ortsweep.store.template_days import USUAL_DAY

logger = logging.getLogger(__name__)

_MARK = "~^8510372:{}^~"  # no change of letter case and no escaping alters it
_MARKS = re.compile(r"~\^8510372:(\d+)\^~")
_GENERATION_TAG = re.compile(r"\{%-?\s*generation\s*-?%\}")
_ANOTHER = "give another template in `data.chat_template`"

_PLAIN = "{# Each completion follows its prompt directly. #}"

Span = tuple[int, int]  # of characters


def plain_template(tokenizer: Any) -> str:
    """Returns a template that writes no roles: only the tokenizer's own start, and its end token after each answer."""
    start = "".join(tokenizer.convert_ids_to_tokens(own_start_tokens(tokenizer)))
    end = tokenizer.convert_ids_to_tokens(end_token(tokenizer))
    turn = "{{ message.content }}{% if message.role == 'assistant' %}{{ " + repr(end) + " }}{% endif %}"
    return _PLAIN + "{{ " + repr(start) + " }}{% for message in messages %}" + turn + "{% endfor %}"


class ChatTemplate:
    """Turns conversations into tokens, with the template that the tokenizer has."""

    def __init__(self, tokenizer: Any, day: date = USUAL_DAY) -> None:
        self._tokenizer = tokenizer
        self.day = day if reads_the_clock(tokenizer) else None
        """The day that the template takes for today, if it asks."""
        special = {each.content for each in tokenizer.added_tokens_decoder.values() if each.special}
        self._special = _any_of(each for each in {*special, *tokenizer.all_special_tokens} if each.strip())
        self._warned: set[str] = set()
        self.is_plain = str(tokenizer.chat_template).startswith(_PLAIN)
        """Then only the data's own spaces part a prompt from its completion."""

        turns = [{"role": role, "content": _MARK.format(n)} for n, role in enumerate(["user", ASSISTANT] * 2)]
        text, places = _without_marks(self._render(Conversation("`data.chat_template`", turns)))
        if 3 not in places:
            raise UserError(f"The chat template does not write the assistant's answers. Correct it, or {_ANOTHER}.")
        closings = [text[places[3] :], *([text[places[1] : places[2]]] if {1, 2} <= places.keys() else [])]
        shared = _shared_start(*closings)
        firsts = (found[0] for each in closings if (found := self._special.search(each)))
        has_eos = tokenizer.eos_token and tokenizer.eos_token in shared
        self.end_tokens: list[str] = [tokenizer.eos_token] if has_eos else list(dict.fromkeys(firsts))
        """The special tokens that end an answer. The last one of a conversation may have a token of its own."""
        self.end_text: str = shared.strip() or shared
        """What ends an answer where none of those does."""
        # GLM's answers end with the header of the next turn, which the last one lacks.
        self._last_end = "" if self._special.search(closings[0]) else "".join(self.end_tokens[:1])

    def prompt(self, conversation: Conversation) -> list[int]:
        """Returns the tokens after which the assistant's next answer starts."""
        return tokens_of([self._render(conversation, as_prompt=True)], self._tokenizer)[0]

    def encode(self, conversations: Sequence[Conversation]) -> list[np.ndarray]:
        """Returns each conversation's tokens, as transformers makes them, with the flag UNCOUNTED outside answers."""
        texts, spans = zip(*map(self._text_and_answers, conversations), strict=True)
        with TOKENIZING:
            encoded = self._tokenizer(list(texts), add_special_tokens=False, return_offsets_mapping=True)
        if "offset_mapping" not in encoded:
            raise UserError("The tokenizer cannot say where its tokens lie. Name one that has a tokenizer.json.")
        sequences = []
        for conversation, own_spans, tokens, offsets in zip(
            conversations, spans, encoded["input_ids"], encoded["offset_mapping"], strict=True
        ):
            starts, ends = np.array(offsets, int).reshape(-1, 2).T
            answers = [(ends > start) & (starts < end) for start, end in own_spans]
            is_counted = self._counted(conversation, answers) if answers else False
            sequences.append(np.array(tokens, np.int64) | np.where(is_counted, 0, UNCOUNTED))
        return sequences

    def _apply(self, conversation: Conversation, **options: bool) -> Any:
        try:
            with on_day(self.day) if self.day else nullcontext():
                return self._tokenizer.apply_chat_template(conversation.messages, tools=conversation.tools, **options)
        except Exception as error:  # a template is a program, and may fail in any way
            line = f" in its line {error.lineno}" if hasattr(error, "lineno") else ""
            raise UserError(
                f"{conversation.place}: the chat template fails{line} ({first_line(error)}). "
                f"Correct that, or {_ANOTHER}."
            ) from None

    def _render(self, conversation: Conversation, as_prompt: bool = False) -> str:
        return str(self._apply(conversation, tokenize=False, add_generation_prompt=as_prompt))

    def _source(self, conversation: Conversation) -> str:
        return str(self._tokenizer.get_chat_template(tools=conversation.tools))

    def _counted(self, conversation: Conversation, answers: list[np.ndarray]) -> np.ndarray:
        """A template's own generation markers decide, if it has them. Some leave out the end token, which is added."""
        counts_all = len(answers) == sum(each["role"] == ASSISTANT for each in conversation.messages)
        if not counts_all or not _GENERATION_TAG.search(self._source(conversation)):
            return np.asarray(np.any(answers, axis=0))
        with TOKENIZING:
            marked = np.array(self._apply(conversation, return_assistant_tokens_mask=True)["assistant_masks"], bool)
        marked = np.pad(marked, (0, len(answers[0]) - len(marked)))
        return np.asarray(np.any([marked, *(x & np.logical_or.accumulate(x & marked) for x in answers)], axis=0))

    def _text_and_answers(self, conversation: Conversation) -> tuple[str, list[Span]]:
        marked, places = self._marked(conversation, text := self._render(conversation))
        self._check_nothing_is_lost(marked, places)
        text += self._last_end * (len(conversation.messages) - 1 in conversation.answers)
        spans = []
        for number in conversation.answers:
            start = self._start_of(marked, number, text, places)
            spans.append((start, self._end_of(conversation, number, text, places.get(number, start), places.values())))
        return text, spans

    def _marked(self, conversation: Conversation, text: str) -> tuple[Conversation, dict[int, int]]:
        """Returns the conversation with marks, and where each message ends in `text`, if that holds it."""

        def marking(numbers: Collection[int]) -> tuple[Conversation, dict[int, int]] | None:
            messages = [_with_mark(x, n) if n in numbers else x for n, x in enumerate(conversation.messages)]
            found, places = _without_marks(self._render(marked := replace(conversation, messages=messages)))
            return (marked, places) if found == text else None

        filled = [number for number, each in enumerate(conversation.messages) if each["content"].strip()]
        # A template may look at how a message ends, and that one then goes without a mark.
        if found := marking(filled) or marking([number for number in filled if marking([number])]):
            return found
        raise UserError(
            f"{conversation.place}: the answers cannot be found in the chat template's text, so {_ANOTHER}."
        )

    def _check_nothing_is_lost(self, marked: Conversation, places: Collection[int]) -> None:
        for number, message in enumerate(marked.messages):
            # Beside tool calls, many templates write no text.
            if number not in places and _MARK.format(number) in message["content"] and "tool_calls" not in message:
                if number in marked.answers:
                    raise _left_out(marked, f"the answer in message {number + 1}")
                self._warn_once(f"messages with the role {message['role']!r}", marked.place)
        if marked.tools and "tools" not in self._source(marked):
            self._warn_once("the column 'tools'", marked.place)

    def _warn_once(self, what: str, place: str) -> None:
        if what not in self._warned:
            self._warned.add(what)
            logger.warning("%s: the chat template leaves out %s. To keep that, %s.", place, what, _ANOTHER)

    def _start_of(self, marked: Conversation, number: int, text: str, places: dict[int, int]) -> int:
        if not number:  # a greeting, for which there is no prompt
            return places.get(0, 0) - len(_MARKS.sub("", marked.messages[0]["content"]).strip())
        before = replace(marked, messages=marked.messages[:number])
        prompt, in_prompt = _without_marks(self._render(before, as_prompt=True))
        there, here = max(
            ((place, places[each]) for each, place in in_prompt.items() if each in places), default=(0, 0)
        )
        return here + len(_shared_start(prompt[there:], text[here:]))

    def _end_of(self, conversation: Conversation, number: int, text: str, after: int, places: Collection[int]) -> int:
        """`after` is where the answer's content ends. Its tool calls follow that, and may end in another token."""
        next_mark = min((each for each in places if each > after), default=len(text))
        tokens, otherwise = self.end_tokens, after
        if calls := conversation.messages[number].get("tool_calls"):
            if (after := text.find(str(calls[-1]["function"]["name"]), after, next_mark)) < 0:
                raise _left_out(conversation, f"the tool call in message {number + 1}")
            so_far = self._render(replace(conversation, messages=conversation.messages[: number + 1])).rstrip()
            tokens = [*tokens, *(each for each in self._special.findall(so_far)[-1:] if so_far.endswith(each))]
            following = self._special.match(text, otherwise := max(len(_shared_start(so_far, text)), after))
            otherwise = following.end() if following else otherwise
        endings = (_any_of(each).search(text, after, next_mark) for each in (tokens, [self.end_text]))
        return next((found.end() for found in endings if found), otherwise)


def _left_out(conversation: Conversation, what: str) -> UserError:
    return UserError(f"{conversation.place}: the chat template leaves out {what}. Remove that, or {_ANOTHER}.")


def _shared_start(*texts: str) -> str:
    """Texts that go on with different tags, such as <think> and <tool_call>, share no part of those."""
    shared = commonprefix(texts)  # noqa: RUF071 (these are no paths)
    return shared if shared in texts else re.sub(r"<[^<>\s]*\Z", "", shared)


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(filter(None, texts), key=len, reverse=True))) or "(?!)")


def _with_mark(message: dict[str, Any], number: int) -> dict[str, Any]:
    """It goes before the spaces at the end, which a template may trim."""
    kept = message["content"].rstrip()
    return message | {"content": kept + _MARK.format(number) + message["content"][len(kept) :]}


def _without_marks(text: str) -> tuple[str, dict[int, int]]:
    """Returns the text without marks, and where in it each one stood."""
    pieces = _MARKS.split(text)
    ends = np.cumsum([len(each) for each in pieces[::2]]).tolist()
    return "".join(pieces[::2]), dict(zip(map(int, pieces[1::2]), ends, strict=False))
