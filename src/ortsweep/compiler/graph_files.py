"""Writes a signature's compiled graphs. They still hold every symbol, and so serve any trial of that signature."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnx import ModelProto

from ortsweep.compiler.siblings import with_siblings_adjacent
from ortsweep.data.shards.pb import Batch
from ortsweep.files import read_record, write_record
from ortsweep.ir.edit import blank
from ortsweep.ir.program import Stage, gradient_of
from ortsweep.ir.schedule import outputs_by_depth
from ortsweep.ir.slicing import Slicing

if TYPE_CHECKING:
    from ortsweep.compiler.compilation import Compilation

FOLDER = "graphs"  # among the artifacts
FORWARD, FOR_THE_TRAINING_API = "forward.onnx", "training_api.onnx"
_RECORD, _FORMAT_VERSION = "graphs.json", 1

Outlines = dict[str, tuple[list[int], str]]  # the shape and the type of each tensor


def of_gradients(stage: int) -> str:
    """Returns the name of the file with a pipeline stage's gradient graph."""
    return f"gradients_stage{stage}.onnx"


def of_evaluation(stage: int | None) -> str:
    """Returns the name of the file with one rank's part of the evaluation graph, or with None that of the whole."""
    return "evaluation.onnx" if stage is None else f"evaluation_stage{stage}.onnx"


@dataclass(frozen=True)
class Graphs:
    """What the compiler has found out. `Program` and `Compilation` describe the fields."""

    output: str
    next_state: dict[str, str]
    stages: list[Stage]
    splits: dict[str, Slicing]
    obstacle: str | None
    takes_any_length: bool
    narrow_type: str | None
    trainable: list[str]
    symbols: list[str]
    weights: Outlines
    sample_batches: list[Outlines]

    def blank_runs(self) -> list[Batch]:
        """Returns inputs of the right shapes and types, from which the facts of a whole graph can be inferred."""
        return [{name: blank(*x) for name, x in (each | self.weights).items()} for each in self.sample_batches]

    @classmethod
    def read(cls, folder: Path) -> "Graphs":
        record: dict[str, Any] = read_record(folder / _RECORD, _FORMAT_VERSION)
        record["stages"] = [Stage(**each) for each in record["stages"]]
        record["splits"] = {name: Slicing(*each) for name, each in record["splits"].items()}
        return cls(**record)


def write_graphs(c: "Compilation", folder: Path) -> Graphs:
    """Writes the graphs from which the targets are built, and the record of them."""
    files = {FORWARD: c.forward, FOR_THE_TRAINING_API: c.training_model, of_evaluation(None): c.evaluation}
    for number, stage in enumerate(parts := [] if c.obstacle else c.stages):
        files |= {of_gradients(number): stage.gradients, of_evaluation(number): stage.evaluation}
    folder.mkdir(parents=True)
    for name, graph in files.items():
        if graph.HasField("graph"):
            (folder / name).write_bytes(graph.SerializeToString())
    if stages := [_weights_of(c, each.gradients) for each in parts]:
        # Such as those of a second output. Checkpoints hold them all the same, whatever the layout.
        unread = set(c.weights).difference(*(stage.trained + stage.untrained for stage in stages))
        stages[0].untrained.extend(sorted(unread))
    graphs = Graphs(
        output=c.output,
        next_state=c.next_state,
        stages=stages,
        splits=c.partition.slicings if c.partition else {},
        obstacle=c.obstacle,
        takes_any_length=bool(c.texts),
        narrow_type=c.options.narrow_type,
        trainable=c.trainable,
        symbols=c.symbols,
        weights=_outlines(c.weights),
        sample_batches=list(map(_outlines, c.sample_batches)),
    )
    write_record(folder / _RECORD, _FORMAT_VERSION, asdict(graphs))
    return graphs


def _outlines(tensors: Batch) -> Outlines:
    return {name: (list(x.shape), x.dtype.name) for name, x in tensors.items()}


def _weights_of(c: "Compilation", gradients: ModelProto) -> Stage:
    weight_of = {gradient_of(name): name for name in c.trainable}
    trained = [weight_of[name] for name in outputs_by_depth(gradients) if name in weight_of]
    read = [each.name for each in gradients.graph.input if each.name in c.weights]
    return Stage(*with_siblings_adjacent(gradients, read, trained, [name for name in read if name not in trained]))
