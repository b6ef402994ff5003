"""What becomes of a model that the first release exported, and so of the trials that were trained from it."""

import hashlib
import io
import json

import onnx
import pytest
import torch

from ortsweep.compiler.frontend.load import load_model
from ortsweep.jobs.compile import build_artifacts
from ortsweep.jobs.export import export
from ortsweep.store import records
from support import modules, project

pytestmark = pytest.mark.filterwarnings("ignore")


def export_as_released(trial, module):
    """Returns the hash that its trials got."""
    options = {"dynamo": False, "do_constant_folding": False, "training": torch.onnx.TrainingMode.TRAINING}
    names = {"input_names": ["x"], "output_names": ["output"], "dynamic_axes": {"x": {0: "batch"}}}
    x = torch.zeros(2, 8)
    torch.onnx.export(module.train(), (x,), file := io.BytesIO(), opset_version=20, **options, **names)
    model = onnx.load_from_string(file.getvalue())
    trained = [name for name, weight in module.named_parameters() if weight.requires_grad]
    model.metadata_props.add(key="ortsweep.parameters", value=json.dumps(trained))
    trial.inputs.model.parent.mkdir(parents=True)
    onnx.save(model, trial.inputs.model)
    return hashlib.sha256(load_model(trial.inputs.model)[0].graph.SerializeToString()).hexdigest()


@pytest.mark.parametrize(
    ("name", "arguments", "stands", "why"),
    [
        ("Plain", {}, True, None),
        ("Outputs", {"kind": "scores"}, True, None),  # whose second output has another name now
        ("StraightThrough", {}, False, "in training mode"),
        ("DropPath", {}, False, "in evaluation mode"),
        ("FrozenNorm", {}, False, None),  # the file was right, but that release moved the statistics
    ],
)
def test_its_trials_stand_if_it_was_right_and_else_restart(workdir, caplog, name, arguments, stands, why):
    modules.write_data()
    trial = project.trial_of({}, modules.config(name, **arguments))
    torch.manual_seed(0)
    before = export_as_released(trial, getattr(modules, name)(**arguments))
    records.write(trial.folder / records.PROVENANCE, {"hashes": {"model": before}})
    for _ in range(2):
        export(trial)
        assert (build_artifacts(trial).hashes["model"] == before) == stands
    warnings = [each.message for each in caplog.records if each.levelname == "WARNING"]
    assert [why in each and "trials restart" in each for each in warnings] == [True] * bool(why)
