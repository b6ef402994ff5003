"""Times a whole update (batch, forward, backward, clip, Adam) in ortsweep and in PyTorch, on the same model.

Each contender has a process of its own, for its memory and its thread pools. They take turns, so that all meet the
same noise, and each ratio is the median of the ratios within a round, with their quartiles.
"""

import argparse
import contextlib
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from contenders import MODELS, learner_for, prepare, pytorch_update, trial_for, update_of
from turns import PROCESSES, Contender, Turn, run_rounds

# ONNX Runtime with and without the native kernels, the torch executor, and PyTorch itself.
CONTENDERS = ("ortsweep", "portable", "torch", "eager", "compiled")


def peak_memory_mb() -> float:
    # Unlike getrusage's figure, this one does not count the parent's memory.
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return int(line.split()[1]) / 1024


def make(name: str, contender: str, threads: int, seconds: float) -> Callable[[], Turn]:
    if contender in ("eager", "compiled"):
        update = pytorch_update(name, threads, compiled=contender == "compiled")
    else:
        trial = trial_for(name, executor="torch" if contender == "torch" else "onnxruntime")
        update = update_of(learner_for(trial, threads, portable=contender == "portable"))
    numbers = itertools.count(1)
    for number in itertools.islice(numbers, 3):
        update(number)

    def turn() -> Turn:
        times: list[float] = []
        while len(times) < 3 or sum(times) < seconds:
            start = time.perf_counter()
            update(next(numbers))
            times.append(time.perf_counter() - start)
        time.sleep(0.05)  # lets this process's threads stop spinning
        return statistics.median(times), peak_memory_mb()

    return turn


def compare(name: str, arguments: argparse.Namespace) -> None:
    with PROCESSES.Pool(1) as pool:
        pool.apply(prepare, (name, arguments.threads))
    contenders = {}
    for label in arguments.contenders:
        contenders[label] = Contender(make, name, label, arguments.threads, arguments.seconds)
        contenders[label].await_start()
    run_rounds(list(contenders.values()), arguments.rounds)
    rivals = [rival for rival in ("eager", "compiled") if rival in contenders]
    for label, each in contenders.items():
        ratios = "  ".join(f"{each.speed_beside(contenders[rival])} {rival}" for rival in rivals)
        print(f"{name:7} {label:9} {1e3 * each.seconds:8.2f} ms  {each.turns[-1][1]:5.0f} MB  {ratios}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--seconds", type=float, default=0.3, help="of one turn")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the artifacts for the next run")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(arguments.keep or scratch):
        for name in arguments.models:
            compare(name, arguments)


if __name__ == "__main__":
    main()
