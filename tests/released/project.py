"""How both the release and today's code are run on the stored project."""

import os
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import ortsweep

HERE = Path(__file__).parent
ARCHIVE, SECOND_ARCHIVE = HERE / "project.tar.xz", HERE / "second_project.tar.xz"
EXTENSION = ["--updates", "4", "--warmup-mode", "Linear", "--initial-lr", "0.02", "--warmup-ratio", "0.25"]
EXTENSION += ["--min-lr", "0.001", "--patience", "0", "--", "--cores", "1"]


def unpack(folder, source=ARCHIVE):
    """Files keep their times, which Snakemake goes by, and their hard links."""
    with tarfile.open(source) as archive:
        archive.extractall(folder, filter="data")
    return folder


def python(folder, *arguments, status=0):
    library = str(Path(ortsweep.__file__).parents[1])
    # The release trained on the CPU, and `device: auto` would take a GPU.
    environment = os.environ | {"PYTHONPATH": library, "CUDA_VISIBLE_DEVICES": "", "PYTHONDONTWRITEBYTECODE": "1"}
    done = subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def snakemake(folder, config, *arguments, snakefile=ortsweep.SNAKEFILE):
    return python(folder, "-m", "snakemake", "-s", snakefile, "--configfile", config, "--cores", "2", *arguments)


def outputs_in(log):
    lines = re.findall(r"^ +output: (.*)", log, re.MULTILINE)
    return sorted({path.removesuffix(" (update)") for line in lines for path in line.split(", ")})
