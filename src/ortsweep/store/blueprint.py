"""The folder beside a Hugging Face model's export, with all of that model that its graph does not hold."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ortsweep.errors import Damaged
from ortsweep.files import read_record, write_record

FORMAT_VERSION = 2
BLUEPRINT = "blueprint"  # the folder's name
ROLES, SAVED = "roles.json", "saved.json"
OTHER_TENSORS = "others.safetensors"  # the buffers, and the weights that the graph does not read


@dataclass(frozen=True)
class Roles:
    """What transformers knows of a model's weights. A tied weight is listed under each of its names."""

    adaptable: list[str]  # of the modules `Linear` and `Conv1D` for which PEFT loads an adapter
    head: list[str]  # outside the base model
    of_the_task: list[str]  # a classifier's head, and what the pretrained files lack. These train under LoRA too
    resized: list[str]  # that have grown to fit the tokenizer, or all if there are no pretrained ones
    untrained_tokens: list[int] = field(default_factory=list)  # that the data counts. Their rows train under LoRA too
    tables: dict[str, str] = field(default_factory=dict)  # the weights with those rows, and the first module of each

    def save(self, blueprint: Path) -> None:
        write_record(blueprint / ROLES, FORMAT_VERSION, asdict(self))

    @classmethod
    def load(cls, blueprint: Path) -> "Roles":
        try:
            return cls(**read_record(blueprint / ROLES, FORMAT_VERSION))
        except FileNotFoundError:
            raise Damaged(f"{blueprint / ROLES} is missing. Run the sweep again, which repairs it.") from None


@dataclass(frozen=True)
class Saved:
    """What transformers saves of a model. A blueprint has this only if it saves the tensors as they are."""

    shapes: dict[str, list[int]]  # in the model's order
    buffers: list[str]  # those that are no weights
    ties: dict[str, str]  # each further name of a weight, and the one under which it is saved
    config: str  # the text of config.json, from which saving drops some keys

    def save(self, blueprint: Path) -> None:
        write_record(blueprint / SAVED, FORMAT_VERSION, asdict(self))

    @classmethod
    def load(cls, blueprint: Path) -> "Saved | None":
        return cls(**read_record(blueprint / SAVED, FORMAT_VERSION)) if (blueprint / SAVED).exists() else None

    def find_in(self, stored: Mapping[str, Sequence[int]]) -> dict[str, str] | None:
        """Returns each tensor's name among those with these shapes, or None unless they are the same tensors."""
        found = {self.ties.get(name, name): name for name in stored}
        fits = {saved: [*stored[name]] for saved, name in found.items()} == self.shapes
        return {name: found[name] for name in self.shapes} if fits else None
