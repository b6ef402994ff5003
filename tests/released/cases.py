"""The configs of cases.yaml."""

import copy
import json
from pathlib import Path

import yaml

BASES = yaml.safe_load(Path(__file__).with_name("cases.yaml").read_text(encoding="utf-8"))
SOURCES = [
    *("model.onnx", "other.onnx", "model.py", "checkpoint_4/index.json", "shards/0.pb", "other_shards/0.pb"),
    *("train.csv", "other.csv", "train.parquet", "train.jsonl", "train.npz", "train.txt", "images/cat/0.png"),
    *(f"{letter}.npy" for letter in "abcdefg"),
]


def touch_sources(folder):
    """Planning looks for the files that a config names, and opens none."""
    for name in SOURCES:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def config_of(base):
    like = BASES[base].get("like")
    return copy.deepcopy((config_of(like) if like else {}) | BASES[base].get("config", {}))


def changes_of(base):
    return [item for change in BASES[base]["changes"] for item in change.items()]


def all_cases():
    """Maps a label to a config."""
    cases = {}
    for base in BASES:
        cases[base] = config_of(base)
        for key, value in changes_of(base):
            section = cases[f"{base}, {key}={json.dumps(value)}"] = config_of(base)
            *parents, last = key.split(".")
            for parent in parents:
                section = section.setdefault(parent, {})
            section[last] = copy.deepcopy(value)
    return cases
