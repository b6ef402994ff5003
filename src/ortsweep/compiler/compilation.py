"""The state that the passes hand on, from the user's file to the graphs that run."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from onnx import ModelProto, TensorProto, ValueInfoProto

from ortsweep.compiler.frontend.loss_function import LossCapture
from ortsweep.compiler.frontend.specialize import fold_constants
from ortsweep.compiler.identity import ModelIdentity
from ortsweep.compiler.infer import Memo, infer_facts
from ortsweep.compiler.options import CompileOptions, CompilePaths
from ortsweep.compiler.partition.split_loss import SplitLoss
from ortsweep.compiler.partition.stages import StageCutter
from ortsweep.data.loader.augmentation.mixup import unmixed
from ortsweep.data.loader.feed import Feed
from ortsweep.data.loader.randomness import dropout_keys
from ortsweep.data.shards.pb import Batch
from ortsweep.data.shards.reader import Shards
from ortsweep.ir import program
from ortsweep.ir.adapters import Adapters
from ortsweep.ir.facts import Fact, Facts
from ortsweep.ir.inputs import Input
from ortsweep.ir.loss_function import LossForm
from ortsweep.ir.slicing import Slicing
from ortsweep.objectives import objective_named
from ortsweep.objectives.objective import Objective

_SAMPLE_BATCH_SIZES = (2, 3)


@dataclass
class Partition:
    """One tensor-parallel rank's graph, on its way to being cut into pipeline stages."""

    graph: ModelProto
    weights: Batch  # the first rank's slices, and a copy for each stage that reads a weight
    trainable: list[str]
    other_inputs: Batch  # the values with which the graph runs in one process
    facts: Facts
    slicings: dict[str, Slicing] = field(default_factory=dict)
    loss: SplitLoss | None = None  # if the output layer is split
    cutter: StageCutter | None = None


@dataclass
class StageGraphs:
    """The graphs of one rank of a pipeline stage."""

    gradients: ModelProto
    evaluation: ModelProto = field(default_factory=ModelProto)  # if the model is partitioned


@dataclass
class Compilation:
    """A model's signature and objective, and what the passes make of them. It holds no data, seed or weight's value."""

    options: CompileOptions
    memo: Memo = field(default_factory=dict)

    forward: ModelProto = field(default_factory=ModelProto)  # the graph that is trained
    inference: ModelProto = field(default_factory=ModelProto)  # the user's model, in evaluation mode
    is_our_export: bool = False  # a PyTorch module, traced in training mode
    moving_batch_norms: set[str] = field(default_factory=set)  # their results
    carried: list[str] = field(default_factory=list)  # the other buffers that the module changes
    trainable: list[str] = field(default_factory=list)
    adapters: Adapters = field(default_factory=Adapters)
    weights: Batch = field(default_factory=dict)  # blanks of their shapes. The graphs take the weights as inputs
    inputs: list[Input] = field(default_factory=list)
    sample_batches: list[Batch] = field(default_factory=list)  # for all inputs of `forward` but the weights
    fixed_batch_size: int | None = None  # of a model that runs no other
    symbols: list[str] = field(default_factory=list)  # the sizes that stay open, beside the batch size
    texts: list[str] = field(default_factory=list)  # the inputs whose second axis has any length
    output: str = ""  # that the loss is taken of
    class_axis: int = -1  # of the user's output
    model_facts: Facts = field(default_factory=dict)  # of the user's model, before the loss is attached
    class_weights: list[float] = field(default_factory=list)
    loss_form: LossForm | None = None  # if the loss is the user's function
    loss_graph: bytes = b""  # its trace
    of_teacher: list[str] = field(default_factory=list)  # those of `weights` that only `forward` reads

    # Each pass reads some fields and fills in others. These stand in the order in which they are filled.
    evaluation: ModelProto = field(default_factory=ModelProto)  # the user's model with its loss
    next_state: dict[str, str] = field(default_factory=dict)  # the output that replaces each running statistic
    differentiable: ModelProto = field(default_factory=ModelProto)  # `forward`, in operators that have gradients
    differentiable_facts: Facts = field(default_factory=dict)
    gradients: ModelProto = field(default_factory=ModelProto)  # of the whole model
    training_model: ModelProto = field(default_factory=ModelProto)  # the same, for onnxruntime-training's own API
    partition: Partition | None = None
    obstacle: str | None = None  # why the layout is impossible, in which case there are no stages
    stages: list[StageGraphs] = field(default_factory=list)

    @property
    def objective(self) -> Objective:
        """The one that trains."""
        of_a_function = {"form": self.loss_form, "graph": self.loss_graph} if self.loss_form else {}
        return objective_named(
            self.options.loss,
            label_smoothing=self.options.label_smoothing,
            class_weights=self.class_weights,
            mixup=self.options.mixup,
            given_args=self.options.loss_args,
            given_together=self.options.together,
            **of_a_function,
        )

    def scores(self) -> Fact:
        """Returns what is known of `output`, once its classes are on the last axis."""
        fact, axis = self.model_facts[self.output], self.class_axis
        return (
            fact if axis == -1 else replace(fact, shape=(*fact.shape[:axis], *fact.shape[axis + 1 :], fact.shape[axis]))
        )

    def facts_of(self, graph: ModelProto) -> Facts:
        """Returns those of a graph that takes the samples and the weights."""
        return infer_facts(graph, [batch | self.weights for batch in self.sample_batches], self.memo, self.symbols)

    def fold_constants(self, graph: ModelProto, values: Mapping[str, np.ndarray]) -> Facts:
        """Calls the function of that name. `values` are those of the graph's inputs that the sample batches lack."""
        return fold_constants(graph, [{**batch, **values} for batch in self.sample_batches], self.memo, self.symbols)

    def graphs(self) -> dict[str, ModelProto]:
        """Returns the graphs that exist so far, by name."""
        named = {
            "forward": self.forward,
            "inference": self.inference,
            "evaluation": self.evaluation,
            "differentiable": self.differentiable,
            "gradients": self.gradients,
            "partition": self.partition.graph if self.partition else ModelProto(),
        }
        for number, stage in enumerate(self.stages):
            named |= {f"stage{number}": stage.gradients, f"stage{number}_evaluation": stage.evaluation}
        return {name: graph for name, graph in named.items() if graph.HasField("graph")}


@dataclass(kw_only=True)
class Fitting(Compilation):
    """The user's model while it is fitted to the data, with all that its signature leaves out."""

    paths: CompilePaths
    shards: Shards
    loss_capture: LossCapture | None = None
    evaluation_mode: ModelProto | None = None  # if the export has a graph of its own for it
    of_any_length: dict[str, ValueInfoProto] = field(default_factory=dict)  # the inputs and outputs of `model.onnx`
    identity: ModelIdentity | None = None
    frozen: list[str] = field(default_factory=list)
    quantized: dict[str, bool] = field(default_factory=dict)  # those to quantize, and whether outputs come first
    statistics: list[str] = field(default_factory=list)  # BatchNorm's running means and variances, and `carried`
    label_feature: str = ""  # the tensor of the shards that holds the labels
    initial: dict[str, TensorProto] = field(default_factory=dict)  # the weights, of which the large ones are hollow
    ends_in_probabilities: bool = False  # then `output` is what its Softmax or Sigmoid reads
    teacher: "Fitting | None" = None  # with its own names for its weights

    def read_sample_batches(self) -> list[Batch]:
        """Reads the first training samples, in two batches of different size if the model takes any size."""
        feed, with_partner = Feed(self.shards, self.inputs), unmixed if self.options.mixup else dict
        return [
            with_partner(feed.batch(positions % len(feed)))
            | {
                program.LOSS_WEIGHT: np.array(1, np.float32),
                program.ADAPTER_SCALE: np.array(1, np.float32),
                program.DROPOUT_KEYS: dropout_keys(0, 1, positions),
                program.UPDATE_KEY: dropout_keys(0, 1, positions[:1]),
            }
            for positions in map(np.arange, [self.fixed_batch_size] if self.fixed_batch_size else _SAMPLE_BATCH_SIZES)
        ]
