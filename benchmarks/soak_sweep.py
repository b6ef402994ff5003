"""Kills a sweep's workers, or all of its processes, at seeded random moments. Each trial must end as it does alone."""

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
from pathlib import Path

import psutil
import yaml

from ortsweep import SNAKEFILE
from ortsweep.files import remove
from ortsweep.jobs.attempts import is_running
from ortsweep.store import records
from ortsweep.store.attempts import attempts_of
from ortsweep.sweep.expand import plan_sweep
from ortsweep.sweep.trial import Trial

KILLS_IN_A_SWEEP = 8
CONFIG = {
    "model": {"factory": "ortsweep.models.vit:vit", "args": {"width": 16, "layers": 2, "heads": 2, "dropout": 0.1}},
    "data": {"train": "sklearn:digits"},
    "batch_size": 16,
    "num_updates": 400,
    "evaluation_period": 50,
    "checkpoints_dir": "saved",
    "checkpoint_period": 10,
    "sweep": {
        "grid": {"training_optimizer_name": ["Adam", "Lamb"], "lr_params.initial_lr": [1e-3, 3e-3, 1e-2]},
        "halving": {"stops": [0.5], "keep": 0.5},
    },
}
COMMAND = [sys.executable, "-m", "snakemake", "-s", str(SNAKEFILE), "--configfile", "my.yaml", "-c2", "--nolock"]


def outcome_of(trials: list[Trial]) -> dict[str, object]:
    """Then clears the trials away."""
    found: dict[str, object] = {}
    for trial in trials:
        weights = trial.paths.weights if trial.paths.weights.exists() else trial.paths.stopped_weights
        rows = [row | {"seconds": 0} for row in records.read_rows(trial.folder / records.METRICS)]
        found[trial.name] = weights.name, weights.read_bytes(), rows, (trial.folder / records.EVALUATIONS).read_text()
    for folder in ("saved", "results/trials", "results/search"):
        remove(Path(folder))
    return found


def run_with_kills(trials: list[Trial], kills: int, dice: random.Random, done: collections.Counter[str]) -> None:
    """A trial whose process dies twice in a row would count as failed, so only first tries are killed."""
    goal, status = done.total() + kills, None
    while status != 0:
        with Path("snakemake.log").open("w") as log:
            sweep = subprocess.Popen(COMMAND, stdout=log, stderr=log, start_new_session=True)
        while (status := sweep.poll()) is None:
            time.sleep(dice.uniform(0, 0.8))
            tries = [attempts_of(trial.paths)[-2:] for trial in trials]
            running = [each for each in tries if each and is_running(each[-1])]
            if done.total() < goal and running and all(len(x) == 1 or x[0].outcome == "finished" for x in running):
                victim = dice.choices(["a worker", "the nursery and a worker", "everything"], [3, 1, 1])[0]
                with contextlib.suppress(psutil.NoSuchProcess):
                    worker = psutil.Process(dice.choice(running)[-1].process[0])
                    if victim == "everything":
                        os.killpg(sweep.pid, signal.SIGKILL)
                    elif victim != "a worker" and (parent := worker.parent()) and parent.ppid() == sweep.pid:
                        parent.kill()
                    worker.kill()
                done[victim] += 1
        if status not in (0, -signal.SIGKILL):
            sys.exit(Path("snakemake.log").read_text()[-4000:])


def soak(kills: int, seed: int) -> None:
    Path("my.yaml").write_text(yaml.safe_dump(CONFIG))
    trials, dice = list(plan_sweep(CONFIG).trials.values()), random.Random(seed)
    subprocess.run(COMMAND, env=os.environ | {"ORTSWEEP_FORKS": "0"}, capture_output=True, check=True)
    expected, done, sweeps = outcome_of(trials), collections.Counter[str](), 0
    while done.total() < kills:
        run_with_kills(trials, min(KILLS_IN_A_SWEEP, kills - done.total()), dice, done)
        sweeps += 1
        if differing := [name for name, found in outcome_of(trials).items() if found != expected[name]]:
            sys.exit(f"In sweep {sweeps} of seed {seed}, {', '.join(differing)} ended otherwise than alone.")
    print(f"{sweeps} sweeps with {done.total()} kills all ended with the same bits: {dict(sorted(done.items()))}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        soak(arguments.kills, arguments.seed)
