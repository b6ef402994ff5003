"""Converts files in the working directory, and reads the shards back."""

from pathlib import Path

import numpy as np

from ortsweep.data.shards.reader import Shards
from ortsweep.jobs.convert import convert
from ortsweep.store.description import read_description
from support.project import MLP, trial_of


def _converted_trial(threads, data):
    trial = trial_of({"train_data_dir": None, "test_data_dir": None, "data": data}, MLP)
    convert(trial, threads)
    return trial


def converted(**data):
    """Each part that there is, and the description."""
    trial = _converted_trial(1, data)
    parts = [
        Shards(folder)
        for folder in (trial.inputs.data.train, trial.inputs.data.validation, trial.inputs.data.test)
        if folder
    ]
    return *(part.read(np.arange(len(part)), part.features) for part in parts), read_description(
        trial.inputs.data.converted
    )


def shard_bytes(threads=1, **data):
    folder = _converted_trial(threads, data).inputs.data.converted
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.pb")}


def from_csv(content, **data):
    Path("a.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return converted(**{"train": "a.csv", "label": "kind", "test_fraction": 0} | data)
