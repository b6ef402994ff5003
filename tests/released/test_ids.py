"""A config gets the names and ids that the release gave it. With others, its stored results would be made again."""

import json
from pathlib import Path

import pytest
from released import cases

from ortsweep.sweep.expand import plan_sweep

IDS = json.loads(Path(__file__).with_name("ids.json").read_text())
DEFAULTS = json.loads(Path(__file__).with_name("keys.json").read_text())
CASES = cases.all_cases()


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    cases.touch_sources(folder := tmp_path_factory.mktemp("sources"))
    return folder


@pytest.mark.parametrize("label", IDS)
def test_a_config_keeps_its_trial_names_and_folders(label, sources, workdir, monkeypatch):
    monkeypatch.chdir(sources)
    inputs = {name: trial.inputs for name, trial in plan_sweep(CASES[label]).trials.items()}
    ids = (f"{name} {each.data.converted} {each.model} {each.artifacts}" for name, each in inputs.items())
    assert sorted(ids) == IDS[label]


def test_every_case_is_pinned():
    assert list(CASES) == list(IDS)


def test_every_released_key_is_changed_alone_from_its_default():
    changed = {key for base in cases.BASES for key, value in cases.changes_of(base) if value != DEFAULTS[key]}
    assert changed == set(DEFAULTS)
