"""Which jobs the real workflow runs after each kind of edit to a search."""

import os
import shutil
from pathlib import Path

import pytest
import yaml

from ortsweep.sweep.expand import plan_sweep
from support import project
from support.project import table
from support.sweeps import RATE
from support.workflow import ROOT, jobs, snakemake

pytestmark = pytest.mark.slow

SAMPLE = {"count": 1, "space": {"optimizer.max_norm": {"uniform": [1, 2]}}}
CONFIG = {
    "model_path": "model.onnx",
    "train_data_dir": "train",
    "test_data_dir": "test",
    "batch_size": 8,
    "num_updates": 8,
    "sweep": {"grid": {RATE: [0.001, 0.5]}, "sample": SAMPLE},
}
REPORTS, TRIAL = ["report", "summary"], ["evaluate", "prune", "train"]


def write(folder, changes, name="edited.yaml"):
    (folder / name).write_text(yaml.safe_dump(CONFIG | changes, sort_keys=False))
    return name


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("edits")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        project.write_data()
        shutil.copy(project.prepare({"output_dir": "export"}).inputs.model, "model.onnx")
    snakemake(folder, config=write(folder, {}, "my.yaml"))
    return folder


def sweep(rates=(0.001, 0.5), **sample):
    return {"sweep": {"sample": SAMPLE | sample, "grid": {RATE: list(rates)}}}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        (sweep(["5e-1", "1e-3", 0.5]), []),
        (sweep([0.001, 0.1, 0.5]), TRIAL + REPORTS),
        (sweep(count=2), 2 * TRIAL + REPORTS),
        (sweep([0.5]), REPORTS),
        ({"log_dir": "board", "model_name": "Other", "evaluation_period": 2}, REPORTS),
        ({"retention": {"keep_trials": 1}}, ["prune", "prune", "prune_sweep", *REPORTS]),
    ],
    ids=["reordered and respelt", "a new value", "more samples", "a dropped value", "logging", "retention"],
)
def test_an_edit_of_the_config(finished, changes, expected):
    assert jobs(snakemake(finished, "--dry-run", config=write(finished, changes))) == sorted(expected)


def test_cluster_resources_retrain_nothing(finished):
    (finished / "site.yaml").write_text("cpus_per_node: 9\nmemory_mb_per_node: 9000\ngpus_per_node: 2\n")
    options = ["--default-resources", f"site={finished}/site.yaml", "--set-resources", "train:mem_mb=5000"]
    assert jobs(snakemake(finished, "--dry-run", *options, "--set-threads", "train=2")) == []
    one_more = write(finished, sweep([0.001, 0.1, 0.5]))
    assert jobs(snakemake(finished, "--dry-run", *options, config=one_more)) == sorted(["preflight", *TRIAL, *REPORTS])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("model.onnx", ["artifacts", "layout", "guard", *2 * TRIAL]),
        ("train/000000.pb", ["artifacts", "layout", "guard", *2 * TRIAL]),
        ("test/000000.pb", 2 * TRIAL[:2]),
    ],
)
def test_changed_content(finished, name, expected):
    path = finished / name
    content, before = path.read_bytes(), path.stat()
    path.write_bytes(content * 2)
    try:
        assert jobs(snakemake(finished, "--dry-run")) == sorted(expected + REPORTS)
    finally:
        path.write_bytes(content)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_job_on_a_cluster_ignores_a_later_edit(finished, monkeypatch):
    monkeypatch.chdir(finished)
    plan = plan_sweep(CONFIG)
    monkeypatch.setenv("ORTSWEEP_PLAN", str(plan.file))
    target = next(iter(plan.trials.values())).folder / "pruning.json"
    edited = write(finished, {"sweep": {}, "batchsize": 3})
    written = target.stat().st_mtime_ns
    snakemake(finished, "--mode", "remote", "--force", "--", target, config=edited)
    assert target.stat().st_mtime_ns > written


def test_another_snakefile_imports_ours(finished):
    (finished / "Other.smk").write_text(
        f"module sweep:\n    snakefile: {str(ROOT / 'Snakefile')!r}\n"
        f"    config: {CONFIG | sweep([0.3]) | {'output_dir': 'imported'}}\n"
        "use rule * from sweep as sweep_*\n"
        "rule mine:\n    input: 'imported/best/best.json'\n    output: 'copy.json'\n    shell: 'cp {input} {output}'\n"
    )
    snakemake(finished, "--", "copy.json", config=None, snakefile=finished / "Other.smk")
    assert "sgd-lr0.3-" in (finished / "copy.json").read_text()


def test_halving_with_an_impossible_layout_and_then_a_better_rival(finished):
    def run(rates, keep=0.3):
        search = {"grid": {RATE: rates, "pipeline_parallel_size": [1, 9]}, "halving": {"stops": [0.5], "keep": keep}}
        output = snakemake(finished, config=write(finished, {"sweep": search, "output_dir": "halved"}))
        statuses = [(row[RATE], row["status"]) for row in table(finished / "halved/summary.csv")]
        assert [status for _, status in statuses[len(rates) :]] == len(rates) * ["skipped"]
        return [job for job in jobs(output) if "train" in job], statuses[: len(rates)]

    assert run([0.001, 0.1]) == (["train", *2 * ["train_to_stop"]], [("0.1", "completed"), ("0.001", "stopped")])
    # A finished trial stays so, though the newcomer takes its promotion.
    assert run([0.1, 0.5]) == (["train", "train_to_stop"], [("0.5", "completed"), ("0.1", "completed")])
    assert run([0.001, 0.1], keep=0.9) == (["train"], [("0.1", "completed"), ("0.001", "completed")])
    assert len(list(Path(finished, "halved/trials").glob("*/metrics.csv"))) == 3
