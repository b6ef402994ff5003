"""What the artifacts rule hands to training and evaluation: its files, its tensors' names, and `program.json`."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

from ortsweep.ir.adapters import Adapters
from ortsweep.ir.inputs import Input
from ortsweep.ir.lengths import Lengths
from ortsweep.ir.loss_function import LossForm
from ortsweep.ir.sizes import CONTEXT_INPUT
from ortsweep.ir.slicing import Slicing

TRAINING_MODEL = "training_model.onnx"
EVAL_MODEL = "eval_model.onnx"
INFERENCE_MODEL = "inference_model.onnx"  # the user's model with its initial weights, in evaluation mode
# Under LoRA it holds the initial adapters too, which no node of it reads.
CHECKPOINT = "checkpoint"  # the same weights, for onnxruntime-training's own API
CHECKPOINT_DATA = "checkpoint.data"  # the large ones of both, unless the model is small
QUANTIZED = "quantized.safetensors"  # the layers that `model.quantization` has put into 4 or 8 bits

# Model metadata that lists the initializers that are parameters, where the exporter said so.
PARAMETERS_KEY = "ortsweep.parameters"
REPEATS_KEY = "ortsweep.repeats_nodes"  # set in a graph whose equal nodes must not be merged

NATIVE_DOMAIN = "ortsweep.cpu"  # of the operators in runtime/onnxruntime/csrc
TORCH_DOMAIN = "ortsweep.torch"  # of those that only the torch executor has
RANKS_DOMAIN = "ortsweep.ranks"  # of AllReduce, at which a graph is cut before it runs

LOSS_SUM = "ortsweep/loss_sum"
PLAIN_LOSS_SUM = "ortsweep/plain_loss_sum"  # the cross-entropy, where evaluation has it beside another loss
LOSS_WEIGHT = "ortsweep/loss_weight"
PREDICTED = "ortsweep/predicted"  # each row's most likely class, from a graph that never holds all logits
OBJECTIVE = "ortsweep/objective"
DROPOUT_KEYS = "ortsweep/dropout_keys"
UPDATE_KEY = "ortsweep/update_key"  # for dropout on tensors that all samples share
TENSOR_RANK = "ortsweep/tensor_rank"
ADAPTER_SCALE = "ortsweep/adapter_scale"
BOUND_INPUTS = (TENSOR_RANK, ADAPTER_SCALE, CONTEXT_INPUT)  # which are constants by the time that a graph runs
# How the names of a pipeline stage's messages begin. Both ends sort them, and so agree on their order.
FROM_PREVIOUS, TO_NEXT = "ortsweep/from_previous/", "ortsweep/to_next/"
FROM_NEXT, TO_PREVIOUS = "ortsweep/from_next/", "ortsweep/to_previous/"


def gradient_of(weight: str) -> str:
    """Returns the name of the output that holds a weight's gradient."""
    return f"{weight}_grad"


def gradient_so_far(weight: str) -> str:
    """Returns the name of the input that holds a weight's gradient from earlier micro-batches."""
    return f"{weight}/gradient_so_far"


def first_term_of_gradient(weight: str) -> str:
    """Returns the name of the output that holds a tied weight's gradient until its other use is added."""
    return f"{weight}/first_term_of_gradient"


def half_copy(weight: str) -> str:
    """Returns the name of the input that holds a weight in 16 bits."""
    return f"{weight}/half"


def packed_parts(weight: str) -> tuple[str, str]:
    """Returns the names of the inputs that hold the codes and the scales of a weight in 4 or 8 bits."""
    return f"{weight}/codes", f"{weight}/scales"


def forms_of(weight: str) -> tuple[str, ...]:
    """Returns all names under which a graph may read a weight."""
    return weight, half_copy(weight), *packed_parts(weight)


@dataclass(frozen=True)
class Stage:
    """One pipeline stage's weights. A model that is not pipelined has one stage.

    Weights that one product can take together are neighbours.
    """

    trained: list[str]  # in the order in which the backward pass finishes their gradients
    untrained: list[str]  # frozen weights, a teacher's, and running statistics


@dataclass(frozen=True)
class Program:
    """The contents of `program.json`: all that a rank must know of the compiled model."""

    loss: str
    inputs: list[Input]
    output: str  # that the loss is taken of
    fixed_batch_size: int | None  # of a model that runs no other
    trainable: dict[str, list[int]]  # name: shape
    frozen: dict[str, list[int]]
    state: dict[str, list[int]]
    next_state: dict[str, str]  # for each tensor of `state`, the output that replaces it after a micro-batch
    narrow_type: str | None  # of mixed precision
    stages: list[Stage]  # of the pipeline
    splits: dict[str, Slicing]  # of the weights that tensor-parallel ranks share. The shapes above are the whole ones
    obstacle: str | None  # why the layout is impossible, in which case there are no stages
    sizes: dict[
        str, int
    ]  # of `samples` (groups), `weights`, `largest_share` of them on a rank, and `activation_bytes` for a sample
    hashes: dict[str, str]  # of the training data, of the model, and of any function that is the loss
    carried: list[str] = field(default_factory=list)  # the state that is not BatchNorm's
    class_axis: int = -1  # of the model's own output
    ends_in_probabilities: bool = False  # in training mode
    footprints: list[dict[str, Any]] | None = None  # each stage's `StageFootprint`
    adapters: Adapters = field(default_factory=Adapters)  # their matrices are among `trainable`
    lengths: Lengths | None = None  # of a model that takes texts of any length
    key: str = ""  # the same for all programs of one signature, objective and layout
    results: str = ""  # the way from the artifacts to the folder in which those programs share what is built later
    label_smoothing: float = 0.0
    class_weights: list[float] = field(default_factory=list)  # like the smoothing, only in training
    loss_args: dict[str, Any] = field(default_factory=dict)  # those that shape the graph
    loss_form: LossForm | None = None  # if `loss` names a function
    together: int = 1  # consecutive samples that are a group. The config's batch sizes count groups
    most_labels: int | None = None  # that count in a sample, if that is known
    narrow_forms: dict[str, str] = field(default_factory=dict)  # of the frozen weights that stay in 16, 8 or 4 bits
    teacher: dict[str, list[int]] = field(
        default_factory=dict
    )  # weights that are no part of the model, nor of `shapes`

    @property
    def shapes(self) -> dict[str, list[int]]:
        return self.trainable | self.frozen | self.state

    @property
    def resting(self) -> dict[str, list[int]]:
        """The weights that training only reads."""
        return self.frozen | self.teacher

    @property
    def shapes_when_merged(self) -> dict[str, list[int]]:
        """Those of the tensors that the user's model has."""
        adapters = set(self.adapters.names)
        return {name: shape for name, shape in self.shapes.items() if name not in adapters}

    def widening(self, names: Collection[str]) -> "Program":
        """Returns the program with these frozen weights held in float32, since they have taken other values."""
        return replace(self, narrow_forms={name: x for name, x in self.narrow_forms.items() if name not in names})

    @property
    def without_data(self) -> "Program":
        """What is equal for programs that have the same graphs."""
        return replace(self, hashes={}, sizes={})

    @property
    def is_partitioned(self) -> bool:
        """Whether no rank has the whole model."""
        return bool(self.splits or self.stages[1:])
