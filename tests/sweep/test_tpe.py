"""The search by TPE: in this process, and through the workflow."""

import math
import shutil
import signal
import statistics
from pathlib import Path

import pytest
import yaml

from ortsweep.config import keys
from ortsweep.errors import UserError
from ortsweep.sweep.expand import plan_sweep
from ortsweep.sweep.plan import Plan
from ortsweep.sweep.study import Study
from ortsweep.sweep.tpe import next_round
from support import project
from support.editable import Project
from support.forked import Interrupt, run
from support.project import table
from support.sweeps import RATE, planned, results_of, swept

SPACE = {RATE: {"log_uniform": [1e-4, 10]}, "optimizer.momentum": {"choice": [0.9, 0.5]}}


@pytest.fixture(autouse=True)
def data(workdir):
    project.write_data()


def search(count, **others):
    return {"sweep": {"sample": {"method": "tpe", "count": count, "space": SPACE}} | others}


def draws_after(rounds, badness_of, space, seed):
    study = Study("", space, seed, 0, 4, [dict.fromkeys(space, each) for each in (0.1, 0.4, 0.6, 0.9)])
    for _ in range(rounds):
        study.draws.extend(next_round(study, list(map(badness_of, study.draws))))
    return study.draws


def test_proposals_close_in_on_the_best_and_turn_away_from_divergence():
    def badness_of(draw):
        return math.inf if draw["x"] > 0.5 else abs(draw["x"] - 0.25)

    late = [x["x"] for seed in range(3) for x in draws_after(6, badness_of, {"x": ("uniform", [0, 1])}, seed)[-8:]]
    assert statistics.median(abs(x - 0.25) for x in late) < 0.25 / 2  # half of what blind draws have
    assert sum(x > 0.5 for x in late) < len(late) / 4


def test_a_raised_count_and_a_rerun_repeat_the_proposals():
    fresh = swept(search(11) | {"output_dir": "fresh"})
    short = swept(search(6))
    assert list(short.trials) == list(fresh.trials)[:6]
    assert (len((raised := planned(search(11))).trials), raised.points_to_come) == (8, 3)
    assert list(swept(search(11)).trials) == list(fresh.trials)
    stored = planned(search(11) | {"output_dir": "fresh", "log_dir": "elsewhere"})
    assert (list(stored.trials), stored.points_to_come) == (list(fresh.trials), 0)
    assert planned(search(11) | {"num_updates": 7}).points_to_come == 7


@pytest.mark.parametrize("halving", [{}, {"halving": {"stops": [0.5], "keep": 0.3}}])
def test_new_data_gives_the_points_and_the_winner_of_a_fresh_search(halving):
    settings = search(8, **halving)
    former = list(swept(settings).trials)
    shutil.rmtree("test")
    project.write_shards("test", **(new := project.classes(21)) | {"labels": (new["labels"] + 1) % 3})
    assert planned(settings).points_to_come == 4
    ours, fresh = (swept(settings | {"output_dir": folder}) for folder in ("results", "fresh"))
    assert list(ours.trials) == list(fresh.trials) != former
    if not halving:  # under which the former winner counts too
        assert [(x.name, x.score) for x in results_of(ours)] == [(x.name, x.score) for x in results_of(fresh)]


def test_each_point_of_a_grid_has_its_own_search_over_all_seeds():
    settings = search(8, grid={"shuffle_data": [True, False]}, seeds=[0, 1], halving={"stops": [0.5], "keep": 0.1})
    plan = swept(settings)
    assert [[len(names) for names in study.trials] for study in plan.studies] == 2 * [8 * [2]]
    assert [each.status for each in results_of(plan)].count("completed") == 4
    wider = planned(keys.overridden(settings, {"sweep.seeds": [0, 1, 2]}))
    assert (wider.points_to_come, len(set(plan.trials) & set(wider.trials))) == (
        8,
        16,
    )  # a third seed changes the means


def test_a_pinned_key_leaves_the_space():
    plan = plan_sweep(keys.overridden(project.MLP, search(8) | {RATE: 0.3}), {"lr_params": {"initial_lr": 0.3}})
    assert (list(plan.studies[0].space), {x.settings.lr_params.initial_lr for x in plan.trials.values()}) == (
        ["optimizer.momentum"],
        {0.3},
    )


@pytest.mark.parametrize(
    ("sweep", "expected"),
    [
        ({"sample": {"count": 8, "space": SPACE, "round_size": 2}}, "no effect without `sweep.sample.method: tpe`"),
        ({"sample": {"method": "tpe"}}, "needs a `space`"),
        ({"best_layouts": 2}, "no effect without `sweep.layouts`"),
    ],
)
def test_mistakes(sweep, expected):
    with pytest.raises(UserError, match=expected):
        planned({"sweep": sweep})


@pytest.mark.slow
@pytest.mark.parametrize("halving", [{}, {"halving": {"stops": [0.5], "keep": 0.3}}])
def test_the_workflow_goes_on_without_a_trial_that_fails_twice_and_tries_it_again(workdir, halving):
    config = keys.overridden(project.MLP, search(6, **halving) | {"sweep.sample.round_size": 2})
    Path("my.yaml").write_text(yaml.safe_dump(config))
    broken = next(iter(planned({}, config).trials.values()))
    broken.paths.checkpoints.write_text("in the way of a folder")
    first = run(workdir, "--keep-going", succeeds=False)
    assert ("propose" in first.jobs, "Run it again" in first.output) == (False, True)

    second = run(workdir)
    assert second.jobs.count("propose") == 1
    rows = {row["trial"]: row for row in table("results/summary.csv")}
    assert (len(rows), [name for name, row in rows.items() if row["status"] == "failed"]) == (6, [broken.name])
    assert "checkpoints" in rows[broken.name]["reason"]

    broken.paths.checkpoints.unlink()
    assert broken.name in (third := run(workdir)).started
    fresh = swept({"output_dir": "fresh"}, config)
    assert {row["trial"] for row in table("results/summary.csv") if row["status"] != "failed"} == fresh.trials.keys()
    assert third.jobs.count("propose") == 1
    assert run(workdir).jobs == []

    Path("my.yaml").write_text(yaml.safe_dump(keys.overridden(config, {"sweep.sample.count": 7})))
    assert run(workdir).jobs.count("propose") == 1
    assert len(table("results/summary.csv")) == len(Plan.latest(Path("results")).trials) == 7


@pytest.mark.slow
def test_a_killed_job_of_a_later_round_is_repeated_in_the_run_that_confirms_that_round(workdir):
    results = Project(workdir / "ours", "shards", "onnx", proposes=True).write().results
    run(results.parent)
    first, *_, last = Plan.latest(results).trials
    at_its_end = Interrupt("prune", 1000, signal.SIGKILL)
    run(results.parent, "--force", "--", f"results/trials/{last}/pruning.json", interrupt=at_its_end, succeeds=False)
    run(results.parent, "--unlock")
    (results / "receipts/trials" / first / "evaluate.json").unlink()
    assert (run(results.parent).jobs.count("prune"), run(results.parent).jobs) == (2, [])
    frozen = (plan := Plan.latest(results).file).read_bytes()  # as the last round left it
    assert (run(results.parent, "--forcerun", "report").jobs, plan.read_bytes()) == (["report"], frozen)
