"""Short conversations that end as the beginnings of a long one do. Rendering each whole beginning is quadratic."""

import itertools
from dataclasses import replace

from ortsweep.data.readers.conversations.marks import Marked
from ortsweep.data.readers.conversations.messages import ASSISTANT, Conversation

_MOST_WHOLE = 8  # messages


class Excerpts:
    """Each has the system prompt, the latest question, and all since the assistant's latest turn."""

    def __init__(self, found: Marked) -> None:
        self._conversation, written = found.conversation, dict(found.runs)
        roles = [each["role"] for each in found.conversation.messages]
        self._opening = next((n for n, role in enumerate(roles) if role not in ("system", "developer")), 0)

        def latest(role: str) -> list[int]:
            return list(itertools.accumulate((n * (x == role and n in written) for n, x in enumerate(roles)), max))

        self._question, self._answer = latest("user"), latest(ASSISTANT)

    def whole(self, count: int) -> Conversation:
        """Returns the first `count` messages."""
        return replace(self._conversation, messages=self._conversation.messages[:count])

    def short(self, count: int) -> Conversation:
        """Returns what stands for them."""
        if count <= _MOST_WHOLE:
            return self.whole(count)
        messages, question = self._conversation.messages, max(self._question[count - 1], self._opening)
        rest = messages[max(question + 1, self._answer[count - 1]) : count]
        return replace(self._conversation, messages=[*messages[: self._opening], messages[question], *rest])
