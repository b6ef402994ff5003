"""Compares `ortsweep plan` with every layout and micro-batch as it really runs on this machine.

With --megabits, it runs in a network namespace of its own whose loopback is that slow. That needs root and iproute2.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from ortsweep.cli.plan import plan
from ortsweep.data.shards.pb import ShardWriter
from ortsweep.jobs.prepare import prepare
from ortsweep.parallel import Backend, launch
from ortsweep.parallel.mesh import Mesh
from ortsweep.report.layouts import label_of
from ortsweep.store.programs import load_program
from ortsweep.sweep.trial import Trial
from ortsweep.training.learner import Learner

CONFIG = {
    "model": {"factory": "ortsweep.models.gpt:gpt", "args": {"layers": 4, "heads": 4, "width": 128}},
    "train_data_dir": "train",
    "global_batch_size": 16,
    "num_updates": 100,
    "training_optimizer_name": "Lamb",
}
ROUNDS, UPDATES = 5, 4
FAR_BEHIND = 1.5  # a layout that takes so many times as long as the fastest is timed only once


def seconds_of(backend: Backend, trial: Trial, threads: int) -> float:
    import torch

    settings, times = trial.settings, []
    torch.set_num_threads(threads)
    mesh = Mesh(
        backend, settings.data_parallel_size, settings.horizontal_parallel_size, settings.pipeline_parallel_size
    )
    learner = Learner(settings, trial.inputs, load_program(trial.inputs.artifacts), threads, mesh)
    for update in range(1, 2 + UPDATES):
        start = time.perf_counter()
        learner.compute_gradients(update)
        learner.apply_gradients(update)
        backend.all_reduce(mean := torch.tensor([(time.perf_counter() - start) / backend.size]))
        times.append(mean.item())
        if update > 1 and times[-1] > 1:
            break
    return statistics.median(times[1:])


def in_turns(backend: Backend, trials: list[Trial], threads: int) -> list[float]:
    times = [[seconds_of(backend, trial, threads)] for trial in trials]
    for _ in range(ROUNDS - 1):
        for trial, own in zip(trials, times, strict=True):
            if own[0] < FAR_BEHIND * min(each[0] for each in times):
                own.append(seconds_of(backend, trial, threads))
    return list(map(statistics.median, times))


def compare(ranks: int) -> None:
    cores, start = len(os.sched_getaffinity(0)), time.perf_counter()
    forecasts = plan(Trial.from_config(CONFIG), ranks, cores, True, None, None, False)
    planning = time.perf_counter() - start
    trials = [each.trial.moved(Path("results")) for each in forecasts]
    for trial in {each.inputs.artifacts: each for each in trials}.values():
        prepare(trial, Path("results"), cores)
    measured = launch(in_turns, trials, max(1, cores // ranks), ranks=ranks, preload=["ortsweep.training.run"])[0]
    for place in sorted({*range(5), *np.argsort(measured)[:5]}):
        name = f"{label_of(trials[place])}, micro-batch {trials[place].settings.batch_size}"
        print(f"  {place + 1:2} {name:36} forecast {forecasts[place].seconds:.3f} s, measured {measured[place]:.3f} s")
    error = statistics.median(abs(each.seconds / real - 1) for each, real in zip(forecasts, measured, strict=True))
    print(
        f"{ranks} ranks, {len(trials)} candidates, planned in {planning:.0f} s: the first choice takes "
        f"{measured[0] / min(measured):.2f} times as long as the fastest. The median error is {error:.0%}.",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--megabits", type=int, help="in a second, which all ranks share")
    arguments = parser.parse_args()
    if arguments.megabits:
        slow = f"ip link set lo up && tc qdisc add dev lo root tbf rate {arguments.megabits}mbit burst 128kb latency 2s"
        again = [sys.executable, __file__, "--ranks", *map(str, arguments.ranks)]
        sys.exit(subprocess.call(["unshare", "--net", "sh", "-c", f'{slow} && exec "$@"', "-", *again]))
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        text = np.random.default_rng(0).integers(0, 65, (256, 65))
        ShardWriter(Path("train")).write({"input_ids": text[:, :-1], "labels": text[:, 1:]})
        for count in arguments.ranks:
            compare(count)
