import functools
import hashlib
import http.server
import subprocess
import sys
import threading
import zipfile
from pathlib import Path

import pytest
import yaml

from ortsweep.cli.init import init
from support import project
from support.project import table, updates_in
from support.workflow import jobs, snakemake

CONFIG = """
model: {factory: "my_model:make"}
data: {train: my data.csv, label: kind, test_fraction: 0.25}
output_dir: my results
batch_size: 8
num_updates: 12
training_optimizer_name: Lamb
checkpoints_dir: saved
checkpoint_period: 2
max_num_checkpoints: 4
sweep:
  trials:
    - {lr_params.initial_lr: 1e-1}
    - {lr_params.initial_lr: 1e30}
"""
MODEL = """from torch import nn
def make(num_outputs): return nn.Sequential(nn.Linear(5, 8), nn.ReLU(), nn.Linear(8, num_outputs))
"""


def make_project(folder):
    data = project.classes(48)
    rows = (",".join([*map(str, x), "abc"[label]]) for x, label in zip(data["x"], data["labels"], strict=True))
    (folder / "my data.csv").write_text("\n".join(["p,q,r,s,t,kind", *rows]))
    (folder / "my_model.py").write_text(MODEL)
    (folder / "my.yaml").write_text(CONFIG)
    return folder


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = make_project(tmp_path_factory.mktemp("my project"))
    return folder, snakemake(folder)


def test_a_sweep_from_a_table_to_the_report(finished):
    folder, output = finished
    results = folder / "my results"
    once, per_trial = (
        ["convert", "export", "artifacts", "layout", "guard", "summary", "report"],
        ["train", "evaluate", "prune"],
    )
    assert jobs(output) == sorted(once + 2 * per_trial)
    best, diverged = table(results / "summary.csv")
    assert (best["status"], diverged["status"]) == ("completed", "diverged")
    assert f"{best['trial']}: update 12/12" in output
    assert (results / "best/model.onnx").read_bytes() == (
        results / "trials" / best["trial"] / "model.onnx"
    ).read_bytes()
    assert yaml.safe_load((results / "best/dataset.json").read_text())["classes"] == ["a", "b", "c"]
    assert best["trial"] in (results / "report.html").read_text()
    assert updates_in(folder / "saved" / best["trial"]) == [6, 8, 10, 12]
    performance = yaml.safe_load((results / "trials" / best["trial"] / "perf.json").read_text())
    assert (performance["threads"], performance["optimizer_ops"]) == (1, "native")


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("lr_params={initial_lr: 0.1}", ["report", "summary"]),
        ("lr_params={initial_lr: 0.2}", ["evaluate", "prune", "report", "summary", "train"]),
    ],
)
def test_the_command_line_overrides_the_sweep(finished, change, expected):
    assert jobs(snakemake(finished[0], "--dry-run", "--config", change)) == expected


def test_a_trials_config_runs_by_itself(finished):
    assert jobs(snakemake(finished[0], "--dry-run", config="my results/best/config.yaml")) == ["report", "summary"]


def test_snakemakes_own_report(finished):
    snakemake(finished[0], "--report", finished[0] / "report.zip")
    names = {Path(name).name for name in zipfile.ZipFile(finished[0] / "report.zip").namelist()}
    assert {"summary.csv", "report.html"} <= names


@pytest.mark.slow
def test_pruning_makes_nothing_rerun(finished):
    folder, stricter = finished[0], ("--config", "retention={keep_last: 2}")
    assert "train" not in jobs(snakemake(folder, *stricter))
    assert updates_in(folder / "saved" / table(folder / "my results/summary.csv")[0]["trial"]) == [10, 12]
    assert "Nothing to be done" in snakemake(folder, *stricter)
    snakemake(folder)  # leaves the project as the other tests expect it


def test_conversion_alone_from_a_url(tmp_path):
    make_project(tmp_path)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        checksum = hashlib.sha256((tmp_path / "my data.csv").read_bytes()).hexdigest()
        data = f"data={{train: 'http://127.0.0.1:{server.server_port}/my%20data.csv', sha256: '{checksum}'}}"
        output = snakemake(tmp_path, "--config", data, "--", "shards")
        server.shutdown()
    assert jobs(output) == ["convert", "download", "shards"]
    assert sorted(path.parent.name for path in tmp_path.glob("my results/data/*/*/*.pb")) == ["test", "train"]


@pytest.mark.slow
def test_mistakes_show_no_traceback(tmp_path):
    make_project(tmp_path)
    output = snakemake(tmp_path, "--config", "batchsize=3", succeeds=False)
    assert output.strip().startswith("ortsweep: `batchsize: 3` is not a setting. Did you mean 'batch_size'?")
    assert len(output.strip().splitlines()) == 1

    (tmp_path / "my data.csv").write_text("a,kind\n1,x\noops,y\n")
    output = snakemake(tmp_path, succeeds=False)
    assert "ortsweep: my data.csv, line 3, column 'a'" in output
    assert "Traceback" not in output
    assert "could not be prepared: see" in subprocess.getoutput(
        f"{sys.executable} -m ortsweep.cli status '{tmp_path}/my results'"
    )


def test_a_repeated_key_in_a_projects_own_config(tmp_path):
    init(tmp_path)
    with (tmp_path / "config.yaml").open("a") as config:
        config.write("num_updates: 5\n")
    assert "`num_updates` is set twice" in snakemake(
        tmp_path, config=None, snakefile=tmp_path / "Snakefile", succeeds=False
    )


def test_the_demo_is_the_default_and_a_dry_run_writes_nothing(tmp_path):
    assert (
        jobs(snakemake(tmp_path, "--dry-run", config=None)).count("train") == 5
    )  # and two that wait for the check of their layout
    assert not (tmp_path / "results").exists()
