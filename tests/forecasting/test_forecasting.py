"""Forecasts of layouts. Their accuracy is a matter for benchmarks/planner.py: here, links decide by a wide margin."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml

from ortsweep.cli import main
from ortsweep.config import keys
from ortsweep.forecasting.forecast import Seating, forecast
from ortsweep.forecasting.links import Link, Network
from ortsweep.report.layouts import label_of
from ortsweep.sweep.expand import plan_sweep
from support import families, project
from support.forked import run
from support.layouts import layout
from support.project import record, table

GPT = {
    "model": {"factory": "ortsweep.models.gpt:gpt", "args": {"width": 16, "layers": 2, "heads": 2}},
    "train_data_dir": "train",
    "global_batch_size": 8,
    "num_updates": 4,
    "training_optimizer_name": "Lamb",
}
A_SECOND_FOR_A_BYTE, FREE = Link(0, 1, 1), Link(0, 1e30, 1e30)


@pytest.fixture(autouse=True)
def data(workdir):
    project.write_data(project.tokens)


@pytest.mark.parametrize("sizes", [{"dp": 2}, {"dp": 2, "zero": 2}, {"dp": 2, "zero": 3}, {"tp": 2}])
def test_the_bytes_that_are_priced_are_those_that_a_real_run_sends(sizes):
    trial = project.run(layout(**sizes) | {"batch_size": 2}, GPT)
    (found,) = forecast([trial], Network(A_SECOND_FOR_A_BYTE, FREE), lambda _: Seating(1, 2))
    assert found.seconds_communicating == pytest.approx(
        record(trial, "perf.json")["ranks"][0]["bytes_sent"] / 4, rel=0.01
    )
    (across,) = forecast([trial], Network(A_SECOND_FOR_A_BYTE, FREE), lambda _: Seating(1, 1))
    assert across.seconds_communicating < 1e-9


@pytest.mark.filterwarnings("ignore")
def test_a_model_that_takes_texts_of_any_length_is_timed_too():
    for folder in ("train", "test"):
        shutil.rmtree(folder)
    trial = project.prepare({"executor": "onnxruntime"}, families.config("llama", uneven=True))
    (found,) = forecast([trial], Network(FREE, FREE), lambda _: Seating(1, 1))
    assert found.seconds > 0


def test_a_pipeline_pays_for_its_bubble_unless_its_stages_share_a_core(monkeypatch):
    def time_stage(trial, stage, size, *_):
        return np.array([[(1 + stage) * size / 1000, 0, 0, 0], [0.001, 0, 0, 0]])

    monkeypatch.setattr("ortsweep.forecasting.forecast.time_stage", time_stage)
    trials = [project.trial_of(layout(pp=2) | {"batch_size": size}, GPT) for size in (8, 2, 1)]

    def milliseconds(seating):
        found = forecast(trials, Network(FREE, FREE), lambda _: seating)
        return {each.trial.settings.batch_size: round(1000 * each.seconds) for each in found}

    assert list(milliseconds(Seating(1, 2)).items()) == [(1, 3 + 7 * 2 + 1), (2, 6 + 3 * 4 + 1), (8, 24 + 1)]
    assert milliseconds(Seating(1, 2, shared_cores=1)) == dict.fromkeys((1, 2, 8), 26)


@pytest.mark.slow
def test_the_command_ranks_layouts_that_are_not_at_hand_and_its_advice_is_a_config(capsys, monkeypatch):
    Path("my.yaml").write_text(yaml.safe_dump(GPT | {"batch_size": 4, "global_batch_size": 4}))
    monkeypatch.setattr("ortsweep.cli.arguments.usable_cpus", lambda: 1)
    assert main(["plan", "my.yaml", "--ranks", "4", "--link", "0.001"]) == 0
    said = capsys.readouterr().out
    assert ("Impossible: " in said, "as fast as it is alone" in said, Path("results").exists()) == (True, True, False)
    advice = yaml.safe_load(said.partition("For the fastest, set:")[2])
    (trial,) = plan_sweep(GPT | advice).trials.values()
    rows = [re.split(r"  +", line) for line in said.splitlines() if re.match(r"\d+  ", line)]
    assert (trial.settings.ranks, rows[0][1:3]) == (4, [label_of(trial), str(trial.settings.batch_size)])
    assert (seconds := [float(row[3]) for row in rows]) == sorted(seconds)
    assert "DP" not in rows[0][1]  # on such a link, gradients cost more than the activations of four short samples


@pytest.mark.slow
def test_a_layout_sweep_runs_only_the_best_few(workdir):
    sweep = {"layouts": [2], "best_layouts": 2}
    config = project.MLP | {
        "train_data_dir": "rows",
        "test_data_dir": None,
        "global_batch_size": 16,
        "batch_size": None,
    }
    project.write_shards("rows", **project.classes(40))
    Path("my.yaml").write_text(yaml.safe_dump(keys.overridden(config, {"sweep": sweep})))
    assert len(run(workdir).started) == 2
    rows = table("results/summary.csv")
    assert [row["status"] for row in rows] == 2 * ["completed"] + 3 * ["skipped"]
    assert any("place 3, and `sweep.best_layouts` is 2" in row["reason"] for row in rows)
    assert run(workdir).jobs == []
