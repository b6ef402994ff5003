"""What the Snakefile does before a cluster job's script starts, and where it finds the site's file."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path


def setup_lines(setup: Sequence[str], uses_conda: bool) -> list[str]:
    """Wraps the site's `setup`. Its lines run after a conda environment is activated.

    /etc/profile resets PATH, and `module purge` may take SLURM_CONF with it.
    """
    if not setup:
        return []
    in_front = "${ortsweep_conda:+$ortsweep_conda/bin:}" * uses_conda
    # Snakemake reads the standard output of a job's Python, to learn its version.
    lines = ["ortsweep_path=$PATH ortsweep_conda=${CONDA_PREFIX:-} ortsweep_conf=${SLURM_CONF:-}"]
    lines += ["{", ":", *setup, "} >&2", '[ -z "$ortsweep_conf" ] || export SLURM_CONF="${SLURM_CONF:-$ortsweep_conf}"']
    return [*lines, f'export PATH="{in_front}$PATH:$ortsweep_path"']


def find_site(name: str, start: Path, command_line: Sequence[str]) -> Path:
    """Returns the file of that name from the directory `start`, or else the one beside Snakemake's profile."""
    from snakemake.cli import get_profile_dir

    if (path := start / Path(name).expanduser()).exists() or Path(name).is_absolute():
        return path
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--profile", "--workflow-profile", action="append", default=[])
    given = parser.parse_known_args(command_line)[0].profile
    for profile in filter(None, [*reversed(given), os.environ.get("SNAKEMAKE_PROFILE")]):
        found = get_profile_dir(os.fspath(start / profile if (start / profile).exists() else profile))
        if found and (beside := found[0] / path.name).exists():
            return beside
    return path
