"""What a Hugging Face model's export was made from, and how it is fitted to other data. Nothing here imports torch."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import onnx

from ortsweep.capture.from_data import label_feature
from ortsweep.capture.options import ExportOptions
from ortsweep.capture.token_limits import TokenLimits
from ortsweep.capture.untrained_tokens import Vocabulary, untrained_tokens
from ortsweep.data.readers.text import INPUT_IDS
from ortsweep.data.shards.reader import Shards
from ortsweep.ir.exported import BRANCHES_KEY, LENGTH_KEY, LIMIT_KEY, read_metadata, write_metadata
from ortsweep.ir.hollow import move_references
from ortsweep.ir.model_file import editing
from ortsweep.store import records
from ortsweep.store.blueprint import Roles

_TERMS = "terms.json"  # beside the export
_FEWEST_FREE_TOKENS = 3


class Terms(NamedTuple):
    """What only the loaded model can tell about the data and the seeds that its export serves."""

    is_seeded: bool
    limits: TokenLimits | None
    vocabulary: Vocabulary | None
    fresh: list[str]  # the weights that the pretrained files lack

    def save(self, folder: Path) -> None:
        records.write(folder / _TERMS, self._asdict())

    @classmethod
    def load(cls, folder: Path) -> "Terms":
        found = records.read(folder / _TERMS)
        limits, vocabulary = found["limits"], found["vocabulary"]
        limits, vocabulary = limits and TokenLimits(*limits), vocabulary and Vocabulary(*vocabulary)
        return cls(found["is_seeded"], limits, vocabulary, found["fresh"])


class WatchedDescription(Mapping[str, Any]):
    """The data's description, which notes the keys that the export asks for. Only those tie it to the data."""

    def __init__(self, description: Mapping[str, Any]) -> None:
        self._description = description
        self.read: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        return self._description[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._description)

    def __len__(self) -> int:
        return len(self._description)


def text_length(shards: Shards, name_map: Mapping[str, str]) -> int | None:
    """Returns how many tokens each sample has, if the samples are texts."""
    named = next((feature for feature, name in name_map.items() if name == INPUT_IDS), INPUT_IDS)
    shape = shards.features[named].shape if named in shards.features else ()
    return shape[0] if len(shape) == 1 and shape[0] >= _FEWEST_FREE_TOKENS else None


def outline_of(shards: Shards, length: int | None) -> dict[str, Any]:
    """Returns the type and the shape of each of the shards' tensors, with None for that length."""
    return {
        name: [
            str(each.dtype),
            *(None if (axis, size) == (0, length) else size for axis, size in enumerate(each.shape)),
        ]
        for name, each in shards.features.items()
    }


def depends_on(model: onnx.ModelProto, terms: Terms) -> list[str]:
    """Names which of "seed", "length" and "samples" another export must share with this one to be the same."""
    holds_for_any_length = read_metadata(model, LENGTH_KEY) and not read_metadata(model, LIMIT_KEY)
    found = {"seed": terms.is_seeded, "length": not holds_for_any_length, "samples": read_metadata(model, BRANCHES_KEY)}
    return [name for name, does in found.items() if does]


def fit_to_data(model: Path, blueprint: Path, options: ExportOptions, shards: Shards) -> None:
    """Checks the data as a new export would, and records in the stored one what it says."""
    assert options.pretrained
    terms = Terms.load(model.parent)
    if terms.limits:
        terms.limits.check(options.pretrained, shards)
    _restate(model, text_length(shards, options.input_name_map), options.pretrained.seen_from(model.parent))
    if terms.vocabulary:
        tokens = untrained_tokens(terms.vocabulary, model, shards, label_feature(options, shards))
        replace(Roles.load(blueprint), untrained_tokens=tokens).save(blueprint)


def _restate(path: Path, length: int | None, pretrained: Path) -> None:
    """Writes in the length of the texts, and the folder that its references lead to."""
    with editing(path) as model:
        if length and read_metadata(model, LENGTH_KEY, length) != length:
            write_metadata(model, LENGTH_KEY, length)
        move_references(model.graph.initializer, pretrained.joinpath)
