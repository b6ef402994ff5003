import errno
import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from ortsweep.checkpoint import format
from ortsweep.errors import UserError
from ortsweep.jobs.compile import build_artifacts
from ortsweep.jobs.train import train
from ortsweep.store import records
from support import project
from support.project import crash_at, final_weights, metrics, prepare, run, same_bits, table, updates_in

# Dropout, shuffling, accumulation, moments, running statistics and a schedule: all that a resume could lose.
STATEFUL = {
    "model": {},
    "model.factory": "ortsweep.models.cnn:cnn",
    "model.args": {"channels": [3], "dropout": 0.3},
    "training_optimizer_name": "Lamb",
    "lr_params": {"warmup_mode": "Cosine", "warmup_ratio": 0.2},
    "batch_size": 4,
    "gradient_accumulation_steps": 3,
    "num_updates": 10,
}
SAVING = STATEFUL | {"checkpoints_dir": "saved", "checkpoint_period": 3, "max_num_checkpoints": 2}


@pytest.fixture(autouse=True)
def data(workdir):
    project.write_data(shape=(1, 4, 4))


def assert_as_if_undisturbed(trial, settings=STATEFUL):
    undisturbed = run(settings | {"output_dir": "undisturbed"})
    assert same_bits(final_weights(trial), final_weights(undisturbed))
    for name in ("metrics.csv", "evaluations.csv"):
        rows = [[row | {"seconds": ""} for row in table(each.folder / name)] for each in (trial, undisturbed)]
        assert rows[0] == rows[1]


def start_training(trial, until_rows):
    program = "import sys; from ortsweep.jobs.train import *; train(Trial.load(sys.argv[1]))"
    process = subprocess.Popen([sys.executable, "-c", program, trial.folder / "config.yaml"], stderr=subprocess.PIPE)
    log = trial.folder / "metrics.csv"
    while process.poll() is None and (not log.exists() or log.read_text().count("\n") <= until_rows):
        time.sleep(0.002)
    return process


@pytest.mark.slow
def test_sigkill_twice_then_the_same_bits(caplog):
    long = STATEFUL | {"num_updates": 1500, "evaluation_period": 50}
    trial = prepare(SAVING | long | {"checkpoint_period": 7})
    for rows in (100, 400):
        process = start_training(trial, rows)
        process.kill()
        process.communicate()
        assert process.returncode == -signal.SIGKILL
    newest = max(updates_in(trial.paths.periodic_checkpoints))
    assert 390 < newest < 1500
    train(trial)
    assert f"resuming after update {newest}" in caplog.text
    assert_as_if_undisturbed(trial, long)


def test_a_signal_leaves_state_even_without_periodic_checkpoints():
    long = STATEFUL | {"num_updates": 1500}
    trial = prepare(long)
    process = start_training(trial, 20)
    process.terminate()
    assert b"stopped on SIGTERM after update" in process.communicate()[1]
    assert updates_in(trial.paths.checkpoints) == [len(metrics(trial, "loss"))]
    train(trial)
    assert updates_in(trial.paths.checkpoints) == [1500]
    assert_as_if_undisturbed(trial, long)


def test_rotation_keeps_the_newest():
    trial = run(SAVING)
    assert (updates_in(Path("saved", trial.name)), updates_in(trial.folder / "checkpoints")) == ([6, 9], [10])


def test_rotation_spares_the_best_evaluated(monkeypatch):
    losses = iter([5.0, 1.0, 2.0, 4.0, 3.0])
    monkeypatch.setattr("ortsweep.evaluation.evaluator.Evaluator.measure", lambda *_: {"test_loss": next(losses)})
    trial = prepare(SAVING | {"checkpoint_period": 2, "evaluation_period": 2})
    train(trial)
    assert updates_in(trial.paths.periodic_checkpoints) == [4, 8, 10]


def test_a_finished_trial_trains_nothing_again():
    trial = run(SAVING)
    before = {name: (trial.folder / name).read_bytes() for name in ("model.onnx", "metrics.csv", "training.json")}
    speed = project.record(trial, "perf.json")["samples_per_second"]
    for name in before:
        (trial.folder / name).unlink()
    train(trial)
    assert {name: (trial.folder / name).read_bytes() for name in before} == before
    assert project.record(trial, "perf.json")["samples_per_second"] == speed


def flip_last_byte(path):
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("name", ["rank0.safetensors", "state.json", "metrics.csv", "index.json"])
@pytest.mark.parametrize("damage", [flip_last_byte, Path.unlink, lambda path: path.write_bytes(b"")])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(caplog, name, damage):
    trial = crash_at(prepare(SAVING), 8)
    damage(trial.paths.periodic_checkpoints / "checkpoint_6" / name)
    train(trial)
    assert "checkpoint_6 is not used" in caplog.text
    assert "resuming after update 3" in caplog.text
    assert updates_in(trial.paths.periodic_checkpoints / "set_aside") == [6]
    assert_as_if_undisturbed(trial)


def test_a_failed_save_keeps_the_older_checkpoints(monkeypatch):
    trial = crash_at(prepare(SAVING | {"max_num_checkpoints": 1}), 5)

    def disk_full(tensors, path, metadata):
        path.write_bytes(b"part")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(format, "save_file", disk_full)
    with pytest.raises(UserError, match=r"checkpoint_6 could not be written: .*No space left"):
        train(trial)
    assert [path.name for path in trial.paths.periodic_checkpoints.iterdir()] == ["checkpoint_3"]


def test_what_a_killed_save_left_is_removed():
    trial = prepare(SAVING)
    (trial.paths.periodic_checkpoints / ".checkpoint_4.partial").mkdir(parents=True)
    train(trial)
    assert sorted(path.name for path in trial.paths.periodic_checkpoints.iterdir()) == ["checkpoint_6", "checkpoint_9"]


@pytest.mark.parametrize("what", ["data", "model"])
def test_checkpoints_of_other_content_are_set_aside(caplog, what):
    shutil.copy(prepare(STATEFUL).inputs.model, "mine.onnx")
    from_file = {"model": {}, "model.factory": None, "model.args": {}, "model_path": "mine.onnx"}
    trial = run(SAVING | from_file)
    if what == "data":
        shutil.copy("test/000000.pb", "train/more.pb")
    else:
        shutil.copy(prepare(STATEFUL | {"seed": 1}).inputs.model, "mine.onnx")
    build_artifacts(trial)
    train(trial)
    assert f"the {what} changed after it was written" in caplog.text
    assert "has no checkpoint to resume from, and restarts" in caplog.text
    assert updates_in(trial.paths.periodic_checkpoints / "set_aside") == [6, 9]
    assert_as_if_undisturbed(trial, STATEFUL | from_file)


def test_a_checkpoint_of_a_later_format_is_left_alone():
    trial = run(STATEFUL)
    index = trial.paths.checkpoints / "checkpoint_10/index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"format_version": 3}))
    shutil.rmtree(trial.folder / "kept")
    (trial.folder / "model.onnx").unlink()
    with pytest.raises(UserError, match="Upgrade ortsweep"):
        train(trial)
    assert index.exists()


def test_continuing_from_another_trials_checkpoint(caplog):
    first = run(SAVING)
    start = {"checkpoint_to_load_path": str(first.paths.periodic_checkpoints / "checkpoint_6"), "checkpoint_period": 1}
    second = crash_at(prepare(SAVING | start), 9)
    train(second)
    assert "resuming after update 8" in caplog.text
    assert metrics(second, "update") == [7, 8, 9, 10]
    assert same_bits(final_weights(second), final_weights(first))


def test_continuing_with_weights_frozen_and_another_optimizer(caplog):
    first = run(STATEFUL | {"training_optimizer_name": "SGD"})
    start = {"checkpoint_to_load_path": str(first.paths.checkpoints / "checkpoint_10"), "num_updates": 12}
    second = run(STATEFUL | start | {"weights_not_to_train": ["0.weight"]})
    assert (final_weights(second)["0.weight"] == final_weights(first)["0.weight"]).all()
    assert "They start at zero" in caplog.text
    assert json.loads((second.paths.checkpoints / "checkpoint_12/state.json").read_text())["applied_updates"] == 2


@pytest.mark.parametrize(
    ("change", "expected"),
    [({"num_updates": 5}, "is at update 10, past this trial's 5"), ({"model.args.channels": [4]}, "has no '0.weight'")],
)
def test_a_starting_checkpoint_that_does_not_fit(change, expected):
    start = {"checkpoint_to_load_path": str(run(STATEFUL).paths.checkpoints / "checkpoint_10")}
    with pytest.raises(UserError, match=expected):
        run(STATEFUL | start | change)


def test_the_documented_layout_of_a_checkpoint():
    folder = run(STATEFUL).paths.checkpoints / "checkpoint_10"
    index = json.loads((folder / "index.json").read_text())
    assert index["format_version"] == 2
    assert set(index["sha256"]) == {
        "rank0.safetensors",
        "state.json",
        records.METRICS,
        records.EVALUATIONS,
        records.TRUST_RATIOS,
    }
    names = format.Checkpoint(10, folder).tensors().keys()
    assert {"weights/0.weight", "weights/1.running_var", "first_moments/0.weight", "second_moments/1.bias"} <= names
