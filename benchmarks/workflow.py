"""The workflow's own cost: a dry run of 1,000 trials, one more trial beside Optuna, and 100 on the test cluster."""

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import yaml

from ortsweep import SNAKEFILE

ROUNDS = 3
CONFIG = {
    "model": {"factory": "ortsweep.models.mlp:mlp", "args": {"hidden": [128]}},
    "data": {"train": "sklearn:digits"},
    "batch_size": 8,
    "num_updates": 1,
}
# One conversation to train on, and one to evaluate.
WITH_LORA = {
    "model": {"huggingface": "HuggingFaceTB/SmolLM2-135M-Instruct", "task": "causal_lm"},
    "data": {
        "train": str(Path(SNAKEFILE).parent / "config/examples/orders.jsonl"),
        "context": 128,
        "test_fraction": 0.005,
    },
    "lora": {"rank": 16},
    "training_optimizer_name": "Adam",
    "batch_size": 1,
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
# The same training and evaluation in one process, which keeps no model and isolates no trial.
OPTUNA = """
import sys, optuna, sklearn.datasets, torch
from torch import nn

x, y = map(torch.tensor, sklearn.datasets.load_digits(return_X_y=True))
x = x.float() / 16

def objective(trial):
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.SGD(model.parameters(), trial.suggest_float("lr", 1e-4, 1e-2))
    nn.functional.cross_entropy(model(x[:8]), y[:8]).backward()
    optimizer.step()
    with torch.no_grad():
        return nn.functional.cross_entropy(model(x[-180:]), y[-180:]).item()

optuna.create_study().optimize(objective, int(sys.argv[1]))
"""


def snakemake(folder: Path, *arguments: str) -> tuple[float, int]:
    """The seconds that it took, and in a dry run its number of jobs."""
    start, command = time.perf_counter(), [sys.executable, "-m", "snakemake", "--cores", "1", *arguments]
    done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True)
    jobs = re.search(r"^total +(\d+)", done.stdout, re.MULTILINE)
    return time.perf_counter() - start, int(jobs[1]) if jobs else 0


def with_trials(folder: Path, count: int, config: dict[str, Any] = CONFIG) -> list[str]:
    sweep = {"grid": {"lr_params.initial_lr": [number / 10**4 for number in range(1, count + 1)]}}
    (folder / "my.yaml").write_text(yaml.safe_dump(config | {"sweep": sweep}))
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


def optuna(count: int) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", OPTUNA, str(count)], capture_output=True, check=True)
    return time.perf_counter() - start


def fixed_cost(folder: Path) -> None:
    """What one more trial adds to a run. All processes share one core, so the seconds are core-seconds."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    for name, config, more in [("the MLP", CONFIG, 40), ("SmolLM2 with LoRA", WITH_LORA, 20)]:
        (own := folder / name).mkdir()
        snakemake(own, *with_trials(own, 2, config))
        rounds = []
        for done in range(2, 2 + (4 + more) * ROUNDS, 4 + more):
            two, many = (snakemake(own, *with_trials(own, done + new, config))[0] for new in (2, 4 + more))
            rounds.append(((many - two) / more, two))
        costs, of_two = zip(*rounds, strict=True)
        print(
            f"One more trial of {name}: {statistics.median(costs):.2f} s ({min(costs):.2f}-{max(costs):.2f}). "
            f"A run of two, with Snakemake's start and the report: {statistics.median(of_two):.1f} s"
        )
    rounds = [((optuna(202) - (start := optuna(2))) / 200, start) for _ in range(ROUNDS)]
    print("The MLP in Optuna: {:.3f} s and {:.1f} s".format(*map(statistics.median, zip(*rounds, strict=True))))
    os.sched_setaffinity(0, cores)


def cluster(folder: Path) -> None:
    """Counts all of SLURM's jobs, those that prepare the data and the model too."""
    if os.geteuid() or not shutil.which("slurmctld"):
        print("The test cluster needs root, and Debian's slurm-wlm, munge and iproute2.")
        return
    checkout = Path(SNAKEFILE).parent

    def on_cluster(*command: object) -> str:
        arguments = [checkout / "slurm/test-cluster", *command]
        return subprocess.check_output(list(map(str, arguments)), cwd=folder, stderr=subprocess.STDOUT, text=True)

    on_cluster("start")
    try:
        start, profile = time.perf_counter(), ["--profile", checkout / "slurm"]
        on_cluster("exec", sys.executable, "-m", "snakemake", *profile, *with_trials(folder, 100))
        seconds, jobs = time.perf_counter() - start, on_cluster("exec", "squeue", "-h", "-t", "all", "-o", "%i").split()
    finally:
        on_cluster("stop")
    ends: dict[str, list[float]] = {}
    for trial in folder.glob("results/trials/*"):
        (job,) = json.loads((trial / "provenance.json").read_text())["slurm_jobs"]
        ends.setdefault(job, []).append((trial / "evaluation.json").stat().st_mtime)
    each = statistics.median((max(times) - min(times)) / (len(times) - 1) for times in ends.values())
    print(
        f"{sum(map(len, ends.values()))} trials took {len(jobs)} jobs, of which {len(ends)} trained, "
        f"and {seconds:.0f} s. Within a job, one more trial takes {each:.2f} s."
    )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (dry_run, fixed_cost, cluster)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    for name in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))
