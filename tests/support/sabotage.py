"""Plants faults in compiled graphs, for the guard to find."""

import shutil

import numpy as np
from onnx import helper, numpy_helper

from ortsweep.compiler.targets.on_demand import BUILT, keep
from ortsweep.compiler.targets.wanted import Wanted
from support.targets import targets_of, targets_on_a_cpu


def spoil(trial, is_chosen, factor=1.01, targets=None, stage=0, is_unpadded=False):
    """Scales the first result of the first node that is chosen, in the graphs that train."""
    shutil.rmtree(trial.inputs.output_dir / "verdicts", ignore_errors=True)
    for target in targets or targets_on_a_cpu(trial):
        model = targets_of(trial).training(target, stage, is_unpadded)
        place, node = next((place, node) for place, node in enumerate(model.graph.node) if is_chosen(node))
        name, node.output[0] = node.output[0], "right"
        model.graph.node.insert(place + 1, helper.make_node("Mul", ["right", "factor"], [name]))
        model.graph.initializer.append(numpy_helper.from_array(np.array(factor, np.float32), "factor"))
        wanted = Wanted("train_unpadded" if is_unpadded else "train", target, stage)
        keep(model, trial.inputs.artifacts / BUILT / str(wanted))
