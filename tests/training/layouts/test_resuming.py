import os
import signal
import threading
import time
from types import SimpleNamespace

import pytest

from ortsweep.errors import UserError
from ortsweep.jobs.train import train
from ortsweep.parallel import RankError
from ortsweep.training.learner import Learner
from ortsweep.training.trainer import SECONDS_BETWEEN_SAVES, Trainer
from support.layouts import assert_same_training, layout, prepared, trained
from support.project import crash_at, final_weights, metrics, same_bits, updates_in

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("transformer", "executor")]

SAVING = {"checkpoints_dir": "saved", "checkpoint_period": 9, "max_num_checkpoints": 2}
COMPRESSED = {"enable_gradient_compression": True}


def halfway(settings):
    trial = prepared(settings | SAVING | {"output_dir": "saving"})
    train(trial)
    return {"checkpoint_to_load_path": str(trial.paths.periodic_checkpoints / "checkpoint_9")}


@pytest.mark.parametrize(
    ("saved", "resumed"),
    [
        (layout(dp=2, tp=2), layout(pp=2)),
        (layout(dp=2, tp=2, pp=2, zero=1), layout(dp=3, zero=2)),
        (layout(dp=3, zero=1), layout(dp=2, tp=4, zero=1)),
        (layout(pp=3), {}),
        (layout(dp=2, tp=2, zero=3), layout(dp=3, pp=2, zero=3)),
    ],
    ids=["dp2-tp2-to-pp2", "3d-to-zero2", "zero1-to-tp4", "pp3-to-one", "zero3-to-zero3"],
)
def test_any_layout_resumes_from_any_other(saved, resumed):
    trial = trained(resumed | halfway(saved))
    assert len(metrics(trial, "loss")) == 11
    assert_same_training(trial, trained({}))


def test_the_state_of_replicas_is_left_out_in_another_layout(caplog):
    trained(layout(dp=3, **COMPRESSED) | halfway(layout(dp=2, **COMPRESSED)))
    assert "belongs to another layout" in caplog.text


def at_update(number, rank, action, monkeypatch):
    compute = Learner.compute_gradients

    def disturbed(learner, update):
        if (update, learner.mesh.world.rank) == (number, rank):
            action()
        compute(learner, update)

    monkeypatch.setattr(Learner, "compute_gradients", disturbed)


@pytest.mark.parametrize(
    "settings",
    [
        layout(dp=2, tp=2, pp=2, zero=2),
        layout(dp=2, zero=1, **COMPRESSED),
        layout(dp=3, zero=3, **COMPRESSED),
        layout(dp=2, compression_method="powersgd", minimum_parameter_group_size=1, **COMPRESSED),
        layout(dp=2, auto_sync_gradients=False, sync_period=4),
    ],
    ids=["3d", "bfloat16", "zero3", "powersgd", "manual"],
)
def test_a_failed_rank_ends_the_job_and_a_rerun_gives_the_same_bits(settings, monkeypatch):
    trial = prepared(settings | SAVING | {"output_dir": "failing", "checkpoints_dir": "failing/saved"})
    with monkeypatch.context() as patch, pytest.raises(RankError, match=r"(?s)Rank 1 failed.*ZeroDivisionError"):
        at_update(12, 1, lambda: 1 / 0, patch)
        train(trial)
    assert updates_in(trial.paths.periodic_checkpoints) == [9]
    train(trial)
    assert same_bits(final_weights(trial), final_weights(trained(settings)))
    assert metrics(trial, "loss") == metrics(trained(settings), "loss")


def test_on_a_signal_all_ranks_stop_at_one_update(monkeypatch):
    settings = layout(dp=2, pp=2, zero=1)
    trial = prepared(settings | {"output_dir": "signalled"})
    with monkeypatch.context() as patch, pytest.raises(UserError, match="stopped on SIGUSR1"):
        at_update(3, 2, lambda: os.kill(os.getpid(), signal.SIGUSR1), patch)
        train(trial)
    assert updates_in(trial.paths.checkpoints) == [len(metrics(trial, "loss"))]
    train(trial)
    assert same_bits(final_weights(trial), final_weights(trained(settings)))


@pytest.mark.parametrize("settings", [{}, layout(dp=2, pp=2, zero=1)], ids=["alone", "dp2-pp2"])
def test_a_crash_loses_only_the_time_since_the_last_save_with_no_setting_for_that(monkeypatch, settings):
    step, seconds = Trainer._step, {}

    def slow_step(trainer, update, *others, **named):
        if trainer.world.rank == trainer.world.size - 1:  # whose clock alone says that it is time
            seconds[threading.get_ident()] = update * SECONDS_BETWEEN_SAVES / 3.5
        return step(trainer, update, *others, **named)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_step", slow_step)
        clock = SimpleNamespace(monotonic=lambda: seconds.get(threading.get_ident(), 0), perf_counter=time.perf_counter)
        patch.setattr("ortsweep.training.trainer.time", clock)
        trial = crash_at(prepared(settings | {"output_dir": "crashing"}), 8)
    assert updates_in(trial.paths.checkpoints) == [5]
    train(trial)
    assert same_bits(final_weights(trial), final_weights(trained(settings)))
