"""Hands out a program's graphs, and builds each when it is first asked for. All trials of a signature then share it."""

import hashlib
import os
from pathlib import Path

import numpy as np
import onnx
from onnx import ModelProto

from ortsweep.compiler import graph_files
from ortsweep.compiler.fusions import all_fusions
from ortsweep.compiler.fusions.experts.lowering import lower_experts
from ortsweep.compiler.targets.wanted import LACKING_KEY, Wanted
from ortsweep.errors import list_some
from ortsweep.files import remove
from ortsweep.ir.dims import CONTEXT, RANK
from ortsweep.ir.edit import inputs_to_initializers
from ortsweep.ir.experts import ROUTED_KEY, is_routed
from ortsweep.ir.exported import read_metadata
from ortsweep.ir.program import ADAPTER_SCALE, EVAL_MODEL, Program
from ortsweep.ir.sizes import CONTEXT_INPUT, bind
from ortsweep.store.by_content import obtain

BUILT = ".targets"  # among the artifacts. Each file's name is its hash, since no receipt covers it


class Targets:
    """The graphs of one folder of artifacts. In those that it returns, only the sizes of a micro-batch are open."""

    def __init__(self, artifacts: Path, program: Program) -> None:
        self._artifacts, self._program = artifacts, program

    def training(self, target: str, stage: int = 0, is_unpadded: bool = False, needs_rows: bool = False) -> ModelProto:
        """Returns a pipeline stage's gradient graph. `needs_rows` says that torch has no attention for bare texts."""
        purpose = "train_unpadded" if is_unpadded else "train"
        if is_unpadded and target == "torch" and (needs_rows or getattr(self._program.lengths, "has_gaps", True)):
            purpose = "train_masked"
        return self.bound(self._graph(Wanted(purpose, target, stage)))

    def evaluation(self, executor: str, stage: int | None = None, on_cpu: bool = False) -> ModelProto:
        """Returns the graph with the loss for one rank of a pipeline `stage`, or else for the whole model.

        `on_cpu` lets a mixture's experts run in the native kernels.
        """
        stage = stage if self._program.is_partitioned else None
        if executor == "torch":
            return self.bound(self._graph(Wanted("evaluate", "torch", stage)))
        if stage is None and not read_metadata(whole := onnx.load(self._artifacts / EVAL_MODEL), ROUTED_KEY):
            return whole
        model = self.bound(onnx.load(self._artifacts / graph_files.FOLDER / graph_files.of_evaluation(stage)))
        lower_experts(model, natively=on_cpu and is_routed(model) and _has_native_kernels())
        return model

    def judge(self) -> ModelProto:
        """Returns the forward graph with its loss, which the guard has autograd differentiate."""
        return self.bound(self._graph(Wanted("judge", "torch")))

    def torch_obstacle(self) -> str | None:
        """Says why the torch executor cannot run the program, and what to do. Returns None if it can."""
        stages = range(len(self._program.stages))
        needed = [*(Wanted("train", "torch", stage) for stage in stages), Wanted("evaluate", "torch")]
        needed += [Wanted("evaluate", "torch", stage) for stage in stages if self._program.is_partitioned]
        if stages and (lacking := [node for each in needed for node in lacking_in_torch(self._graph(each))]):
            return (
                f"The torch executor cannot run {list_some(dict.fromkeys(lacking), 4)}. "
                "Replace that with operators that docs/operators.md lists, or set `executor: onnxruntime`."
            )
        return None

    def bound(self, model: ModelProto) -> ModelProto:
        """Writes the context, and the adapters' rank and scale, into one of the signature's graphs."""
        program, inputs = self._program, {each.name for each in model.graph.input}
        values = {CONTEXT: program.lengths.full} if program.lengths else {}
        values |= {RANK: program.trainable[program.adapters.matrices[0]][-2]} if program.adapters else {}
        if program.adapters or CONTEXT_INPUT in inputs:
            bind(model, values)
        if ADAPTER_SCALE in inputs:
            inputs_to_initializers(model, {ADAPTER_SCALE: np.array(program.adapters.scale, np.float32)})
        return model

    def _graph(self, wanted: Wanted) -> ModelProto:
        folder = self._artifacts / BUILT / str(wanted)
        if wanted.target == "torch":
            all_fusions()  # for their kernels
        if (model := _read_if_whole(folder)) is None:

            def make(empty: Path) -> None:
                from ortsweep.compiler.targets.building import build  # which imports torch

                keep(build(self._artifacts / graph_files.FOLDER, wanted), empty)

            results = Path(os.path.normpath(self._artifacts / self._program.results))
            obtain(results, "targets", [self._program.key, str(wanted)], folder, make)
            model = _read_if_whole(folder)
        assert model is not None, f"{folder} has just been written"
        return model


def _has_native_kernels() -> bool:
    from ortsweep.runtime.onnxruntime.native_library import native_library  # which imports torch

    return bool(native_library())


def lacking_in_torch(model: ModelProto) -> list[str]:
    """Describes the nodes that the torch executor cannot run, in a graph that was built for it."""
    return list(read_metadata(model, LACKING_KEY, []))


def keep(model: ModelProto, folder: Path) -> None:
    """Makes a built graph the one file of its folder."""
    content = model.SerializeToString()
    remove(folder)
    folder.mkdir(parents=True)
    (folder / f"{hashlib.sha256(content).hexdigest()}.onnx").write_bytes(content)


def _read_if_whole(folder: Path) -> ModelProto | None:
    for path in folder.glob("[!.]*.onnx"):
        if hashlib.sha256(content := path.read_bytes()).hexdigest() == path.stem:
            return ModelProto.FromString(content)
    return None
