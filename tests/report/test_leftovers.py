"""What a sweep's end removes from `plans/` and `shared_jobs/`, and what it leaves."""

import shutil
from pathlib import Path

import pytest

from ortsweep.errors import UserError
from ortsweep.jobs import leftovers
from ortsweep.jobs.attempts import next_attempt
from ortsweep.jobs.leftovers import remove_leftovers
from ortsweep.jobs.takeover import _twins
from ortsweep.slurm.sharing import SharedJob
from ortsweep.sweep.plan import Plan
from support import project
from support.sweeps import RATE, planned

RESULTS = Path("results")


@pytest.fixture(autouse=True)
def data(workdir):
    project.write_data()


def touch(name):
    (path := RESULTS / name).parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    return path


def left():
    return {str(path.relative_to(RESULTS)) for path in RESULTS.glob("[ps]*/**/*") if path.is_file()}


def test_a_long_history_leaves_the_latest_plan_and_what_is_not_ours():
    for rate in range(1, 6):
        plan = planned({RATE: rate})
        touch(f"plans/{plan.file.stem}.proposed")
        (job := SharedJob(list(plan.trials), None, 1)).save(RESULTS)
        touch(f"shared_jobs/{job.id}.done")
    touch("plans/0123456789.json")  # a damaged one
    (name,), extension = plan.trials, min(each.name for each in RESULTS.glob("trials/*"))
    kept = {"plans/summarized", "plans/unknown", f"plans/extensions/{name}/{extension}"}
    for each in [*kept, f"plans/extensions/{name}/deleted", f"plans/extensions/deleted/{name}"]:
        touch(each)
    remove_leftovers(plan, Path.cwd())
    assert left() == kept | {"plans/latest", "plans/earlier", f"plans/{plan.file.name}"}
    assert not (RESULTS / "shared_jobs").exists() and list(Plan.latest(RESULTS).trials) == [name]


def test_a_twin_is_found_after_its_plan_and_the_other_trials_of_its_data_have_gone():
    digits = {"model": project.MLP["model"], "data": {"train": "sklearn:digits"}, "num_updates": 1, "batch_size": 2}

    def with_test_data(fraction, rate):
        plan = planned({"data.test_fraction": fraction, RATE: rate}, digits)
        remove_leftovers(plan, Path.cwd())
        return next(iter(plan.trials.values()))

    twin, other, _ = with_test_data(0.2, 0.1), with_test_data(0.2, 0.2), with_test_data(0.3, 0.3)
    shutil.rmtree(other.folder)
    assert [each.name for each in _twins(with_test_data(0.4, 0.1))] == [twin.name]
    assert len(list(RESULTS.glob("plans/*.json"))) == 1
    assert other.name not in (RESULTS / "plans/earlier").read_text()


def test_the_plan_of_a_trial_that_is_training_stays():
    beside, plan = planned({RATE: 1}), planned({RATE: 2})
    with next_attempt(next(iter(beside.trials.values())).paths):
        remove_leftovers(plan, Path.cwd())
        assert beside.file.exists()
    remove_leftovers(plan, Path.cwd())
    assert not beside.file.exists()


@pytest.mark.parametrize(
    ("queue", "stays"),
    [("rule_train_x|{}", True), (None, True), ("rule_train_x|/elsewhere\n(null)|{}", False), ("", False)],
)
def test_nothing_goes_while_a_job_may_be_queued(monkeypatch, queue, stays):
    def squeue(*_):
        if queue is None:
            raise UserError("SLURM does not answer.")
        return queue.format(Path.cwd())

    monkeypatch.setattr(leftovers.commands, "squeue", squeue)
    monkeypatch.setattr(leftovers.shutil, "which", str)
    earlier, plan = planned({RATE: 1}), planned({RATE: 2})
    shared, _ = touch("shared_jobs/1.json"), touch("preflight.json")
    remove_leftovers(plan, Path.cwd())
    assert (earlier.file.exists(), shared.exists()) == (stays, stays)
