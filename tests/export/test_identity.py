"""What a model's hash, to which its checkpoints are tied, does and does not depend on."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

from ortsweep.compiler.frontend.load import load_model
from ortsweep.compiler.identity import identify
from ortsweep.jobs.export import export
from ortsweep.store import migrate, records
from support import modules, project

pytestmark = pytest.mark.usefixtures("workdir")

FACTORY = """import torch
from torch.nn import functional

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.norm, self.b = torch.nn.Linear(8, 16), torch.nn.BatchNorm1d(16), torch.nn.Linear(16, 3)

    def forward(self, x):
        h = self.a(x)
        left = h.tanh()
        right = functional.dropout(self.norm(h), 0.25, self.training)
        return self.b((left * 2 + right).clamp(max=100))
"""
LEFT = "        left = h.tanh()\n"
IN_TRAINING = [
    ("0.25", "0.3"),
    ("left * 2", "left.detach() * 2"),
    ("    def forward", "    def train(self, mode=True):\n        super().train(mode).norm.eval()\n\n    def forward"),
    ("    def forward", "        self.a.bias.requires_grad = False\n\n    def forward"),
]


def hash_of(source=FACTORY, *, is_edit=True):
    """Unless it is an edit, the graph changes while the user's files do not, as it does with another exporter."""
    Path("net.py").write_text(source if is_edit else FACTORY)
    trial = project.trial_of({"model.factory": "net.py:Net"}, modules.config("Plain"))
    with pytest.MonkeyPatch.context() as patch:
        if not is_edit:
            exec(source, scope := {"__name__": "other"})
            patch.setattr("ortsweep.capture.source.import_function", lambda *_: scope["Net"])
        export(trial)
    return identify(trial.inputs.model, *load_model(trial.inputs.model), True, trial.inputs.output_dir).hash()


@pytest.fixture
def first():
    modules.write_data()
    return hash_of()


def test_the_order_of_the_nodes_does_not_count(first):
    shutil.rmtree("results")
    assert hash_of(FACTORY.replace(LEFT, "").replace("        return", f"{LEFT}        return")) == first


@pytest.mark.parametrize("edit", [*IN_TRAINING, ("max=100", "max=200")])
def test_each_edit_of_what_the_model_computes_counts(first, edit):
    assert hash_of(FACTORY.replace(*edit)) != first


def test_another_graph_of_an_unedited_module_keeps_its_hash(first):
    assert hash_of(FACTORY.replace("left * 2", "left + left"), is_edit=False) == first
    assert hash_of(FACTORY.replace("left * 2", "left / 0.5"), is_edit=False) == first
    assert hash_of(FACTORY.replace("left * 2", "left / 0.5") + "# A comment.\n") == first


@pytest.mark.parametrize("fault", [*IN_TRAINING, ("left * 2", "left * 2.01")])
def test_but_not_if_that_graph_computes_something_else(first, caplog, fault):
    assert hash_of(FACTORY.replace(*fault), is_edit=False) != first
    assert "the model's trials restart" in caplog.text


def hash_of_graph(body, weight=1.0):
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 20]> g (float[n, 2] x) => (float[n, 2] y) {body}'
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.full(2, weight, np.float32), "w"))
    onnx.save(model, path := Path("own.onnx"))
    return identify(path, *load_model(path), False, None).hash()


def test_a_file_counts_by_its_weights_its_draws_and_its_branches():
    shared = "{ a = Dropout(x)  b = Mul(a, w)  y = Add(a, b) }"
    assert hash_of_graph(shared) == hash_of_graph(shared.replace("b", "other")) != hash_of_graph(shared, 2.0)
    assert hash_of_graph(shared) != hash_of_graph("{ a = Dropout(x)  c = Dropout(x)  b = Mul(c, w)  y = Add(a, b) }")
    branching = """{ s = ReduceSum<keepdims=0>(x)  c = Cast<to=9>(s)  y = If(c) <
        then_branch = t () => (float[n, 2] p) { p = Sub(x, w) },
        else_branch = e () => (float[n, 2] q) { q = Neg(x) }> }"""
    assert hash_of_graph(branching) != hash_of_graph(branching.replace("Sub(x, w)", "Sub(w, x)"))


@pytest.mark.parametrize(
    "file", ["provenance.json", "kept/stops/0.5.json", "checkpoints/checkpoint_3/state.json", "in checkpoints_dir"]
)
def test_a_former_hash_is_found_wherever_a_trial_has_it(file):
    modules.write_data()
    trial = project.trial_of({"checkpoints_dir": "far away"}, modules.config("Plain"))
    trial.freeze()
    path = trial.paths.periodic_checkpoints / "checkpoint_3/state.json" if " " in file else trial.folder / file
    records.write(path, {"hashes": {"model": "0" * 64}})
    assert migrate.former_hashes_in(trial.inputs.output_dir) == {"0" * 64}
