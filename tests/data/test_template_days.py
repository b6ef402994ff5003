"""A chat template that writes today's date gives the same samples on every day."""

import os
import shutil
from datetime import date, datetime

import pytest

from ortsweep.data.loader.feed import LABELS
from ortsweep.data.readers.unlabelled import NewData
from ortsweep.data.tokenizer import load_stored_tokenizer
from ortsweep.jobs.convert import convert
from ortsweep.store.description import read_description
from support.chats import CHATS, chat_config, save_chat_model, save_chat_tokenizer, template_of, write_chats
from support.pretrained import everything_in
from support.project import trial_of

DATED = "{% set form = '%d %b %Y' %}{{ strftime_now(form) }}" + template_of("chatml")


@pytest.fixture(autouse=True)
def chats(workdir):
    save_chat_tokenizer(save_chat_model(), DATED)
    write_chats()


def days_seen(**data):
    """In the samples, and in a prompt of `ortsweep predict`."""
    convert(trial := trial_of(base=chat_config(**data)))
    folder = trial.inputs.data.converted
    (new,) = NewData(folder, read_description(folder), LABELS, None).read(folder.parents[2] / "chats.jsonl", None)
    rows = [*everything_in(folder / "train")["input_ids"], *new.prompts]
    return {load_stored_tokenizer(folder).decode(row)[:11] for row in rows}


def test_the_day_is_fixed_and_the_stored_template_is_the_authors():
    assert days_seen() == {"26 Jul 2024"}
    stored = load_stored_tokenizer(trial_of(base=chat_config()).inputs.data.converted)
    assert stored.chat_template == DATED
    assert not stored.apply_chat_template(CHATS[0], tokenize=False).startswith("26 Jul 2024")


def test_an_earlier_releases_samples_keep_their_day_until_they_change(monkeypatch, workdir):
    with monkeypatch.context() as released:
        released.setattr("ortsweep.jobs.convert.convert_on_one_day", lambda _, convert: convert(date(2026, 3, 4)))
        convert(trial_of(base=chat_config()))
    (receipt,) = workdir.glob("results/receipts/convert/*")
    os.utime(receipt, (after_midnight := datetime(2026, 3, 5, 0, 1).timestamp(), after_midnight))
    assert days_seen(test=write_chats(CHATS[:1], "test.jsonl"), test_fraction=None) == {"04 Mar 2026"}
    for _ in range(2):
        shutil.rmtree("results/data")
        assert days_seen() == {"04 Mar 2026"}
    write_chats(CHATS[1:])
    assert days_seen() == {"26 Jul 2024"}
