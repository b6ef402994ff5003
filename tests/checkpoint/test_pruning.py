import shutil
from pathlib import Path

import pytest

from ortsweep.jobs.prune import prune
from support import project
from support.project import record, run, updates_in

SAVING = {"checkpoints_dir": "saved", "checkpoint_period": 1, "max_num_checkpoints": 9, "evaluation_period": 1}
LOSSES = [0.9, 0.2, 0.3, 0.8, 0.7, 0.6]
ACCURACIES = [0.1, 0.2, 0.3, 0.9, 0.4, 0.5]


@pytest.fixture(autouse=True)
def scripted_evaluations(workdir, monkeypatch):
    project.write_data()
    figures = iter([{"test_loss": a, "accuracy": b} for a, b in zip([*LOSSES, 0.6], [*ACCURACIES, 0.5], strict=True)])
    monkeypatch.setattr("ortsweep.evaluation.evaluator.Evaluator.measure", lambda *_: next(figures))


def size_of(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({}, [1, 2, 3, 4, 5, 6]),
        ({"retention.keep_last": 1}, [2, 6]),
        ({"retention": {"keep_last": 2, "keep_best": 2}}, [2, 3, 5, 6]),
        ({"retention.keep_last": 1, "sweep.metric": "accuracy"}, [4, 6]),
    ],
)
def test_the_newest_and_the_best_stay_and_the_rest_is_recorded(settings, kept):
    trial = run(SAVING | settings)
    before = size_of("saved")
    prune(trial)
    assert (updates_in(trial.paths.periodic_checkpoints), updates_in(trial.paths.checkpoints)) == (kept, [6])
    pruning = record(trial, "pruning.json")
    gone = [f"saved/{trial.name}/checkpoint_{update}" for update in range(6, 0, -1) if update not in kept]
    assert [each["path"] for each in pruning["removed"]] == gone
    assert pruning["bytes_freed"] == before - size_of("saved")


def test_the_only_checkpoint_stays():
    trial = run({"retention.keep_last": 1})
    prune(trial)
    assert updates_in(trial.paths.checkpoints) == [6]


def test_a_damaged_checkpoint_does_not_count_as_kept():
    trial = run(SAVING | {"retention.keep_last": 1})
    for parent in (trial.paths.checkpoints, trial.paths.periodic_checkpoints):
        (parent / "checkpoint_6/rank0.safetensors").write_bytes(b"")
    prune(trial)
    assert updates_in(trial.paths.periodic_checkpoints) == [2, 5, 6]


def test_files_of_others_stay():
    trial = run(SAVING | {"retention.keep_last": 1})
    parent = trial.paths.periodic_checkpoints
    shutil.copytree(parent / "checkpoint_3", parent / "checkpoint_3.backup")
    (parent / "checkpoint_0").symlink_to("checkpoint_3.backup")
    (parent / "checkpoint_99").mkdir()
    foreign = [parent / name for name in ("notes.txt", "checkpoint_1/notes.txt", "checkpoint_99/index.json")]
    for path in foreign:
        path.write_text("{}")
    backup = size_of(parent / "checkpoint_3.backup")
    prune(trial)
    assert [path.read_text() for path in foreign] == ["{}"] * 3
    assert size_of(parent / "checkpoint_3.backup") == backup
    assert [path.name for path in (parent / "checkpoint_1").iterdir()] == ["notes.txt"]


def test_a_removal_that_was_killed_after_its_last_file_is_ended():
    trial = run(SAVING | {"retention.keep_last": 1})
    for path in (trial.paths.periodic_checkpoints / "checkpoint_4").iterdir():
        path.unlink()
    prune(trial)
    assert updates_in(trial.paths.periodic_checkpoints) == [2, 6]
