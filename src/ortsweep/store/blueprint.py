"""The folder beside a Hugging Face model's export, with all of that model that its graph does not hold."""

from dataclasses import asdict, dataclass, field
from pathlib import Path

from ortsweep.errors import Damaged
from ortsweep.files import read_record, write_record

FORMAT_VERSION = 2
ROLES = "roles.json"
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
