"""The compiler's passes, in the order in which they run."""

import gc
import hashlib
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from ortsweep.compiler.artifacts import write_artifacts, write_graphs
from ortsweep.compiler.autodiff import passes as autodiff
from ortsweep.compiler.compilation import Compilation, FullLength
from ortsweep.compiler.frontend import loss_passes
from ortsweep.compiler.frontend import passes as frontend
from ortsweep.compiler.options import CompileOptions, CompilePaths
from ortsweep.compiler.partition import passes as partition
from ortsweep.compiler.shorter import choose_lengths, shortened
from ortsweep.compiler.targets import passes as targets
from ortsweep.data.loader.lengths import Lengths
from ortsweep.data.shards.reader import Shards
from ortsweep.errors import UserError
from ortsweep.files import remove
from ortsweep.ir.edit import copy_of
from ortsweep.ir.program import Program, Stage
from ortsweep.runtime.onnxruntime.sessions import failing_as
from ortsweep.store.compiled import SHORT, graphs_for

logger = logging.getLogger(__name__)

DUMP_VARIABLE = "ORTSWEEP_DUMP_GRAPHS"

Pass = Callable[[Compilation], None]

# From the user's file to a forward graph that fits the data.
_ONCE: tuple[Pass, ...] = (
    frontend.load,
    frontend.hash_model,
    frontend.choose_weights_and_inputs,
    frontend.turn_weights_into_inputs,
    frontend.free_batch_size,
    frontend.derive_inference_graph,
    frontend.add_adapters,
    loss_passes.fit_labels,
    loss_passes.choose_targets_of_labels,
)
# A model of texts goes through these again for each shorter length.
_FOR_EACH_LENGTH: tuple[Pass, ...] = (
    # To a forward graph with a loss.
    frontend.avoid_optimizer_faults,
    loss_passes.add_loss,
    frontend.add_adapters_to_evaluation,
    frontend.switch_to_training_mode,
    # From there to the gradient of the whole model.
    autodiff.expand_operators,
    autodiff.fuse_dense_layers,
    autodiff.build_gradients,
    # One gradient graph for each pipeline stage. Without tensor or pipeline parallelism, that is the whole one.
    partition.start_partition,
    partition.split_tensors,
    partition.mark_stages,
    partition.build_partition_gradients,
    partition.take_stages,
    partition.take_evaluation_stages,
    # Each stage's graph, for each executor and device.
    targets.lower_to_standard_operators,
    targets.apply_mixed_precision,
    targets.use_native_kernels,
    targets.fit_to_torch,
    targets.order_nodes,
    # What the guard compares those with.
    targets.derive_judge,
)
PASSES = (*_ONCE, *_FOR_EACH_LENGTH)


@contextmanager
def _without_collecting_garbage() -> Iterator[None]:
    """The passes make millions of small objects but hardly a cycle, and each search for cycles visits them all."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_collecting_garbage()
def compile_model(options: CompileOptions, paths: CompilePaths) -> Program:
    """Runs the passes, writes the artifacts, and returns the `Program` that describes them.

    If `ORTSWEEP_DUMP_GRAPHS` names a folder, each graph that a pass has made or changed is also written there.
    """
    c = Compilation(options, paths, Shards(paths.train_shards))
    dump = _Dump(Path(folder, paths.artifacts.name)) if (folder := os.environ.get(DUMP_VARIABLE)) else None
    paths.artifacts.mkdir(parents=True, exist_ok=True)
    remove(paths.artifacts / SHORT)
    _run(_ONCE, c, dump)
    start = replace(c, forward=copy_of(c.forward), inference=copy_of(c.inference))
    _run(_FOR_EACH_LENGTH, c, dump)
    program = write_artifacts(c)
    if not program.obstacle and (lengths := choose_lengths(start, program.sizes["activation_bytes"])):
        full = FullLength(c.model_facts, c.partition.stage_of_activations if c.partition else [], not lengths.padding)
        del c
        if _compile_shorter(start, lengths, full, program):
            program = replace(program, lengths=lengths)
    program.save(paths.artifacts)  # last, so that it stands for the whole folder
    return program


def _run(passes: Iterable[Pass], c: Compilation, dump: "_Dump | None" = None) -> None:
    for run_pass in passes:
        run_pass(c)
        if dump:
            dump.write_changed(c, f"{PASSES.index(run_pass) + 1:02}_{run_pass.__name__}")


def _compile_shorter(start: Compilation, lengths: Lengths, full: FullLength, program: Program) -> bool:
    """Returns whether that has worked. If not, the model still trains, at its full length."""
    artifacts = start.paths.artifacts
    try:
        for length in lengths.short:
            with failing_as("it does not run", "Export it with a dynamic axis for the length"):
                c = shortened(start, lengths, length, full)
                c.paths = replace(c.paths, artifacts=graphs_for(artifacts, length))
                c.paths.artifacts.mkdir(parents=True)
                _run(_FOR_EACH_LENGTH, c)
            stages = write_graphs(c)
            if len(stages) != len(program.stages) or not all(map(Stage.can_stand_for, stages, program.stages)):
                raise UserError(c.obstacle or "it is split or translated in another way")
            del c
            gc.collect()
    except UserError as error:
        logger.info("All texts run at the full length, since the model fails at %d tokens: %s", length, error)
        remove(artifacts / SHORT)
        return False
    return True


class _Dump:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._digests: dict[str, bytes] = {}

    def write_changed(self, compilation: Compilation, prefix: str) -> None:
        for name, graph in compilation.graphs().items():
            content = graph.SerializeToString(deterministic=True)
            if (digest := hashlib.sha256(content).digest()) != self._digests.get(name):
                self._digests[name] = digest
                (self._folder / f"{prefix}.{name}.onnx").write_bytes(content)
