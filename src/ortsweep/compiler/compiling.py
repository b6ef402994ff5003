"""The passes from a signature to its graphs. Only they need onnxruntime-training and torch."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from ortsweep.compiler import graph_files
from ortsweep.compiler.autodiff import passes as autodiff
from ortsweep.compiler.compilation import Compilation
from ortsweep.compiler.dumping import Passes
from ortsweep.compiler.frontend import loss_passes
from ortsweep.compiler.frontend import passes as frontend
from ortsweep.compiler.graph_files import Graphs, write_graphs
from ortsweep.compiler.partition import passes as partition
from ortsweep.compiler.targets.building import build
from ortsweep.compiler.targets.on_demand import BUILT, keep, lacking_in_torch
from ortsweep.compiler.targets.torch.coverage import untranslatable
from ortsweep.compiler.targets.wanted import Wanted
from ortsweep.errors import UserError, first_line
from ortsweep.files import remove

logger = logging.getLogger(__name__)

COMPILING: tuple[Callable[[Compilation], None], ...] = (
    # To a forward graph with a loss.
    loss_passes.add_loss,
    frontend.name_the_length_of_labels,
    frontend.add_adapters_to_evaluation,
    frontend.route_experts_in_evaluation,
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
)


def compile_graphs(c: Compilation, folder: Path, passes: Passes) -> Graphs:
    """Writes the signature's graphs below `folder`."""
    for stale in (graph_files.FOLDER, BUILT):
        remove(folder / stale)
    passes.run(COMPILING, c)
    return write_graphs(c, folder / graph_files.FOLDER)


def compile_for_any_length(c: Compilation, targets: Sequence[str], folder: Path, passes: Passes) -> bool:
    """Some operators, such as a recurrent layer, are written out for one length. Returns False if one is needed.

    It builds the targets that are expected, and any other that such an operator might stop.
    """
    try:
        if (graphs := compile_graphs(c, folder, passes)).obstacle:
            raise UserError(graphs.obstacle)
        has_windows = any("Conv" in node.op_type or "Pool" in node.op_type for node in c.gradients.graph.node)
        tried = {*targets, *["cpu"] * has_windows}
        wanted = [Wanted("train", target, stage) for target in sorted(tried) for stage in range(len(graphs.stages))]
        for each in [*wanted, *[Wanted("evaluate", "torch")] * bool(untranslatable(c.evaluation))]:
            if lacking := lacking_in_torch(model := build(folder / graph_files.FOLDER, each)):
                raise UserError(f"torch cannot run {lacking[0]}")
            keep(model, folder / BUILT / str(each))
    except Exception as error:  # what is wrong at that length too is then said
        logger.info("The model is compiled for one length of text: %s", first_line(error), exc_info=True)
        return False
    return True
