"""Kills one rank or the whole job at seeded random moments, and checks that every run still ends with the same bits."""

import argparse
import collections
import contextlib
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from ortsweep.checkpoint.format import Checkpoint
from ortsweep.files import remove
from ortsweep.jobs.prepare import prepare
from ortsweep.store import records
from ortsweep.sweep.trial import Trial

UPDATES, KILLS_IN_A_RUN = 240, 5
CONFIG = {
    "model": {"factory": "ortsweep.models.vit:vit", "args": {"width": 16, "layers": 2, "heads": 2, "dropout": 0.1}},
    "data": {"train": "sklearn:digits"},
    "global_batch_size": 16,
    "batch_size": 4,
    "num_updates": UPDATES,
    "training_optimizer_name": "Lamb",
    "lr_params": {"warmup_mode": "Cosine", "warmup_ratio": 0.1},
    "data_parallel_size": 2,
    "deepspeed_zero": {"stage": 1},
    "sharding": {"communication_backend": "gloo"},
    "evaluation_period": 20,
    "checkpoints_dir": "saved",
    "checkpoint_period": 2,
    "max_num_checkpoints": 60,
    "retention": {"keep_last": 1},
}
JOB = """
import sys
from ortsweep.sweep.trial import Trial
from ortsweep.jobs.train import train
trial = Trial.load(sys.argv[1])
train(trial)
from ortsweep.jobs.evaluate import evaluate
from ortsweep.jobs.prune import prune
evaluate(trial)
print("pruning", flush=True)
prune(trial)
"""


def start(trial: Trial) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-c", JOB, str(trial.paths.config)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)


def spin_until(condition: Callable[[], object], job: subprocess.Popen[bytes]) -> None:
    while not condition() and job.poll() is None:
        time.sleep(0.001)


def kill_at(moment: str, trial: Trial, dice: random.Random) -> str | None:
    """Returns what was killed, or None if the job ended first."""
    saved = Path("saved", trial.name)

    def newest() -> int:
        return max((each.update for each in Checkpoint.all_in(saved)), default=0)

    job, victim, goal = start(trial), "the job", newest() + dice.randint(2, UPDATES // KILLS_IN_A_RUN)
    if moment == "starting":
        time.sleep(dice.uniform(0.2, 3))
    elif moment == "pruning":
        assert job.stdout and job.stdout.readline()
        count = len(Checkpoint.all_in(saved)) - dice.randint(1, 5)
        spin_until(lambda: len(list(saved.iterdir())) <= count, job)
    else:
        spin_until(lambda: newest() >= goal, job)
        victim = dice.choice(["a rank", "the job"])
    processes = [psutil.Process(job.pid), *psutil.Process(job.pid).children(True)] if job.poll() is None else []
    if moment == "saving":
        spin_until(lambda: any(saved.glob(".*.partial")), job)
    time.sleep(dice.uniform(0, 0.02) * (moment == "training"))
    for process in processes if victim == "the job" else dice.sample(processes[2:], len(processes[2:3])):
        with contextlib.suppress(psutil.NoSuchProcess):
            os.kill(process.pid, signal.SIGKILL)
    job.communicate()
    return victim if job.returncode else None


def outcome_of(trial: Trial) -> tuple[object, ...]:
    """Runs it to its end, and then clears it away."""
    job = start(trial)
    job.communicate()
    assert job.returncode == 0, f"see {trial.folder / 'attempts'}"
    rows = [row | {"seconds": 0} for row in records.read_rows(trial.folder / records.METRICS)]
    left = sorted(str(path) for folder in (Path("saved"), trial.paths.checkpoints) for path in folder.rglob("*"))
    outcome = (trial.folder / records.MODEL).read_bytes(), rows, (trial.folder / records.EVALUATIONS).read_text(), left
    for folder in (Path("saved"), trial.folder):
        remove(folder)
    trial.freeze()
    return outcome


def soak(kills: int, seed: int) -> None:
    trial, dice = Trial.from_config(CONFIG), random.Random(seed)
    prepare(trial, Path(trial.settings.output_dir), 1)
    trial.freeze()
    expected, done, runs = outcome_of(trial), collections.Counter[str](), 0
    while done.total() < kills:
        moments = ["saving", "training", *dice.choices(["starting", "saving", "training"], k=KILLS_IN_A_RUN - 3)]
        for moment in [*moments[: kills - done.total() - 1], "pruning"]:
            if victim := kill_at(moment, trial, dice):
                done[f"{victim} while {moment}"] += 1
        runs += 1
        for name, found, wanted in zip(
            ("weights", "metrics", "evaluations", "checkpoints"), outcome_of(trial), expected, strict=True
        ):
            if found != wanted:
                detail = f": {found}" if name == "checkpoints" else "."
                sys.exit(f"Run {runs} of seed {seed} ended with other {name} than the undisturbed run{detail}")
    print(f"{runs} runs with {done.total()} kills all ended with the same bits: {dict(sorted(done.items()))}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        soak(arguments.kills, arguments.seed)
