"""Generating text, always with the likeliest next token: through transformers, or from a model's scores alone."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ortsweep.data.model_config import most_tokens
from ortsweep.data.readers.conversations.dialect import Dialect
from ortsweep.data.readers.conversations.template import ChatTemplate
from ortsweep.data.tokenizer import tokens_of
from ortsweep.errors import UserError

_PROMPTS_AT_ONCE = 8

Tokens = list[int]


class Answer(NamedTuple):
    """What a model wrote after a prompt, without its end token."""

    text: str
    has_ended: bool  # if not, it was cut off


@dataclass(frozen=True)
class Writing:
    """How a model's tokens become text, and what ends that."""

    decode: Callable[[Tokens], str]
    end_tokens: Sequence[int] = ()
    end_text: str = ""  # for a chat template that has no end token

    @classmethod
    def of(cls, description: Mapping[str, Any], tokenizer: Any) -> "Writing":
        """`description` is a language model's dataset.json. A model of characters has no tokenizer."""
        if tokenizer is None:
            return cls(lambda tokens: "".join(description["vocabulary"][each] for each in tokens))
        ends = description.get("end_token_ids", [])
        all_ends = [*ends, *([] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id])]
        if "conversations" in description:
            with suppress(UserError):  # the template may need what only a row can give it
                dialect = ChatTemplate.of(description, tokenizer).usual_dialect()
                return cls(_decoder_for(dialect, tokenizer), all_ends, "" if dialect.end_tokens else dialect.end_text)
        return cls(lambda tokens: str(tokenizer.decode(tokens, skip_special_tokens=True)), all_ends)

    def answer(self, tokens: Tokens) -> Answer:
        """Reads generated tokens up to their end."""
        end = next((place for place, token in enumerate(tokens) if token in self.end_tokens), None)
        text = self.decode(tokens[:end])
        if self.end_text and self.end_text in text:
            return Answer(text.partition(self.end_text)[0], has_ended=True)
        return Answer(text, has_ended=end is not None)


def _decoder_for(dialect: Dialect, tokenizer: Any) -> Callable[[Tokens], str]:
    """Keeps the special tokens that set off reasoning and calls, but not those that frame every plain answer."""
    opening, closing = tokens_of([each if dialect.special.search(each) else "" for each in dialect.frame()], tokenizer)
    tags = dialect.tags() - {tokenizer.bos_token}
    idle = set(tokenizer.convert_tokens_to_ids(list(dialect.special_tokens - tags)))

    def decode(tokens: Tokens) -> str:
        if tokens[: len(opening)] == opening:
            tokens = tokens[len(opening) :]
        if closing and tokens[-len(closing) :] == closing:
            tokens = tokens[: -len(closing)]
        return str(tokenizer.decode([each for each in tokens if each not in idle]))

    return decode


def generate_from_scores(
    next_scores: Callable[[Tokens], np.ndarray], writing: Writing, prompt: Tokens, most: int
) -> Answer:
    """Runs the model on the whole text again for each of up to `most` new tokens."""
    tokens: Tokens = []
    while len(tokens) < most and not writing.answer(tokens).has_ended:
        tokens.append(int(next_scores([*prompt, *tokens]).argmax()))
    return writing.answer(tokens)


def generate_with_transformers(
    model: Any, writing: Writing, prompts: Sequence[Tokens], most: int, seconds: float | None = None
) -> list[Answer]:
    """Keeps the keys and values of earlier tokens. A prompt loses its start only if it leaves no position for more."""
    positions = most_tokens(model.config, "decoder")
    if positions > 0 and max(map(len, prompts)) + most > positions:
        cut = (x if len(x) < positions else x[-max(positions - most, positions // 2) :] for x in prompts)
        return [_generate(model, writing, [each], min(most, positions - len(each)), seconds)[0] for each in cut]
    groups = (prompts[first : first + _PROMPTS_AT_ONCE] for first in range(0, len(prompts), _PROMPTS_AT_ONCE))
    return [answer for group in groups for answer in _generate(model, writing, group, most, seconds)]


def _generate(
    model: Any, writing: Writing, prompts: Sequence[Tokens], most: int, seconds: float | None
) -> list[Answer]:
    import torch  # other models predict without it

    length, device = max(map(len, prompts)), model.device

    def have_ended(tokens: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return torch.tensor([writing.answer(each).has_ended for each in tokens[:, length:].tolist()], device=device)

    # Only `have_ended` stops a text, so that the model's own settings cannot end one unseen.
    tokens = model.eval().generate(
        input_ids=torch.tensor([[0] * (length - len(each)) + each for each in prompts], device=device),
        attention_mask=torch.tensor([[0] * (length - len(each)) + [1] * len(each) for each in prompts], device=device),
        stopping_criteria=[have_ended],
        eos_token_id=None,
        do_sample=False,
        num_beams=1,
        repetition_penalty=1.0,
        use_cache=True,
        max_new_tokens=most,
        max_time=seconds,
    )
    return [writing.answer(each) for each in tokens[:, length:].tolist()]
