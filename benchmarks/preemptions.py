"""Preempts the jobs of a sweep again and again on the test cluster, and checks that nothing is lost without retries."""

import argparse
import collections
import contextlib
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

from ortsweep.cli.init import init
from ortsweep.jobs.prepare import prepare
from ortsweep.jobs.train import train
from ortsweep.jobs.train_on_slurm import newest_update
from ortsweep.store.attempts import attempts_of
from ortsweep.sweep.expand import plan_sweep
from ortsweep.sweep.trial import Trial

CLUSTER = Path(__file__).resolve().parents[1] / "slurm/test-cluster"
SNAKEMAKE = [Path(sys.executable).with_name("snakemake"), "--profile", "slurm", "--retries", "0"]
CONFIG = {
    "model": {"factory": "ortsweep.models.vit:vit", "args": {"width": 16, "layers": 2, "heads": 2, "dropout": 0.1}},
    "data": {"train": "sklearn:digits"},
    "global_batch_size": 16,
    "num_updates": 6000,
    "training_optimizer_name": "Lamb",
    # The first two share a job.
    "sweep": {"trials": [{}, {"lr_params.initial_lr": 0.002}, {"data_parallel_size": 2}]},
}


def inside(*command: str | Path) -> str:
    return subprocess.run([CLUSTER, "exec", *command], capture_output=True, text=True, check=True).stdout


def running_rules() -> set[str]:
    comments = inside("squeue", "--noheader", "--states=RUNNING", "--format=%k").split()
    return {each.removeprefix("rule_").partition("_wildcards")[0] for each in comments if each.startswith("rule_")}


def updates(trials: list[Trial]) -> list[int]:
    files = (trial.folder / "metrics.csv" for trial in trials)
    return [path.read_text().count("\n") if path.exists() else 0 for path in files]


def preempt_until_done(snakemake: subprocess.Popen[bytes], trials: list[Trial], times: int) -> dict[str, int]:
    """Returns how often each rule's job was preempted. That comes as a job starts, or in the midst of training."""
    counts, dice = collections.Counter[str](), random.Random(0)
    while snakemake.poll() is None:
        if due := [rule for rule in running_rules() if counts[rule] < times and rule.startswith(("train", "eval"))]:
            before, until = updates(trials), time.monotonic() + dice.uniform(0, 1 if "evaluate" in due else 25)
            while time.monotonic() < until and sum(updates(trials)) < sum(before) + 50:
                time.sleep(0.05)
            counts.update(running_rules())
            inside("sbatch", "--wait", "-p", "urgent", "-N", "2", "--exclusive", "-o", "/dev/null", "--wrap", "true")
        time.sleep(0.2)
    return dict(counts)


def soak(partition: str, times: int) -> None:
    init(Path())
    Path("config.yaml").write_text(yaml.safe_dump(CONFIG))
    Path("slurm/site.yaml").write_text(yaml.safe_dump({"partition": partition, "time_limit": 30}))
    trials = list(plan_sweep(CONFIG).trials.values())
    command = [CLUSTER, "exec", *SNAKEMAKE, "--slurm-init-seconds-before-status-checks", "1"]
    with Path("snakemake.log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as snakemake:
        counts = preempt_until_done(snakemake, trials, times)
    if snakemake.returncode:
        sys.exit(Path("snakemake.log").read_text())
    for trial in trials:
        outcomes = [each.outcome for each in attempts_of(trial.paths)]
        prepare(local := trial.moved(Path("local")), Path("local"), 1)
        train(local)
        if local.paths.weights.read_bytes() != trial.paths.weights.read_bytes() or "failed" in outcomes:
            sys.exit(f"{trial.name} differs from an undisturbed run. Its attempts ended as {outcomes}.")
        print(f"{trial.name}: the same bits after {newest_update(trial)} updates, in the attempts {outcomes}")
    print(f"Preemptions in the partition {partition}: {counts}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--partition", choices=["grace", "main", "spot"], default="grace")
    parser.add_argument("--times", type=int, default=10)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch, contextlib.chdir(scratch):
        Path().chmod(0o755)
        os.environ["ORTSWEEP_TEST_CLUSTER"] = f"{scratch}/cluster"
        subprocess.run([CLUSTER, "start"], check=True)
        try:
            soak(arguments.partition, arguments.times)
        finally:
            subprocess.run([CLUSTER, "stop"], check=True)
