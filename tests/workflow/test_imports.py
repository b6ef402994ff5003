"""What runs for every trial must not pay for the libraries of the report."""

import re
import subprocess
import sys

import pytest

from support.workflow import ROOT


def loads(statements, packages):
    program = "\n".join([*statements, f"import sys; print(*sys.modules.keys() & {set(packages)})"])
    return subprocess.check_output([sys.executable, "-c", program], cwd=ROOT / "src", text=True).split()


def test_the_snakefile_imports_nothing_heavy():
    text = "\n".join(path.read_text() for path in [ROOT / "Snakefile", *ROOT.glob("rules/*.smk")])
    statements = re.findall(r"^(?:from ortsweep\S* import (?:\([^)]*\)|.*)|import ortsweep.*)", text, re.MULTILINE)
    assert statements
    assert loads(statements, ["pandas", "numpy", "torch"]) == []


def test_the_summary_and_the_report_import_no_model_library():
    assert loads(["import ortsweep.report.page"], ["torch", "transformers", "sklearn", "altair"]) == []


@pytest.mark.parametrize("rule", ["train", "evaluate", "prune"])
def test_a_trials_job_does_not_import_pandas(rule):
    modules = re.findall(r'"(ortsweep[\w.]+):\w+"', (ROOT / f"scripts/{rule}.py").read_text())
    assert modules
    statements = [f"import {module}" for module in modules]
    # The training job imports the loop only once it starts the ranks.
    statements += ["import ortsweep.training.run"] * (rule == "train")
    assert loads(statements, ["pandas"]) == []


def test_snakemakes_side_of_the_workers_imports_nothing_heavy():
    assert loads(["import ortsweep.jobs.workers.pool"], ["pandas", "numpy", "torch"]) == []
