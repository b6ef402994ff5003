"""`program.json` for those who cannot import ONNX, such as the Snakefile."""

from pathlib import Path
from typing import Any

from ortsweep.config.metrics import is_measured
from ortsweep.config.settings import Settings
from ortsweep.config.values import show
from ortsweep.errors import Damaged, UserError
from ortsweep.files import read_once, read_record

FORMAT_VERSION = 3
PROGRAM = "program.json"
LAYOUT_CHECKED = "layout.checked"  # an empty file, by which Snakemake knows that `obstacle` can be read


def read_program(artifacts: Path) -> dict[str, Any]:
    """Returns the fields of the `Program` in that folder, or none while it is missing or damaged."""
    try:
        return read_once(_read, artifacts / PROGRAM)
    except (FileNotFoundError, Damaged):
        return {}


def is_language_model(artifacts: Path, task: str | None) -> bool:
    """Whether the model predicts tokens: by its task, or since each position has a label from its own vocabulary."""
    inputs = {each["name"]: each for each in read_program(artifacts).get("inputs", ())}
    labels = inputs.pop("labels", {})
    vocabulary = max((each["choices"] or 0 for each in inputs.values()), default=0)
    return task.endswith("_lm") if task else bool(labels.get("shape")) and labels["choices"] == vocabulary


def check_figures(settings: Settings, artifacts: Path) -> None:
    """Refuses a metric that the user's loss lacks. The config cannot, since that depends on the labels."""
    if not (form := read_program(artifacts).get("loss_form")):
        return
    for name in (settings.meant_metric, *settings.metric_functions.values()):
        if not is_measured(name, form["like"]) or not (form["own_labels"] is None or is_measured(name, "model")):
            outputs = " and more outputs than labels" * (form["own_labels"] is not None)
            raise UserError(
                f"{name} is not measured with {show('loss', settings.loss)}, which has the labels of "
                f"`loss: {form['like']}`{outputs}. Take it out of `sweep.metric` and `metrics`."
            )


def _read(path: Path) -> dict[str, Any]:
    return read_record(path, FORMAT_VERSION)
