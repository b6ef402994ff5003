"""Every layout over NCCL, against one process on the CPU.

Without a GPU, gloo carries NCCL's calls one at a time. A layout then jams unless all its ranks keep to one order.
"""

import contextlib

import numpy as np
import pytest

from support import project
from support.devices import HAS_GPU, NCCL, REFERENCE, TESTED
from support.layouts import assert_same_training, layout, trained
from support.project import record, table

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

UPDATES = 20 if HAS_GPU else 2
SHORT = {"num_updates": UPDATES, "evaluation_period": UPDATES // 2}
LAYOUTS = {
    "dp2": {"dp": 2},
    "dp2-zero1": {"dp": 2, "zero": 1},
    "dp2-zero2": {"dp": 2, "zero": 2},
    "dp2-zero3": {"dp": 2, "zero": 3},
    "tp2": {"tp": 2},
    "pp3": {"pp": 3},
    "dp2-pp2-zero3": {"dp": 2, "pp": 2, "zero": 3},
    "dp2-tp2-pp2": {"dp": 2, "tp": 2, "pp": 2},
}


@pytest.fixture(scope="module", autouse=True)
def shared_folder(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("nccl")):
        project.write_data(project.tokens)
        yield


def held_out_losses(trial):
    return [float(row["test_loss"]) for row in table(trial.folder / "evaluations.csv")]


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_gives_the_weights_of_one_process(name):
    overlap = {"overlap": True, "minimum_parameter_group_size": 100} if "dp" in LAYOUTS[name] else {}
    ranks = layout(**LAYOUTS[name], backend=NCCL, timeout=200 if HAS_GPU else 60, **overlap)
    trial, reference = trained(SHORT | TESTED | ranks), trained(SHORT | REFERENCE)
    assert record(trial, "perf.json").items() >= TESTED.items()
    assert_same_training(trial, reference)
    assert len(held_out_losses(trial)) == 2
    np.testing.assert_allclose(held_out_losses(trial), held_out_losses(reference), rtol=1e-4)
