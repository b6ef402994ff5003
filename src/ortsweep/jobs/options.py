"""What several jobs derive from a trial or from their environment."""

import importlib.util
from pathlib import Path

from ortsweep.capture.options import ExportOptions
from ortsweep.store.description import read_description
from ortsweep.store.pretrained import pretrained_model
from ortsweep.sweep.trial import Trial


def export_options(trial: Trial) -> ExportOptions:
    """Returns the trial's settings that say how its PyTorch module is built."""
    settings = trial.settings
    return ExportOptions(
        model=settings.model,
        pretrained=pretrained_model(trial.settings),
        seed=settings.seed,
        loss=settings.loss,
        input_name_map=settings.input_name_map,
        description=read_description(trial.inputs.data.converted),
    )


def has_compiler() -> bool:
    """Whether this environment's ONNX Runtime is onnxruntime-training."""
    runtime = importlib.util.find_spec("onnxruntime")
    return bool(runtime and runtime.origin and Path(runtime.origin).with_name("training").is_dir())
