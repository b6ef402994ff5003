"""The lines in which `ortsweep check` shows a conversation as the model will see it."""

import textwrap
from pathlib import Path

from ortsweep.data.shards.reader import Shards
from ortsweep.data.stored_turns import runs_of
from ortsweep.data.tokenizer import load_stored_tokenizer
from ortsweep.logs import printable
from ortsweep.store.description import is_for_chat, read_description

_MOST_CHARACTERS, _MOST_RUNS = 400, 8


def describe_sample(converted: Path | None, train: Shards) -> list[tuple[str, str]]:
    """Returns titles and texts: what became of the conversations, and the first sample. Other data gets none."""
    description = read_description(converted)
    if not converted or not is_for_chat(description):
        return []
    tokenizer, runs = load_stored_tokenizer(converted), runs_of(train, 0)
    texts = ((run.is_counted, _shortened(tokenizer.decode(run.tokens))) for run in runs[:_MOST_RUNS])
    shown = "".join(f"[[{text}]]" if is_counted else text for is_counted, text in texts)
    shown += " ..." * (len(runs) > _MOST_RUNS)
    counted, total = (sum(len(run.tokens) for run in runs if run.is_counted or every) for every in (False, True))
    rows = description["rows"].values()
    read, truncated, lost = (sum(each[key] for each in rows) for key in ("read", "truncated", "without_answer"))
    fates = f"{read:,} conversations, of which {truncated:,} are truncated and {lost:,} left without an answer"
    if equal := sum(each.get(key, 0) for each in rows for key in ("equal", "cut_to_equal")):
        fates += f". Equal answers leave out {equal:,} more"
    return [
        ("Chats", fates),
        (
            "Sample",
            f"{total} tokens, of which the loss counts the {counted} within [[ ]]:\n"
            + textwrap.indent(shown.rstrip("\n"), " " * 9 + "| ", lambda _: True),
        ),
    ]


def _shortened(text: str) -> str:
    half = _MOST_CHARACTERS // 2
    text = text if len(text) <= _MOST_CHARACTERS else f"{text[:half]} ... {text[-half:]}"
    return printable(text)
