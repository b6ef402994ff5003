"""Which characters of a conversation's text the assistant writes.

A template may write a turn differently once more turns follow. Qwen3's drops earlier reasoning, and Mistral's moves the
system prompt. So turns are not found by comparing ever longer beginnings. An answer starts where the template's own
prompt for it ends, counted from the mark before it. It runs through the end token that follows its own last mark.
"""

import bisect
import json
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from ortsweep.data.readers.conversations.dialect import Dialect
from ortsweep.data.readers.conversations.excerpts import Excerpts
from ortsweep.data.readers.conversations.marks import Kind, Marked, without_marks
from ortsweep.data.readers.conversations.messages import CALLS, Conversation
from ortsweep.data.readers.conversations.rendering import ANOTHER, any_of, shared_start
from ortsweep.errors import UserError

Span = tuple[int, int]  # of characters


class _Stretch(NamedTuple):
    """What the assistant writes without a break."""

    message: int
    marks: list[int]  # none, of an empty answer
    follows: int  # this many messages


class Answers:
    """The answers that the loss counts in one conversation."""

    def __init__(self, found: Marked, dialect: Dialect, excerpts: Excerpts) -> None:
        self._found, self._dialect, self._excerpts = found, dialect, excerpts
        self._messages, self._places = found.conversation.messages, list(found.places.values())
        self._stretches = _stretches_of(found)
        self.text = self._with_its_end(found.text)
        """The conversation's, with what must follow its last answer."""

    def spans(self) -> list[Span]:
        starts = map(self._start_of, self._stretches)
        return [(start, self._end_of(each, start)) for each, start in zip(self._stretches, starts, strict=True)]

    def _with_its_end(self, text: str) -> str:
        if not self._stretches or (last := self._stretches[-1]).message != len(self._messages) - 1:
            return text
        end = self._dialect.call_end
        if CALLS not in self._messages[-1] or not end.text:
            return text + self._dialect.last_end
        after = self._found.places[last.marks[-1]] if last.marks else len(text)
        ends_in_call = not last.marks or self._found.parts[last.marks[-1]].kind in (Kind.CALL, Kind.ARGUMENT)
        if end.token in text[after:] or not text.endswith(end.instead_of) or (end.instead_of and not ends_in_call):
            return text
        return text.removesuffix(end.instead_of) + end.text

    def _start_of(self, stretch: _Stretch) -> int:
        own = self._found.start_of(stretch.marks[0]) if stretch.marks else None
        if not stretch.follows:  # a greeting, for which there is no prompt
            return own or 0
        here, prompt = self._prompt(stretch, self._excerpts_serve)
        shared = shared_start(prompt, self.text[here : here + len(prompt) + 1])
        start = here + len(shared)
        # A prompt that the text departs from may share an opening tag with the answer. Mere letters are chance.
        return start if shared == prompt or own is None or ">" in self.text[own:start] else min(start, own)

    @cached_property
    def _excerpts_serve(self) -> bool:
        """They do not if a template numbers the turns, for example."""
        last = self._stretches[-1]
        if len(self._excerpts.short(last.follows).messages) == last.follows == max(x.follows for x in self._stretches):
            return True
        return self._prompt(last, is_short=True) == self._prompt(last, is_short=False)

    def _prompt(self, stretch: _Stretch, is_short: bool) -> tuple[int, str]:
        """Returns the place of the last mark before a stretch, and what the prompt for it has from there on."""
        if is_short:
            with suppress(UserError):
                if (found := self._end_of_prompt(self._excerpts.short(stretch.follows), stretch))[0]:
                    return found
        return self._end_of_prompt(self._excerpts.whole(stretch.follows), stretch)

    def _end_of_prompt(self, before: Conversation, stretch: _Stretch) -> tuple[int, str]:
        places, own = self._found.places, self._messages[stretch.message]
        if stretch.follows > stretch.message:  # its text comes after the results of its calls
            before = replace(before, messages=[x | {"content": ""} if x is own else x for x in before.messages])
        prompt, in_prompt = without_marks(self._dialect.renderer.text(before, as_prompt=True))
        limit = places[stretch.marks[0]] if stretch.marks else len(self.text) + 1
        pairs = ((places[mark], place) for mark, place in in_prompt.items() if places.get(mark, limit) < limit)
        here, there = max(pairs, default=(0, 0))
        return here, prompt[there:]

    def _end_of(self, stretch: _Stretch, start: int) -> int:
        dialect, message = self._dialect, self._messages[stretch.message]
        after = self._found.places[stretch.marks[-1]] if stretch.marks else start
        following = bisect.bisect_right(self._places, after)
        limit = self._places[following] if following < len(self._places) else len(self.text)
        of_calls = [dialect.call_end.token] if CALLS in message else []
        stops = [*dialect.end_tokens, *of_calls, dialect.renderer.tokenizer.eos_token]
        self._check_it_goes_on(stretch.message, self.text[start:after], stops)
        for endings in ([*dialect.closers, *of_calls], [dialect.end_text]):
            if found := any_of(endings).search(self.text, after, limit):
                return found.end()
        if not of_calls or not stretch.marks:
            return after
        so_far, places = without_marks(dialect.renderer.text(self._excerpts.short(stretch.message + 1)))
        rest = so_far[places.get(stretch.marks[-1], len(so_far)) :].rstrip()
        return after + len(shared_start(rest, self.text[after:limit]))

    def _check_it_goes_on(self, number: int, answer: str, end_tokens: list[str]) -> None:
        ends = any_of(end_tokens)
        if not (found := ends.findall(answer)):
            return
        if len(found) > len(ends.findall(json.dumps(self._messages[number], ensure_ascii=False, default=str))):
            raise UserError(
                f"{self._found.conversation.place}: the chat template writes {found[0]} both within message "
                f"{number + 1} and at the end of a turn, so the model would stop halfway. "
                f"Keep one part of that message, or {ANOTHER}."
            )


def _stretches_of(found: Marked) -> list[_Stretch]:
    counted, seen = set(found.conversation.answers), set[int]()
    stretches, latest = [], 0
    for number, marks in found.runs:
        if number in counted:
            stretches.append(_Stretch(number, marks, max(latest + 1, number) if number in seen else number))
        seen.add(number)
        latest = max(latest, number)
    return sorted([*stretches, *(_Stretch(each, [], each) for each in counted - seen)], key=lambda each: each.message)
