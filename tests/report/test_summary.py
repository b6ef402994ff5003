import json
import statistics
from pathlib import Path

import pytest

from ortsweep.errors import UserError
from ortsweep.files import sha256_of
from ortsweep.report.page import report_despite_failures, write_report
from ortsweep.report.results import evaluations_of
from ortsweep.report.summary import summarize
from ortsweep.store import records
from ortsweep.sweep.trial import Trial
from support import project
from support.editable import contents
from support.project import crash_at, record, table
from support.sweeps import RATE, planned, results_of, swept


@pytest.fixture(autouse=True)
def data(workdir):
    project.write_data()


def summary_of(plan):
    summarize(plan)
    return table("results/summary.csv")


@pytest.mark.parametrize(
    ("metric", "direction", "sign"),
    [("test_loss", None, 1), ("accuracy", None, -1), ("samples_per_second", None, -1), ("test_loss", "max", -1)],
)
def test_the_summary_ranks_by_the_metric_and_puts_diverged_trials_last(metric, direction, sign):
    plan = swept({"sweep": {"grid": {RATE: [1e30, "1e-4", 0.5, 0.1]}, "metric": metric, "direction": direction}})
    *completed, diverged = summary_of(plan)
    assert list(diverged)[:3] == ["trial", "status", RATE]
    assert (diverged["status"], diverged[RATE], diverged["test_loss"]) == ("diverged", "1e+30", "")
    assert "at update" in diverged["reason"]
    scores = [sign * float(row[metric]) for row in completed]
    assert scores == sorted(scores)
    assert scores[0] < scores[-1]
    best = plan.trials[completed[0]["trial"]]
    assert float(completed[0]["test_loss"]) == record(best, "evaluation.json")["test_loss"]


def test_the_winner_has_the_best_mean_on_the_validation_data():
    plan = swept({"validation_data_dir": "train", "sweep": {"grid": {RATE: [0.1, 0.2, 0.3]}, "seeds": [0, 1]}})
    scores = {0.1: (1.0, 5.0), 0.2: (2.5, 2.0), 0.3: (0.5, None)}
    for trial in plan.trials.values():
        score = scores[trial.settings.lr_params.initial_lr][trial.settings.seed]
        figures = {
            "validation_loss": score,
            "test_loss": 10 - (score or 0),
            "status": "completed" if score else "diverged",
        }
        records.write(trial.folder / "evaluation.json", records.read(trial.folder / "evaluation.json") | figures)
    rows = summary_of(plan)
    assert [(row[RATE], row["seed"]) for row in rows[::2]] == [("0.2", "1"), ("0.1", "0"), ("0.3", "0")]
    assert [float(rows[1][f"validation_loss_{x}"]) for x in ("mean", "std")] == [2.25, statistics.stdev([2.5, 2])]
    assert json.loads(Path("results/best/best.json").read_text())["trial"] == rows[0]["trial"]


def test_a_mean_counts_only_the_seeds_that_completed():
    plan = swept({"sweep.seeds": [0, 1, 2]})
    path = next(iter(plan.trials.values())).folder / "evaluation.json"
    records.write(path, records.read(path) | {"status": "diverged", "test_loss": None})
    summarize(plan)
    write_report(plan)
    assert json.loads(Path("results/best/best.json").read_text())["seeds"] == 2
    assert "the mean over the 2 that completed of its 3 seeds" in Path("results/report.html").read_text()


def test_new_held_out_data_is_recorded_and_leaves_the_old_curve_behind():
    trial = project.run({"validation_data_dir": "train", "evaluation_period": 2})
    assert record(trial, "evaluation.json")["hashes"] == {
        "validation data": sha256_of(Path("train/000000.pb")),
        "test data": sha256_of(Path("test/000000.pb")),
    }
    assert [row["update"] for row in evaluations_of(trial)] == [2, 4, 6]
    trial = project.run({"validation_data_dir": "test", "evaluation_period": 2})
    assert [row["update"] for row in evaluations_of(trial)] == [6]


def test_swept_text_is_no_spreadsheet_formula():
    plan = swept({"sweep.trials": [{"model_name": name, "seed": seed} for seed, name in enumerate(["=1+1", "-2"])]})
    assert {row["model_name"] for row in summary_of(plan)} == {"'=1+1", "-2"}


def test_best_holds_the_winner_and_keeps_it_until_there_is_another():
    summarize(plan := swept({"sweep.grid": {RATE: [1e-4, 0.5]}}))
    best = results_of(plan)[0]
    assert best.swept == {RATE: "0.5"}
    for name in ("model.onnx", "config.yaml", "provenance.json"):
        assert Path("results/best", name).read_bytes() == (best.trial.folder / name).read_bytes()

    Path("results/best/notes.txt").touch()
    before = contents(Path("results/best"))
    with pytest.raises(UserError, match=r"no winner, and best/ stays as it was\. .* is diverged: the loss was nan"):
        summarize(swept({RATE: 1e30}))
    assert contents(Path("results/best")) == before


def test_a_speed_tests_winner_is_ready_for_the_real_run():
    real = {"num_updates": 500, "checkpoints_dir": "saved", "checkpoint_period": 100}
    summarize(swept(real | {"is_perf_test": True, "perf_test_updates": 4}))
    assert Trial.load("results/best/config.yaml") == project.trial_of(real)


def test_impossible_points_are_skipped_with_the_reason():
    trials = [{}, {"batch_size": 3}, {"pipeline_parallel_size": 9}]
    rows = summary_of(swept({"global_batch_size": 8, "sweep.trials": trials}))
    assert [row["status"] for row in rows] == ["completed", "skipped", "skipped"]
    assert sorted(row["reason"].split("`")[1] for row in rows[1:]) == [
        "global_batch_size: 8",
        "pipeline_parallel_size: 9",
    ]
    with pytest.raises(UserError, match="No point of the sweep is possible"):
        summarize(swept({"global_batch_size": 8, "sweep.trials": trials[1:]}))


def test_a_failed_trial_is_shown_with_its_log():
    assert not report_despite_failures(swept({RATE: 0.1}), {})
    crash_at(project.prepare({RATE: 0.2}), 2)
    assert report_despite_failures(planned({"sweep.grid": {RATE: [0.1, 0.2]}}), {})
    completed, failed = table("results/summary.csv")
    assert (completed["status"], failed["status"]) == ("completed", "failed")
    assert "in until_then" in Path(failed["log"]).read_text()


def test_a_result_from_older_data_cannot_win():
    plan = swept({RATE: 0.1})
    project.write_shards("more", **project.classes(4))
    Path("more/000000.pb").rename("train/000001.pb")
    project.prepare({RATE: 0.1})
    assert [(each.status, each.score) for each in results_of(plan)] == [("waiting", None)]
