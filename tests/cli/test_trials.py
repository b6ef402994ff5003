"""`ortsweep status`, `reproduce`, `extend` and `init`."""

import functools
import shutil
import statistics
import subprocess
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest

from ortsweep.cli import main
from ortsweep.cli.extend import extension_of
from ortsweep.files import sha256_of
from ortsweep.jobs.evaluate import evaluate
from ortsweep.jobs.train import train
from ortsweep.store import records
from ortsweep.store.running import running_in
from ortsweep.sweep.trial import Trial
from ortsweep.training.learner import Learner
from support import project
from support.project import final_weights, metrics, record, run, same_bits
from support.sweeps import RATE, planned, swept

STATEFUL = {"training_optimizer_name": "Lamb", "model.args.dropout": 0.2}


@pytest.fixture
def ortsweep(workdir, capsys):
    project.write_data()

    def call(*arguments):
        capsys.readouterr()
        return main(list(map(str, arguments))), "".join(capsys.readouterr())

    return call


def test_provenance(ortsweep):
    found = record(trial := run(), "provenance.json")
    assert Trial.from_config(found["config"]) == trial
    assert (found["hashes"]["data"], found["slurm_jobs"]) == (sha256_of(Path("train/000000.pb")), [])
    assert found["packages"]["torch"].startswith("2.13.0")
    assert all(found["hardware"][key] for key in ("processor", "threads", "system"))
    assert found["code"]["project"] is None
    train(trial, threads=2)
    assert (record(trial, "provenance.json"), record(trial, "perf.json")["threads"]) == (found, 1)


def test_reproduce_from_another_directory_and_after_the_data_changed(ortsweep, workdir, monkeypatch):
    trial = run(STATEFUL | {"checkpoints_dir": "saved", "checkpoint_period": 2})
    monkeypatch.chdir("test")
    before = sorted(workdir.rglob("*"))
    assert ortsweep("reproduce", workdir / trial.folder)[0] == 0
    assert sorted(workdir.rglob("*")) == before

    shutil.copy("000000.pb", "../train/000001.pb")
    old = records.read(path := workdir / trial.folder / "provenance.json")
    records.write(path, old | {"packages": old["packages"] | {"numpy": "1.0"}})
    status, said = ortsweep("reproduce", workdir / trial.folder, "--output-dir", "again")
    assert (status, "differ, by " in said, Path("again/trials", trial.name, "model.onnx").exists()) == (1, True, True)
    assert [line.split(":")[0].strip() for line in said.splitlines()[-2:]] == ["hashes.data", "packages.numpy"]
    assert "is not empty" in ortsweep("reproduce", workdir / trial.folder, "--output-dir", "again")[1]


def test_an_extension_at_a_constant_rate_is_the_longer_run(ortsweep):
    parent = run(STATEFUL)
    status, said = ortsweep("extend", parent.folder, "--updates", 4, "--", "--cores", "1")
    assert (status, "Its results are in" in said, "no effect" in said) == (0, True, False)
    child = extension_of(parent, 4, {})
    assert same_bits(final_weights(child), final_weights(run(STATEFUL | {"num_updates": 10})))
    assert record(child, "evaluation.json")["update"] == 10
    losses = [f"{record(each, 'evaluation.json')['test_loss']:.4g}" for each in (parent, child)]
    assert ["test_loss", *losses] in map(str.split, said.splitlines())
    assert not Path("results/summary.csv").exists()


def test_an_extension_has_a_schedule_of_its_own(ortsweep):
    parent = run(STATEFUL | {"lr_params.warmup_mode": "Cosine", "num_updates": None, "num_epochs": 1})
    train(child := extension_of(parent, 4, {"lr_params.warmup_mode": "Linear", RATE: "0.4"}))
    assert (metrics(child, "update"), metrics(child, "learning_rate")) == (
        [6, 7, 8, 9],
        pytest.approx([0.3, 0.2, 0.1, 0]),
    )


def test_an_extension_says_when_it_ran_out_of_patience(ortsweep, monkeypatch):
    impatient = {"early_stopping": {"patience": 1, "min_delta": 10}, "evaluation_period": 1}
    parent = run(impatient | {"validation_data_dir": "test"})
    monkeypatch.setattr("subprocess.Popen", functools.partial(with_snakemake_replaced, subprocess.Popen))
    assert "Its results" not in ortsweep("extend", parent.folder, "--updates", 9)[1]  # as after a dry run
    for changes in ({}, {"early_stopping.patience": 0}):
        train(child := extension_of(parent, 9, changes))
        evaluate(child)
    assert "it stopped early, after update 4. --patience 0" in ortsweep("extend", parent.folder, "--updates", 9)[1]
    said = ortsweep("extend", parent.folder, "--updates", 9, "--patience", 0)[1]
    assert (f"trials/{child.name}" in said, "stopped early" in said, len(metrics(child, "loss"))) == (True, False, 9)


def with_snakemake_replaced(start, command, **options):
    return start(["true"] if "snakemake" in command else command, **options)


def test_what_cannot_be_extended(ortsweep):
    assert "has no config.yaml" in ortsweep("extend", "train", "--updates", 1)[1]
    assert "has not finished" in ortsweep("extend", project.prepare().folder, "--updates", 1)[1]
    assert "diverged" in ortsweep("extend", run({RATE: 1e30}).folder, "--updates", 1)[1]
    assert "Did you mean 'Cosine'" in ortsweep("extend", run().folder, "--updates", 1, "--warmup-mode", "cosin")[1]
    shutil.rmtree(run().paths.checkpoints)
    assert "`retention.keep_trials`" in ortsweep("extend", project.trial_of().folder, "--updates", 1)[1]


def test_status_of_a_running_sweep(ortsweep, monkeypatch):
    assert "No sweep has run in results" in ortsweep("status")[1]
    epochs = {"num_updates": None, "num_epochs": 2}
    swept(epochs | {RATE: 0.1})
    epochs |= {"evaluation_period": 2, "sweep.grid": {RATE: [0.1, 0.2, 0.3, 0.4]}}
    _, running, failed, _ = planned(epochs).trials.values()
    project.crash_at(failed, 2)
    seen, apply = [], Learner.apply_gradients
    monkeypatch.setattr(Learner, "apply_gradients", lambda *given: seen.append(ortsweep("status")[1]) or apply(*given))
    train(running)
    heading, first, *others, counts = seen[3].splitlines()
    left = timedelta(seconds=round(7 * statistics.median(metrics(running, "seconds")[:3])))
    latest = float(project.table(running.folder / "evaluations.csv")[0]["test_loss"])
    assert heading.split() == ["trial", "state", "updates", "test_loss", "time", "left", "initial_lr"]
    assert first.split() == [running.name, "running", "3/10", f"{latest:.4g}", str(left), "0.2"]
    assert sorted(line.split()[1] for line in others) == ["completed", "failed", "waiting"]
    assert counts.startswith("1 running, 1 completed")


def test_status_lists_extensions_and_follows_a_run_to_its_end(ortsweep, monkeypatch):
    (parent,) = swept({RATE: 0.1}).trials.values()
    (child := extension_of(parent, 2, {})).freeze()
    _, late = planned({"sweep.grid": {RATE: [0.1, 0.2]}}).trials.values()
    assert f"{late.name}: completed" not in ortsweep("status", "--follow")[1]  # no run is there to wait for
    (snakemake := ExitStack()).enter_context(running_in(Path("results")))
    monkeypatch.setattr(
        "ortsweep.cli.status.time", SimpleNamespace(sleep=lambda _: (run({RATE: 0.2}), snakemake.close()))
    )
    status, said = ortsweep("status", "--follow")
    assert (status, "1 done, 0 running, 1 waiting" in said, f"{late.name}: completed" in said) == (0, True, True)
    (row,) = (line for line in said.splitlines() if line.startswith(child.name))
    assert row.split()[1:] == ["waiting", "0.1", "it", "extends", parent.name]


def test_init_overwrites_nothing(ortsweep):
    Path("config.yaml").write_text("mine")
    assert ortsweep("init", ".") == (1, "ERROR: . has config.yaml already. Name another folder, or move those away.\n")
    assert (Path("config.yaml").read_text(), Path("Snakefile").exists()) == ("mine", False)
