"""After any edit, one run gives what a fresh run gives. Without one, nothing trains."""

import compileall
import json
import os
import shutil

import numpy as np
import pytest
import yaml

from ortsweep.cli import main
from support.forked import Interrupt, run
from support.project import table
from support.sweeps import RATE

pytestmark = pytest.mark.slow


def test_an_edit_that_a_partial_run_converted(ran, fresh):
    (project := ran()).edit("train")
    assert run(project.folder, "--", "shards").jobs == ["convert", "shards"]
    run(project.folder)
    assert project.outcome() == fresh(("train",)).outcome() != fresh().outcome()


def test_an_edit_that_another_seed_has_seen(ran, fresh):
    (project := ran()).edit("train")
    run(project.folder, "--config", "seed=1")
    project.seeds = (0, 1)
    assert run(project.write().folder).trained == {row["trial"] for row in fresh().summary()}
    assert project.outcome() == fresh(("train",), seeds=(0, 1)).outcome()


def test_new_test_data_and_an_interrupt_after_its_conversion(ran, fresh):
    (project := ran()).edit("test")
    run(project.folder, interrupt=Interrupt("export"), succeeds=False)
    assert not run(project.folder).trained
    assert project.outcome() == fresh(("test",)).outcome() != fresh().outcome()


@pytest.mark.parametrize(
    ("options", "what", "seconds_later"),
    [
        ({}, "train", -1000),
        ({}, "module", 0),
        ({}, "weights", 0),
        ({"data": "images"}, "train", 0),
        ({"data": "shards", "model": "onnx"}, "train", -1000),
        ({"data": "shards", "model": "onnx"}, "weights", None),
    ],
    ids=["an older table", "an imported module", "a weights file", "images", "older shards", "external data"],
)
def test_an_edit_that_no_time_shows(ran, fresh, options, what, seconds_later):
    project = ran(**options)
    run(project.folder)  # so that the copy's hashes are remembered
    compileall.compile_dir(project.folder, maxlevels=0, quiet=1)  # as when the user has run the modules
    project.edit(what, seconds_later=seconds_later)
    run(project.folder)
    assert project.outcome() == fresh((what,), **options).outcome() != fresh(**options).outcome()


@pytest.mark.parametrize("version", [1, 2])
def test_new_data_decides_every_stop_anew(ran, tmp_path, version):
    project = ran(halves=True, stops=(0.25, 0.5), rates=(0.01, 0.1, 0.5, 2.0))
    for record in project.results.glob("trials/*/stops/0.25.json"):
        shutil.copy(record, record.with_stem("0.25 copy"))
    project.edit("train", version)
    shutil.rmtree((anew := project.copy(tmp_path / "anew")).results)
    run(project.folder)
    run(anew.folder)
    assert project.outcome() == anew.outcome()


def test_labels_in_other_units_are_scored_again_at_a_stop(tmp_path):
    def errors_with(factor):
        x = np.random.default_rng(0).random((40, 2)).round(2)
        rows = "".join(f"{a},{b},{(round(100 * (a + b)) + 0.5) * factor}\n" for a, b in x)
        (tmp_path / "train.csv").write_text("a,b,y\n" + rows)
        run(tmp_path)
        return [float(row["rmse"]) / factor for row in table(tmp_path / "results/summary.csv")]

    config = {"model": {"factory": "ortsweep.models.mlp:mlp"}, "loss": "mse", "batch_size": 4, "num_updates": 4}
    config["data"] = {"train": "train.csv", "standardize_labels": True}
    config["sweep"] = {"grid": {RATE: [0.01, 0.1]}, "halving": {"stops": [0.5], "keep": 0.5}}
    (tmp_path / "my.yaml").write_text(yaml.safe_dump(config))
    assert errors_with(1) == pytest.approx(errors_with(1024))


def swap(one, other):
    one.rename(aside := one.with_name("aside"))
    other.rename(one)
    aside.rename(other)


def add_unseen(folder):
    before = (folder / "u").stat()
    shutil.copy2(folder / "v/1.bmp", folder / "u/new.bmp")
    os.utime(folder / "u", ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    ("data", "change"),
    [
        ("table", lambda folder: swap(folder / "train.csv", folder / "test.csv")),
        ("images", lambda folder: swap(folder / "train/u", folder / "train/v")),
        ("images", lambda folder: shutil.copyfile(folder / "train/v/1.bmp", folder / "train/u/0.bmp")),
        ("images", lambda folder: add_unseen(folder / "train")),
    ],
    ids=["swapped files", "swapped classes", "an overwritten image", "an image in a folder that is set back"],
)
def test_a_change_among_the_files(ran, tmp_path, data, change):
    project = ran(data=data)
    run(project.folder)
    change(project.folder)
    shutil.rmtree((anew := project.copy(tmp_path / "anew")).results)
    assert len(run(project.folder).trained) == len(run(anew.folder).trained) == 2
    assert project.outcome() == anew.outcome()


def test_touching_the_users_files_runs_nothing(ran):
    project = ran()
    for path in project.folder.glob("*.*"):
        os.utime(path)
    assert run(project.folder).jobs == []


@pytest.mark.parametrize("has_metadata", [True, False])
def test_a_copy_with_new_times_trains_nothing(fresh, tmp_path, has_metadata):
    project = fresh(halves=True, prunes=True).copy(tmp_path / "copy", keeps_times=False)
    for seconds, path in enumerate(sorted(project.results.rglob("*"), reverse=True)):  # the worst order
        os.utime(path, (1e9 + seconds, 1e9 + seconds))
    if not has_metadata:
        shutil.rmtree(project.folder / ".snakemake")
    done = run(project.folder)
    assert (len(done.started), done.trained) == (2, set())
    assert project.outcome() == fresh(halves=True, prunes=True).outcome()


def test_a_dropped_value_leaves_the_summary_without_snakemakes_records(ran):
    (project := ran()).rates = (0.1,)
    shutil.rmtree(project.write().folder / ".snakemake")
    assert run(project.folder).jobs == ["report", "summary"]
    assert len(project.summary()) == 1


def test_a_new_verdict_hides_no_other_job(ran):
    (project := ran()).rates = (0.1, 0.3, 0.5)
    done = run(project.write().folder, "--config", "device=cpu")
    assert ("guard" in done.jobs, len(done.started), len(project.summary())) == (True, 1, 3)


@pytest.mark.parametrize("rule", ["convert", "export", "evaluate"])
def test_a_failed_run_ranks_no_trial_of_the_old_data(ran, fresh, rule):
    (project := ran(seeds=(0, 1))).edit("train")
    run(project.folder, interrupt=Interrupt(rule, write=1000), succeeds=False)
    new = {row["trial"]: row["test_loss"] for row in fresh(("train",), seeds=(0, 1)).summary()}
    assert [x for x in project.summary() if x["test_loss"] and x["test_loss"] != new[x["trial"]]] == []


@pytest.mark.parametrize("options", [{}, {"halves": True, "prunes": True}], ids=["grid", "pruned search"])
def test_another_test_file_takes_over_the_weights(ran, fresh, options):
    project = ran(**options)
    former = {row["trial"] for row in project.summary()}
    project.test_name = "other_test"
    done = run(project.write().folder)
    assert (len(done.started - former), done.trained) == (2, set())
    assert project.outcome() == fresh(test_name="other_test", **options).outcome()

    winner = project.results / "trials" / project.summary()[0]["trial"]
    assert json.loads((winner / "provenance.json").read_text())["taken_over_from"] in former
    for name in former:
        shutil.rmtree(project.results / "trials" / name)
    assert main(["reproduce", str(winner)]) == 0
    assert main(["extend", str(winner), "--updates", "1", "--", "--dry-run"]) == 0


@pytest.mark.parametrize("deleted", [0, 1])
def test_a_deleted_trial_keeps_no_other_from_handing_on(ran, deleted):
    (project := ran()).test_name = "other_test"
    shutil.rmtree(project.results / "trials" / project.summary()[deleted]["trial"])
    assert len(run(project.write().folder).trained) == 1


def test_another_test_file_takes_nothing_from_other_training_data(ran, fresh):
    (project := ran()).test_name = "other_test"
    project.edit("train")
    assert len(run(project.folder).trained) == 2
    assert project.outcome() == fresh(("train",), test_name="other_test").outcome()


def test_files_whose_names_snakemake_cannot_spell(ran, fresh):
    project = ran(model="onnx")
    config = (project.folder / "my.yaml").read_text()
    for name, odd in {"train.csv": "tr{1}.csv", "test.csv": "a<b>.csv", "model.onnx": "m{x}.onnx"}.items():
        (project.folder / name).rename(project.folder / odd)
        config = config.replace(name, json.dumps(odd))
    (project.folder / "my.yaml").write_text(config)
    run(project.folder)
    losses = [[row["test_loss"] for row in each.summary()] for each in (project, fresh(model="onnx"))]
    assert losses[0] == losses[1]
