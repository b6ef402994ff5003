"""The workflow's own cost: a dry run of 1,000 trials beside a bare Snakefile's, and a trial of one update."""

import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

from ortsweep import SNAKEFILE

ROUNDS = 3
CONFIG = {
    "model": {"factory": "ortsweep.models.mlp:mlp"},
    "data": {"train": "sklearn:digits"},
    "batch_size": 8,
    "num_updates": 1,
}
# One chain of three rules for each trial, as ours has, and enough single jobs to make up the rest.
BARE = """
rule all:
    input: expand("{{n}}/c", n=range({chains})), expand("{{n}}/a", n=range({chains}, {chains} + {singles}))
rule a:
    output: "{{n}}/a"
    shell: "touch {{output}}"
rule b:
    input: "{{n}}/a"
    output: "{{n}}/b"
    shell: "touch {{output}}"
rule c:
    input: "{{n}}/b"
    output: "{{n}}/c"
    shell: "touch {{output}}"
"""


def snakemake(folder: Path, *arguments: str) -> tuple[float, int]:
    """The seconds that it took, and its number of jobs."""
    start, command = time.perf_counter(), [sys.executable, "-m", "snakemake", "--cores", "1", *arguments]
    done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True)
    return time.perf_counter() - start, int(re.findall(r"^total +(\d+)", done.stdout, re.MULTILINE)[0])


def with_trials(folder: Path, count: int) -> list[str]:
    sweep = {"grid": {"lr_params.initial_lr": [number / 10**4 for number in range(1, count + 1)]}}
    (folder / "my.yaml").write_text(yaml.safe_dump(CONFIG | {"sweep": sweep}))
    return ["--snakefile", SNAKEFILE, "--configfile", "my.yaml"]


def dry_run(folder: Path) -> None:
    rounds = []
    for _ in range(ROUNDS):
        ours, jobs = snakemake(folder, *with_trials(folder, 1000), "--dry-run")
        (folder / "Bare").write_text(BARE.format(chains=1000, singles=jobs - 3001))
        bare, bare_jobs = snakemake(folder, "--snakefile", "Bare", "--dry-run")
        assert bare_jobs == jobs
        rounds.append((ours, bare, ours / bare))
    print(
        "A dry run of {} jobs: {:.1f} s, bare {:.1f} s, {:.2f}x".format(
            jobs, *map(statistics.median, zip(*rounds, strict=True))
        )
    )


def fixed_cost(folder: Path) -> None:
    """What one more trial adds to a run of Snakemake, on one core."""
    snakemake(folder, *with_trials(folder, 1))
    rounds = []
    for done in range(1, 1 + 5 * ROUNDS, 5):
        one, four = (snakemake(folder, *with_trials(folder, done + more))[0] for more in (1, 5))
        rounds.append(((four - one) / 3, one))
    costs, whole_runs = zip(*rounds, strict=True)
    print(
        f"A trial's fixed cost: {statistics.median(costs):.1f} s ({min(costs):.1f}-{max(costs):.1f}). "
        f"With Snakemake's start and the report: {statistics.median(whole_runs):.1f} s"
    )


if __name__ == "__main__":
    for part in (dry_run, fixed_cost):
        with tempfile.TemporaryDirectory() as scratch:
            part(Path(scratch))
