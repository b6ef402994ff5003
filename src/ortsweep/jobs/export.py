"""The export rule: turns a trial's PyTorch or Hugging Face model into an ONNX file."""

from ortsweep.export.exporter import export_model
from ortsweep.export.options import ExportOptions
from ortsweep.store.description import read_description
from ortsweep.store.pretrained import pretrained_model
from ortsweep.sweep.trial import Trial


def export(trial: Trial) -> None:
    """Writes `trial.inputs.model`, with initial weights drawn from the trial's seed."""
    export_model(export_options(trial), trial.inputs.data.train, trial.inputs.model)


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
