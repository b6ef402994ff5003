"""`fit_memory`: the micro-batch and recomputation follow from the memory, and the result does not."""

import pytest

from ortsweep.jobs.train import train
from ortsweep.memory.capacity import Capacity
from ortsweep.memory.fitting import changes_to_fit
from ortsweep.memory.footprint import Footprint
from ortsweep.memory.prediction import GB
from ortsweep.sweep import trial as trials
from support import project
from support.footprints import program_of
from support.layouts import assert_same_training

OPEN = {"batch_size": None, "global_batch_size": 32}
WITH_A_GPU = Capacity(500 * GB, 500 * GB, has_gpus=True, gpu=16 * GB)


@pytest.fixture(autouse=True)
def data(workdir):
    project.write_data()


@pytest.mark.parametrize(
    ("settings", "per_sample", "mixes_samples", "expected"),
    [
        (OPEN, GB // 8, False, {}),
        (OPEN, GB, False, {"batch_size": 8}),
        (OPEN, 30 * GB, False, {"batch_size": 4, "recompute_activations": True}),
        (OPEN, GB, True, {"recompute_activations": True}),
        ({"batch_size": 32}, GB, False, {}),
        ({"batch_size": 32, "fit_memory": True}, GB, False, {"batch_size": 8}),
    ],
)
def test_the_least_that_fits_is_chosen(settings, per_sample, mixes_samples, expected):
    footprint = Footprint.of(program_of(0, per_sample=per_sample))
    assert changes_to_fit(project.trial_of(settings).settings, footprint, WITH_A_GPU, mixes_samples) == expected


def test_the_size_of_the_smallest_gpu_is_looked_up(monkeypatch):
    monkeypatch.setattr("ortsweep.memory.capacity.has_gpu_driver", lambda: True)
    monkeypatch.setattr("ortsweep.memory.capacity.gpus", lambda: {"large": 80 * GB, "small": 24 * GB})
    assert Capacity.of_this_machine().gpu == 24 * GB


def test_a_fitted_trial_keeps_its_name_and_its_result(monkeypatch, caplog):
    whole, cut = (project.prepare(OPEN | {"output_dir": each}) for each in ("whole", "cut"))
    train(whole)
    monkeypatch.setattr(trials, "changes_to_fit", lambda *_: {"batch_size": 4})
    train(cut)
    assert [project.record(x, "perf.json")["batch_size"] for x in (whole, cut)] == [32, 4]
    assert whole.name == cut.name and "To fit in memory, it runs with `batch_size: 4`" in caplog.text
    assert_same_training(cut, whole)
