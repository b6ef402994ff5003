"""The day that a chat template takes for today. It is fixed, so that conversations always give the same samples."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import date, datetime, time
from types import SimpleNamespace
from typing import Any
from unittest import mock

from ortsweep.store.template_days import CLOCK, TEMPLATE_DATE, USUAL_DAY

_PATCHING = threading.Lock()


def reads_the_clock(tokenizer: Any) -> bool:
    """Whether any of the tokenizer's templates does."""
    return CLOCK in str(tokenizer.chat_template)


def day_in(description: Mapping[str, Any]) -> date:
    """Returns the day in the samples of which this is the dataset.json."""
    return date.fromisoformat(description[TEMPLATE_DATE]) if TEMPLATE_DATE in description else USUAL_DAY


@contextmanager
def on_day(day: date) -> Iterator[None]:
    """Stops transformers' clock for templates. They cannot be given a function in place of theirs."""
    clock = SimpleNamespace(now=lambda: datetime.combine(day, time()))
    with _PATCHING, mock.patch("transformers.utils.chat_template_utils.datetime", clock):
        yield
