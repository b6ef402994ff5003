"""The export rule: turns a trial's PyTorch or Hugging Face model into an ONNX file."""

from ortsweep.export.exporter import export_model
from ortsweep.export.options import ExportOptions
from ortsweep.store.description import read_description
from ortsweep.store.pretrained import pretrained_model
from ortsweep.sweep.trial import Trial


def export(trial: Trial) -> None:
    """Writes `trial.inputs.model`, with initial weights drawn from the trial's seed."""
    settings = trial.settings
    options = ExportOptions(
        model=settings.model,
        pretrained=pretrained_model(trial.settings),
        seed=settings.seed,
        loss=settings.loss,
        input_name_map=settings.input_name_map,
        description=read_description(trial.inputs.data.converted),
    )
    export_model(options, trial.inputs.data.train, trial.inputs.model)
