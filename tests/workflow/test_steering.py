"""A sweep that changes while it runs: by a second run, and by asynchronous halving."""

import json
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import yaml

from ortsweep.jobs.train import train
from ortsweep.store.attempts import attempts_of
from ortsweep.sweep.expand import plan_sweep
from support import project
from support.project import final_weights, same_bits, table
from support.sweeps import RATE
from support.workflow import ROOT, SNAKEMAKE, jobs

pytestmark = pytest.mark.slow
COMMAND = [SNAKEMAKE, "-s", ROOT / "Snakefile", "--configfile", "my.yaml"]
# While a trial has a file `slow`, each of its updates takes long, without taking the processor.
SLOWING = """
import os, sys, time
def slow_down(event, arguments):
    if event == "open" and str(arguments[0]).endswith("metrics.csv") and arguments[2] & os.O_APPEND:
        time.sleep(0.2 * os.path.exists(os.path.dirname(arguments[0]) + "/slow"))
if "ortsweep.jobs.workers.nursery" in sys.orig_argv:
    sys.addaudithook(slow_down)
"""


@pytest.fixture(autouse=True)
def data(workdir, monkeypatch):
    project.write_data()
    Path("sitecustomize.py").write_text(SLOWING)
    monkeypatch.setenv("PYTHONPATH", str(workdir))


def configured(rates, settings=None, **sweep):
    config = project.MLP | {"num_updates": 1000, "sweep": {"grid": {RATE: rates}, **sweep}} | (settings or {})
    Path("my.yaml").write_text(yaml.safe_dump(config))
    return list(plan_sweep(config).trials.values())


def slow(*trials):
    for trial in trials:
        trial.folder.mkdir(parents=True, exist_ok=True)
        (trial.folder / "slow").touch()


@contextmanager
def sweeping(cores):
    """Yields a function that waits for something. At the end, no trial is slow any more."""

    def wait_for(condition):
        deadline = time.monotonic() + 180
        while not condition():
            assert running.poll() is None and time.monotonic() < deadline, Path("first.log").read_text()
            time.sleep(0.05)

    with (
        Path("first.log").open("w") as log,
        subprocess.Popen([*COMMAND, f"-c{cores}"], stdout=log, stderr=log) as running,
    ):
        try:
            yield wait_for
        finally:
            for mark in Path().glob("results/trials/*/slow"):
                mark.unlink()
    assert running.returncode == 0, Path("first.log").read_text()


def again(*arguments, status=0):
    done = subprocess.run([*COMMAND, "-c2", *arguments], capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def outcomes(trial):
    return [each.outcome for each in attempts_of(trial.paths)]


def has_begun(trial):
    return (trial.folder / "metrics.csv").exists()


def statuses():
    return {row["trial"]: row["status"] for row in table("results/summary.csv")}


def test_a_second_run_adds_and_removes_trials_and_disturbs_no_other():
    staying, leaving, returning, added = configured([0.1, 0.2, 0.3, 0.4])
    project.build(staying)
    slow(*configured([0.1, 0.2, 0.3]))
    with sweeping(cores=3) as wait_for:
        wait_for(lambda: all(map(has_begun, (staying, leaving, returning))))
        assert "is running already" in again(status=1)
        configured([0.1], {"batch_size": 4})
        assert "also changes `batch_size`" in again(status=1)

        configured([0.1, 0.2, 0.4])
        said = again("--config", f"sweep={{skip: [{leaving.name}]}}")
        assert f"Added: {added.name}. Removed: {leaving.name}, {returning.name}." in said
        wait_for(lambda: (added.folder / "pruning.json").exists())
        wait_for(lambda: outcomes(leaving) == outcomes(returning) == ["stopped"])
        configured([0.1, 0.3, 0.4])
        assert f"Added: {returning.name}." in again()
        wait_for(lambda: len(outcomes(returning)) == 2)

    assert statuses() == {each.name: "completed" for each in (staying, returning, added)}
    assert (outcomes(staying), outcomes(returning)) == (["finished"], ["stopped", "finished"])
    assert not leaving.paths.weights.exists() and any(leaving.paths.checkpoints.iterdir())
    assert jobs(again()) == []
    alone = project.run({RATE: 0.3, "num_updates": 1000, "output_dir": "alone"})
    assert same_bits(final_weights(returning), final_weights(alone))


def test_the_best_so_far_goes_on_ahead_and_neither_an_edit_nor_a_rerun_takes_that_back():
    halving = {"stops": [0.5], "keep": 0.5, "asynchronous": True}
    poor, fair, best, better = configured([0.0001, 0.001, 0.1, 0.03], halving=halving)
    project.build(poor)
    slow(best)
    configured([0.0001, 0.001, 0.1], halving=halving)
    with sweeping(cores=2) as wait_for:
        wait_for(lambda: (fair.folder / "evaluation.json").exists())
        assert not best.paths.stop_record(0.5).exists()
        configured([0.0001, 0.001, 0.1, 0.03], halving=halving)
        assert f"Added: {better.name}." in again()
        wait_for(lambda: better.paths.stop_record(0.5).exists())

    assert statuses() == {poor.name: "stopped"} | {each.name: "completed" for each in (fair, best, better)}
    (decision,) = Path().glob("results/search/*/0.5.json")
    assert list(json.loads(decided := decision.read_text())["promoted"]) == [best.name, better.name, fair.name]
    assert len({attempt.process[0] for each in (poor, fair, best, better) for attempt in attempts_of(each.paths)}) == 2
    decision.unlink()
    assert "train" not in " ".join(jobs(again())) and decision.read_text() == decided


def test_removing_a_promoted_trial_of_tpe_promotes_another():
    sweep = {"halving": {"stops": [0.5], "keep": 0.5}, "grid": {}}
    sweep["sample"] = {"method": "tpe", "count": 4, "space": {RATE: {"log_uniform": [1e-4, 1e-1]}}}
    trials = sorted(configured([], **sweep), key=lambda trial: -trial.settings.lr_params.initial_lr)
    project.build(trials[0])
    for trial in trials:
        trial.freeze()
        train(trial, stop=0.5)
    slow(*trials[:2])
    with sweeping(cores=2) as wait_for:
        wait_for(lambda: len(outcomes(trials[0])) == len(outcomes(trials[1])) == 2)
        configured([], **sweep, skip=[trials[0].name])
        again()
        wait_for(lambda: (trials[2].folder / "evaluation.json").exists())
    assert [statuses()[each.name] for each in trials] == ["skipped", "completed", "completed", "stopped"]
    assert jobs(again()) == []


def test_workers_keep_to_the_memory_and_save_and_end_when_snakemake_is_killed():
    *short, endless = configured([0.1], grid={"num_updates": [*range(1, 9), 10**7]})
    configured([0.1], grid={"num_updates": [*range(1, 9)]})
    project.build(endless)
    again("-c3", "--resources", "predicted_mb=400")
    assert len({attempts_of(trial.paths)[0].process[0] for trial in short}) == 1

    configured([0.1], grid={"num_updates": [10**7]})
    with subprocess.Popen([*COMMAND, "-c1"], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as running:
        while not has_begun(endless):
            assert running.poll() is None
            time.sleep(0.05)
        others = psutil.Process(running.pid).children(recursive=True)
        running.kill()
        try:
            running.communicate(timeout=60)  # until nobody has its stderr any more
        finally:
            for each in filter(psutil.Process.is_running, others):
                each.kill()
    assert outcomes(endless) == ["stopped"] and any(endless.paths.checkpoints.iterdir())
