"""The GPU's benchmark and its suite, as far as a CPU can run them."""

import importlib
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from ortsweep.store.programs import runs_unpadded

from .suite import ROOT, run, run_all, steps


@pytest.fixture
def module(monkeypatch):
    """Imports one of the benchmarks' modules."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


@pytest.mark.slow
def test_the_benchmark_runs_small(tmp_path):
    """It fails unless the contenders begin at the same loss, train as many weights, and learn."""
    command = [sys.executable, ROOT / "benchmarks/gpu.py", "--device", "cpu", "--small", "--keep", tmp_path]
    subprocess.run([*command, "--jobs", "bert", "--only-prepare"], check=True)
    command += ["--jobs", "8b-qlora", "--contenders", "ortsweep", "eager"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    rows = [line.split(" | ") for line in done.stdout.splitlines() if line.startswith(("| ortsweep", "| PyTorch"))]
    assert [row[0] for row in rows] == ["| PyTorch, eager", "| ortsweep"]
    assert all(float(row[2].replace(",", "")) > 0 for row in rows)
    assert [runs_unpadded(each) for each in tmp_path.glob("*/results/guards/*.json")] == 3 * [True]


def test_the_rival_with_padded_batches_learns(module, workdir):
    jobs = module("gpu_jobs")
    job = jobs.JOBS["bert"].shrunk()
    rival = module("gpu_rivals").Rival(job, jobs.model_folder(job), "cpu", compiled=False)
    first, *_, last = np.reshape([rival.update(number) for number in range(1, 4 * job.batches + 1)], (4, -1)).mean(1)
    assert last < 0.9 * first


def test_the_conversations_are_those_that_the_docs_describe(module):
    jobs = module("gpu_jobs")
    batches = jobs.batches_of(jobs.JOBS["1b-lora"])
    ids, labels = map(np.concatenate, zip(*(text for batch in batches for text in batch), strict=True))
    is_counted = labels != jobs.IGNORED
    assert len(ids) / len(batches) == pytest.approx(4200, rel=0.01)
    assert is_counted.mean() == pytest.approx(0.62, abs=0.005)
    assert (labels[is_counted] == np.roll(ids, -1)[is_counted]).all()


def test_a_ratio_is_to_the_faster_rival_and_a_contender_must_learn(module):
    report, turns, job = module("gpu_report"), module("gpu_turns"), module("gpu_jobs").JOBS["1b-full"]

    def result(seconds, first=9.0, last=8.0, weights=100):
        return turns.Start(0.0, 0.0, weights), [turns.Timing(seconds, 0.0, 1.0, [first], [last])]

    rivals = {"eager": result(3.0), "compiled": result(4.0)}
    assert "| ortsweep | 250.0 | 32,768 | 1.50x " in report.table(job, rivals | {"ortsweep": result(2.0)})
    assert "x (" not in report.table(job, {"compiled": result(4.0), "ortsweep": result(2.0)})
    assert report.faults(job, rivals) == []
    wrongs = {"did not fall": [{"last": 9.0}, {"last": math.nan}], "same work": [{"first": 9.5}, {"weights": 50}]}
    for words, wrong in ((words, each) for words, some in wrongs.items() for each in some):
        (fault,) = report.faults(job, rivals | {"ortsweep": result(2.0, **wrong)})
        assert words in fault


def test_the_benchmark_names_the_packages_that_its_rivals_lack(module, monkeypatch, capsys):
    gpu = module("gpu")
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr(sys, "argv", ["gpu.py", "--jobs", "8b-qlora"])
    for name in ("liger_kernel", "bitsandbytes"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(SystemExit):
        gpu.parse_arguments()
    assert "bitsandbytes liger-kernel" in capsys.readouterr().err


def test_the_rivals_flash_attention_takes_grouped_queries_in_one_row(module):
    with FakeTensorMode():
        tensors = [torch.empty(1, heads, 50, 64, device="cuda") for heads in (8, 2, 2)]
        sizes = {"cu_seq_lens_q": torch.empty(3, dtype=torch.int32, device="cuda"), "max_length_q": 30}
        mixed, _ = module("gpu_rivals").flash_attention(None, *tensors, None, scaling=0.125, **sizes)
    assert (mixed.shape, mixed.dtype) == ((1, 50, 8, 64), torch.bfloat16)


def test_the_bundle_has_what_is_needed_indirectly_and_leaves_out_what_is_expected(module):
    packages = module("gpu_bundle").packages()
    assert {"onnxruntime-training-cpu", "pydantic-core", "connection-pool", "accelerate"} <= packages
    assert packages.isdisjoint({"torch", "mpmath", "numpy", "ruff"})


@pytest.mark.slow
def test_the_steps_that_no_other_test_runs_are_spelt_right(tmp_path):
    """The others are files of tests, which run here too, and the benchmark above."""
    commands = {title: rest for group in steps(tmp_path) for title, *rest in group}
    named = [
        str(each) for rest in commands.values() for each in rest if str(each).startswith(("tests/", "benchmarks/"))
    ]
    assert [name for name in named if not (ROOT / name).exists()] == []
    tests = {f"tests/gpu/{path.name}" for path in (ROOT / "tests/gpu").glob("test_*.py")}
    assert tests - set(named) == {"tests/gpu/test_suite.py", "tests/gpu/test_onnxruntime.py"}
    one_layer = ["--device", "cpu", "--layers", "1", "--rounds", "1"]
    for title, smallest in {"The demo's sweep": ["--dry-run"], "The optimizer's speed": one_layer}.items():
        assert (outcome := run(title, *commands[title], *smallest)).has_passed, outcome.output


def test_the_suite_goes_on_after_a_failure_and_writes_one_file(tmp_path):
    groups = [[("First", "-c", "raise SystemExit('broken')")], [("Second", "-c", "print(6 * 7)")]]
    results = tmp_path / "build/results.md"
    assert not run_all(groups, results)
    first, second = results.read_text().split("## ")[1:]
    assert "FAILED" in first and "broken" in first
    assert "Passed" in second and "42" in second
    assert run_all(groups[1:], results)
