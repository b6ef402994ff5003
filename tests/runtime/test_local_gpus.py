import os
from contextlib import ExitStack

import pytest

from ortsweep.config.settings import Settings
from ortsweep.runtime.local_gpus import least_busy_gpus_first
from ortsweep.training import run
from support import project

VISIBLE = "CUDA_VISIBLE_DEVICES"
THREE_GPUS = "".join(f"GPU {number}: NVIDIA A100 (UUID: GPU-{number})\n" for number in range(3))


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Gives it an nvidia-smi that prints `listing`."""
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv(VISIBLE, "")  # so that it is put back afterwards
    monkeypatch.delenv(VISIBLE)

    def install(listing):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '{listing}'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    return install


def start(running, count=1, **settings):
    """What one more job sees. It holds its GPUs until `running` closes."""
    own = dict(os.environ)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "environ", own)  # each job is a process, with an environment of its own
        running.enter_context(least_busy_gpus_first(Settings(**settings), count))
    return own.get(VISIBLE)


def test_jobs_side_by_side_take_the_least_busy_gpus(machine):
    machine(THREE_GPUS)
    with ExitStack() as others:
        with ExitStack() as first:
            assert [start(first), start(others), start(others, 2)] == ["0,1,2", "1,0,2", "2,0,1"]
        assert [start(others), start(others)] == ["0,1,2", "1,0,2"]


@pytest.mark.parametrize(("given", "second"), [("4, 6", "6,4"), ("4,-1,6", "4,-1,6"), ("", "")])
def test_only_the_users_gpus_are_taken(machine, monkeypatch, given, second):
    machine(THREE_GPUS)
    monkeypatch.setenv(VISIBLE, given)
    with ExitStack() as running:
        assert [start(running), start(running)][1] == second


@pytest.mark.parametrize(
    ("listing", "arguments"),
    [(THREE_GPUS, {"device": "cpu"}), (THREE_GPUS, {"count": 3}), (THREE_GPUS + "  MIG 1g.5gb Device 0\n", {})],
)
def test_with_nothing_to_choose_the_order_stays(machine, listing, arguments):
    machine(listing)
    with ExitStack() as running:
        assert start(running, **arguments) is None


def test_training_sees_the_free_gpu_first(machine, workdir, monkeypatch):
    machine(THREE_GPUS)
    project.write_data()
    seen, train_rank = [], run.train_rank
    monkeypatch.setattr(run, "train_rank", lambda *given: seen.append(os.environ[VISIBLE]) or train_rank(*given))
    with ExitStack() as running:
        start(running)
        project.run()
    assert seen == ["1,0,2"]
