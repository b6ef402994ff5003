import re
import subprocess
import tomllib
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]


def test_the_conda_environment_pins_what_the_makefile_installs():
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    names = {re.match(r"[\w-]+", each)[0] for each in needed} - {"snakemake"}
    pins = {pin for pin in (ROOT / "envs/constraints.txt").read_text().split() if pin.split("==")[0].lower() in names}
    assert len(pins) == len(names)
    assert set(yaml.safe_load((ROOT / "envs/cpu.yaml").read_text())["dependencies"][-1]["pip"]) == pins


def test_an_unsupported_python_gets_a_clear_message(tmp_path):
    command = ["make", "-C", ROOT, "demo", f"VENV={tmp_path}/venv", "PYTHONS=false"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode != 0
    assert "ortsweep needs Python 3.11 or 3.12" in done.stderr
    assert list(tmp_path.iterdir()) == []
