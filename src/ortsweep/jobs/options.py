"""What several jobs derive from a trial or from their environment."""

import importlib.util
from dataclasses import replace
from pathlib import Path

from ortsweep.capture.options import ExportOptions
from ortsweep.config.losses import USUAL_LOSS, is_function
from ortsweep.config.settings import Model
from ortsweep.store.description import read_description
from ortsweep.store.pretrained import pretrained_model, pretrained_teacher
from ortsweep.store.reads import Reads
from ortsweep.sweep.trial import Trial
from ortsweep.tasks import task_named


def export_options(trial: Trial, also_read: Reads | None = None) -> ExportOptions:
    """Returns the trial's settings that say how its PyTorch module is built.

    The user's loss may have a say in that. What it reads is then added to `also_read`.
    """
    settings = trial.settings
    options = ExportOptions(
        model=settings.model,
        pretrained=pretrained_model(trial.settings),
        seed=settings.seed,
        loss=settings.loss,
        input_name_map=settings.input_name_map,
        description=read_description(trial.inputs.data.converted),
    )
    if not is_function(settings.loss):
        return options
    if settings.model.task and not task_named(settings.model.task).classifies:
        return replace(options, loss=USUAL_LOSS)
    from ortsweep.jobs.loss_function import UsersLoss  # which imports torch

    options = (loss := UsersLoss(trial)).for_export(options)
    if also_read is not None:
        also_read |= loss.reads()
    return options


def teacher_options(trial: Trial) -> ExportOptions | None:
    """The same for its teacher, if it has one. No weight of that comes from the seed."""
    if not (teacher := pretrained_teacher(trial.settings)):
        return None
    model = Model(huggingface=teacher.name, task=trial.settings.model.task)
    return replace(export_options(trial), model=model, pretrained=teacher, seed=0)


def has_compiler() -> bool:
    """Whether this environment's ONNX Runtime is onnxruntime-training."""
    runtime = importlib.util.find_spec("onnxruntime")
    return bool(runtime and runtime.origin and Path(runtime.origin).with_name("training").is_dir())
