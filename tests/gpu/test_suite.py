"""The GPU's benchmark and its suite, as far as a CPU can run them."""

import subprocess
import sys

import pytest

from .suite import ROOT, run_all


@pytest.mark.slow
def test_the_benchmark_runs_small(tmp_path):
    command = [sys.executable, ROOT / "benchmarks/gpu.py", "--device", "cpu", "--small", "--keep", tmp_path]
    subprocess.run([*command, "--only-prepare"], check=True)
    assert len(list(tmp_path.glob("results/artifacts/*/program.json"))) == 2
    command += ["--rounds", "2", "--contenders", "ortsweep", "PyTorch"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    rows = [line.split(" | ") for line in done.stdout.splitlines() if line.startswith(("| ortsweep", "| PyTorch"))]
    assert [row[0] for row in rows] == 2 * ["| PyTorch", "| ortsweep"]
    assert all(float(row[2].replace(",", "")) > 0 for row in rows)


def test_the_suite_goes_on_after_a_failure_and_writes_one_file(tmp_path):
    groups = [[("First", "-c", "raise SystemExit('broken')")], [("Second", "-c", "print(6 * 7)")]]
    results = tmp_path / "build/results.md"
    assert not run_all(groups, results)
    first, second = results.read_text().split("## ")[1:]
    assert "FAILED" in first and "broken" in first
    assert "Passed" in second and "42" in second
    assert run_all(groups[1:], results)
