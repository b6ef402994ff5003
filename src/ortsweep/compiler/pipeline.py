"""From the user's file and the data to a folder of artifacts. Its graphs are compiled once for each signature."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ortsweep.compiler import graph_files
from ortsweep.compiler.artifacts import write_artifacts
from ortsweep.compiler.compilation import Fitting
from ortsweep.compiler.dumping import Passes
from ortsweep.compiler.frontend import loss_passes
from ortsweep.compiler.frontend import passes as frontend
from ortsweep.compiler.frontend.loss_function import LossCapture
from ortsweep.compiler.frontend.teacher import add_teacher
from ortsweep.compiler.garbage import without_collecting_garbage
from ortsweep.compiler.graph_files import Graphs
from ortsweep.compiler.options import CompileOptions, CompilePaths
from ortsweep.compiler.picking import picks_along_texts
from ortsweep.compiler.quantizing import quantize
from ortsweep.compiler.signature import for_any_length, has_gaps, has_padding, key_of, lengths_of, signature_of
from ortsweep.compiler.targets.on_demand import BUILT
from ortsweep.data.shards.reader import Shards
from ortsweep.files import remove
from ortsweep.ir.program import Program
from ortsweep.store.by_content import obtain
from ortsweep.store.programs import save_program

logger = logging.getLogger(__name__)


# From the user's file to a forward graph that fits the data. These run for each folder of artifacts.
FITTING: tuple[Callable[[Fitting], None], ...] = (
    frontend.load,
    frontend.hash_model,
    frontend.choose_weights_and_inputs,
    frontend.turn_weights_into_inputs,
    quantize,
    frontend.free_batch_size,
    frontend.derive_inference_graph,
    frontend.add_adapters,
    loss_passes.find_kind_of_labels,
    loss_passes.fit_labels,
    loss_passes.trace_function,
    loss_passes.choose_targets_of_labels,
    add_teacher,
    frontend.avoid_optimizer_faults,
)


@without_collecting_garbage()
def compile_model(options: CompileOptions, paths: CompilePaths, loss: LossCapture | None = None) -> Program:
    """Fits the model to the data, writes its artifacts, and returns the `Program` that describes them.

    The graphs are compiled only if the results hold none for that signature. If `ORTSWEEP_DUMP_GRAPHS` names a folder,
    they always are, and each graph that a pass has made or changed is also written there.
    `loss` is the user's function, if the options name one.
    """
    c = Fitting(options, paths=paths, shards=Shards(paths.train_shards), loss_capture=loss)
    passes = Passes(paths.artifacts)
    paths.artifacts.mkdir(parents=True, exist_ok=True)
    remove(paths.artifacts / BUILT)
    passes.run(FITTING, c)
    lengths = lengths_of(c)
    general = lengths and for_any_length(c, lengths)
    signature = general or signature_of(c, None)
    if lengths and general and lengths.padding:
        if picks_along_texts(general.forward, general.model_facts, c.weights):
            logger.info("Padding is not skipped, since the model picks the largest or smallest of a text's positions.")
            lengths = replace(lengths, padding={})
        elif not has_padding(c, lengths):
            lengths = replace(lengths, padding={})
        else:
            lengths = replace(lengths, has_gaps=has_gaps(c, lengths))

    def make(folder: Path) -> list[str]:
        """Returns what else the graphs depend on."""
        from ortsweep.compiler.compiling import compile_for_any_length, compile_graphs

        if general and compile_for_any_length(general, options.targets, folder, passes):
            return []
        compile_graphs(signature_of(c, None) if general else signature, folder, passes)
        return ["length"] * bool(general)

    if passes.dump or not paths.output_dir:
        make(paths.artifacts)
    elif obtain(
        paths.output_dir, "programs", key_of(signature), paths.artifacts, make, {"length": lengths and lengths.full}
    ):
        logger.info("The graphs were compiled before, for the same signature.")
    if (graphs := Graphs.read(paths.artifacts / graph_files.FOLDER)).obstacle:
        logger.warning("%s", graphs.obstacle)
    program = write_artifacts(c, graphs, lengths if graphs.takes_any_length else None)
    save_program(program, paths.artifacts)  # last, so that it stands for the whole folder
    return program
