"""Programs, command lines and Snakefiles that were written against the release."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from released.project import HERE, outputs_in, python, snakemake, unpack

from ortsweep.cli import main

MODULE = """import ortsweep

module sweep:
    snakefile: ortsweep.SNAKEFILE
    config: config

use rule * from sweep as sweep_*

rule mine:
    input: "results/best/best.json", "results/summary.csv"
"""


def to_rounding(value):
    if isinstance(value, dict):
        return {key: to_rounding(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(to_rounding, value))
    return pytest.approx(value, rel=1e-5, abs=1e-7) if isinstance(value, float) else value


@pytest.fixture
def project(workdir):
    return unpack(workdir)


def test_a_program_with_every_public_name_gets_what_it_got(project):
    python(project, HERE / "program.py", "program.json")
    expected = json.loads(Path("expected/program.json").read_text())
    assert json.loads(Path("program.json").read_text()) == to_rounding(expected)


def test_the_kernels_are_built_ahead_of_use(tmp_path):
    assert any(Path(line).is_file() for line in python(tmp_path, "-m", "ortsweep.optim", "cpu").splitlines())


def test_the_console_script_makes_a_project_that_has_the_target_shards(project):
    script = Path(sys.executable).with_name("ortsweep")
    subprocess.run([script, "init", "new", "--verbose"], check=True)
    assert all(Path("new", name).is_file() for name in ("config.yaml", "slurm/config.yaml", "slurm/site.yaml"))
    planned = outputs_in(snakemake(project, "remote.yaml", "--dry-run", "--", "shards", snakefile="new/Snakefile"))
    assert {Path(path).parts[1] for path in planned} == {"downloads", "pretrained", "data"}


def test_a_project_that_the_release_initialized_plans_every_path_that_it_did(project):
    """Its Hugging Face model needs the upgrade step, which spells out the release's defaults."""
    former = ["--config", "training_optimizer_name=SGD", "lr_params={initial_lr: 0.01}", "data={context: 64}"]
    planned = outputs_in(snakemake(project, "remote.yaml", "--dry-run", *former, snakefile="initialized/Snakefile"))
    assert set(json.loads(Path("expected/outputs.json").read_text())) - set(planned) == set()


def test_another_snakefile_takes_the_results_as_input(project):
    Path("Snakefile").write_text(MODULE)
    planned = outputs_in(snakemake(project, "remote.yaml", "--dry-run", "--", "mine", snakefile="Snakefile"))
    assert {"results/best/best.json", "results/summary.csv"} <= set(planned)


def test_check_takes_overrides_and_the_stored_shards(project, capsys):
    (shards,) = Path("finished/data").iterdir()
    Path("ready.yaml").write_text(f"model_path: model.onnx\ntrain_data_dir: {shards}/train\n")
    overrides = ["--config", "batch_size=8", "num_updates=4", "--config", "sweep={seeds: [0, 1]}"]
    assert main(["check", "ready.yaml", *overrides, "--verbose"]) == 0
    assert "2 trials" in capsys.readouterr().out
