"""The GPU's benchmark and its suite, as far as a CPU can run them."""

import subprocess
import sys

import pytest

from .suite import ROOT, run, run_all, steps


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
