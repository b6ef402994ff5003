import json
import re
from pathlib import Path

import pytest

from ortsweep.reporting.report import write_report
from ortsweep.reporting.results import read_results
from ortsweep.reporting.summary import write_best, write_summary
from support import project
from support.project import record, run, table

RATE = "lr_params.initial_lr"


@pytest.fixture(autouse=True)
def data(workdir):
    project.write_data()


def results_of(rates, settings=None, swept=(RATE,)):
    return read_results([run({RATE: rate} | (settings or {})) for rate in rates], swept)


@pytest.mark.parametrize(("metric", "sign"), [("test_loss", 1), ("accuracy", -1), ("samples_per_second", -1)])
def test_the_summary_ranks_by_the_metric_and_puts_diverged_trials_last(metric, sign):
    results = results_of([1e30, "1e-4", 0.5, 0.1], {"sweep.metric": metric})
    write_summary(results, Path("summary.csv"))
    *completed, diverged = table("summary.csv")
    assert list(diverged)[:3] == ["trial", "status", RATE]
    assert (diverged["status"], diverged[RATE], diverged["test_loss"]) == ("diverged", "1e+30", "")
    assert "at update" in diverged["reason"]
    scores = [sign * float(row[metric]) for row in completed]
    assert scores == sorted(scores)
    assert scores[0] < scores[-1]
    assert float(completed[0]["test_loss"]) == record(results[0].trial, "evaluation.json")["test_loss"]


def test_swept_text_is_no_spreadsheet_formula():
    trials = [run({"model_name": name, "seed": seed}) for seed, name in enumerate(["=1+1", "-2"])]
    write_summary(read_results(trials, ["model_name"]), Path("summary.csv"))
    assert {row["model_name"] for row in table("summary.csv")} == {"'=1+1", "-2"}


def test_best_holds_the_winner_and_never_a_stale_one():
    results = results_of([1e-4, 0.5])
    write_best(results, Path("best/best.json"))
    assert results[0].swept == {RATE: "0.5"}
    for name in ("model.onnx", "config.yaml"):
        assert Path("best", name).read_bytes() == (results[0].trial.folder / name).read_bytes()

    Path("best/notes.txt").touch()
    write_best(results_of([1e30]), Path("best/best.json"))
    assert sorted(path.name for path in Path("best").iterdir()) == ["best.json", "notes.txt"]
    assert json.loads(Path("best/best.json").read_text())["trial"] is None


def test_the_report_holds_the_curves_and_the_leaderboard_and_loads_nothing():
    results = results_of([0.5, 1e30], {"model_name": "<b>mine</b>", "evaluation_period": 3})
    write_report(results, Path("report.html"))
    page = Path("report.html").read_text()
    markup = re.sub(r"<script>.*?</script>", "", page, flags=re.DOTALL)
    assert "<h1>&lt;b&gt;mine&lt;/b&gt;</h1>" in markup
    assert markup.index(results[0].trial.name) < markup.index(results[1].trial.name) < markup.index("diverged: the")
    assert "http" not in markup

    training, testing, _ = json.loads(re.search(r"(\[\{.*\}\])\.forEach\(\(chart", page.rpartition("<script>")[2])[1])
    for chart, expected in [(training, project.metrics(results[0].trial, "loss")), (testing, [None, None])]:
        (points,) = chart["datasets"].values()
        drawn = [point["value"] for point in points if point["trial"] == results[0].trial.name]
        assert len(drawn) == len(expected)
        assert drawn[-1] == pytest.approx(expected[-1] or results[0].figures["test_loss"], rel=1e-4)


def test_a_report_without_a_winner():
    write_report(results_of([1e30]), Path("report.html"))
    assert "No trial completed." in Path("report.html").read_text()
