"""The real Snakefile, from another directory and an environment that is not activated."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
SNAKEMAKE = Path(sys.executable).with_name("snakemake")


def snakemake(folder, *arguments, config="my.yaml", succeeds=True, snakefile=ROOT / "Snakefile"):
    command = [SNAKEMAKE, "-s", snakefile, "--directory", folder, "-c2"]
    command += ["--configfile", folder / config] if config else []
    environment = os.environ | {"PATH": os.defpath}
    done = subprocess.run([*command, *arguments], cwd=folder.parent, env=environment, capture_output=True, text=True)
    output = done.stdout + done.stderr
    assert (done.returncode == 0) == succeeds, output
    return output


def jobs(output):
    return sorted(re.findall(r"^(?:local)?(?:rule|checkpoint) (?!all)(\w+):", output, re.MULTILINE))
