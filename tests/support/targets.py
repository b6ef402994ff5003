"""A trial's graphs for each executor and device."""

from ortsweep.compiler.targets.on_demand import Targets
from ortsweep.runtime.onnxruntime.cuda_kernels import nodes_without_cuda_kernel
from ortsweep.store.programs import load_program


def targets_of(trial):
    return Targets(trial.inputs.artifacts, load_program(trial.inputs.artifacts))


def training_graph(trial, target, stage=0):
    return targets_of(trial).training(target, stage)


def targets_on_a_cpu(trial):
    return ["cpu", *["native"] * (not trial.settings.use_mixed_precision), "torch"]


def not_on_cuda(trial):
    return nodes_without_cuda_kernel(training_graph(trial, "cuda"))
