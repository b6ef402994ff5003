"""What becomes of a model that the release exported, and so of the trials that were trained from it."""

import io
import json

import onnx
import pytest
import torch

from ortsweep.jobs.compile import build_artifacts
from ortsweep.jobs.export import export
from support import modules, project

pytestmark = pytest.mark.filterwarnings("ignore")


def export_as_released(trial, module):
    options = {"dynamo": False, "do_constant_folding": False, "training": torch.onnx.TrainingMode.TRAINING}
    names = {"input_names": ["x"], "output_names": ["output"], "dynamic_axes": {"x": {0: "batch"}}}
    x = torch.zeros(2, 8)
    torch.onnx.export(module.train(), (x,), file := io.BytesIO(), opset_version=20, **options, **names)
    model = onnx.load_from_string(file.getvalue())
    trained = [name for name, weight in module.named_parameters() if weight.requires_grad]
    model.metadata_props.add(key="ortsweep.parameters", value=json.dumps(trained))
    trial.inputs.model.parent.mkdir(parents=True)
    onnx.save(model, trial.inputs.model)


@pytest.mark.parametrize(
    ("name", "arguments", "why"),
    [
        ("Plain", {}, None),
        ("Outputs", {"kind": "scores"}, None),  # whose second output has another name now
        ("StraightThrough", {}, "the gradient of 'a."),
        ("DropPath", {}, "In evaluation mode, the output differs"),
        ("FrozenNorm", {}, "moved the statistics of a BatchNorm"),
    ],
)
@pytest.mark.slow
def test_it_stays_if_it_is_right_and_is_otherwise_replaced_with_the_reason(workdir, caplog, name, arguments, why):
    modules.write_data()
    trial = project.trial_of({}, modules.config(name, **arguments))
    torch.manual_seed(0)
    export_as_released(trial, getattr(modules, name)(**arguments))
    before = build_artifacts(trial).hashes["model"]
    export(trial)
    warnings = [each.message for each in caplog.records if each.levelname == "WARNING"]
    assert [why in each and "its trials restart" in each for each in warnings] == [True] * bool(why)
    if name != "FrozenNorm":  # the file is the same, and today's compiler hashes it differently from the release's
        assert (build_artifacts(trial).hashes["model"] == before) == (why is None)
