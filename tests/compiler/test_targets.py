"""A target is built when a trial needs it, and once for all trials of a signature."""

import pytest

from ortsweep.compiler.targets import building
from ortsweep.compiler.targets.on_demand import BUILT
from ortsweep.jobs.train import train
from support import project
from support.project import final_weights, same_bits


@pytest.fixture
def built(workdir, monkeypatch):
    project.write_data()
    names, build = [], building.build
    monkeypatch.setattr(building, "build", lambda folder, wanted: names.append(str(wanted)) or build(folder, wanted))
    return names


def test_each_is_built_for_the_first_trial_that_runs_it(built):
    project.run({"device": "cpu"})
    assert built == ["train_native_stage0"]
    train(project.trial_of({"executor": "torch"}))
    assert built[1:] == ["train_torch_stage0", "evaluate_torch"]
    project.run({"executor": "torch", "seed": 5})
    assert len(built) == 3


@pytest.mark.parametrize("everywhere", [False, True])
def test_a_damaged_one_never_runs(built, workdir, everywhere):
    expected = final_weights(project.run({"output_dir": "other"}))
    trial = project.prepare()
    (own,) = (trial.inputs.artifacts / BUILT).glob("*/*.onnx")
    for path in workdir.glob(f"results/**/{own.name}") if everywhere else [own]:
        path.write_bytes(path.read_bytes().replace(b"Relu", b"Tanh"))
    train(trial)
    assert same_bits(final_weights(trial), expected) and len(built) == 2 + everywhere
