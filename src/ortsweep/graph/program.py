"""What the artifacts rule hands to training and evaluation: its files, its tensors' names, and `program.json`."""

from dataclasses import asdict, dataclass
from pathlib import Path

from ortsweep.data.feed import Input
from ortsweep.files import read_record, write_record

FORMAT_VERSION = 1

PROGRAM = "program.json"
TRAINING_MODEL = "training_model.onnx"
EVAL_MODEL = "eval_model.onnx"
INFERENCE_MODEL = "inference_model.onnx"  # the user's model with its initial weights, in evaluation mode

NATIVE_DOMAIN = "ortsweep.cpu"  # of the operators in native/csrc

LOSS_SUM = "ortsweep/loss_sum"
LOSS_WEIGHT = "ortsweep/loss_weight"
OBJECTIVE = "ortsweep/objective"
DROPOUT_KEYS = "ortsweep/dropout_keys"
UPDATE_KEY = "ortsweep/update_key"  # for dropout on tensors that all samples share


def gradient_of(weight: str) -> str:
    return f"{weight}_grad"


def gradient_so_far(weight: str) -> str:
    return f"{weight}/gradient_so_far"


def half_copy(weight: str) -> str:
    return f"{weight}/half"


@dataclass(frozen=True)
class Program:
    loss: str
    inputs: list[Input]
    output: str  # that the loss is taken of
    fixed_batch_size: int | None  # of a model that runs no other
    trainable: dict[str, list[int]]  # name: shape
    frozen: dict[str, list[int]]
    state: dict[str, list[int]]
    next_state: dict[str, str]  # for each tensor of `state`, the output that replaces it after a micro-batch
    narrow_type: str | None  # of mixed precision
    segments: dict[str, list[str]]  # for each device, the files that a micro-batch runs through, in order
    hashes: dict[str, str]  # of the training data and of the model

    def save(self, folder: Path) -> None:
        write_record(folder / PROGRAM, FORMAT_VERSION, asdict(self))

    @classmethod
    def load(cls, folder: Path) -> "Program":
        record = read_record(folder / PROGRAM, FORMAT_VERSION)
        record["inputs"] = [Input(**each) for each in record["inputs"]]
        return cls(**record)
