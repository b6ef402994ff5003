"""Times a whole update (batch, forward, backward, clip, Adam) in ortsweep and in PyTorch, on the same model.

Each contender has a process of its own, for its memory and its thread pools. They take turns, so that all meet the
same noise, and each ratio is the median of the ratios within a round.
"""

import argparse
import contextlib
import multiprocessing
import os
import statistics
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path

from contenders import MODELS, ortsweep_update, prepare, pytorch_update, trial_for

CONTENDERS = ("ortsweep", "portable", "eager", "compiled")


def peak_memory_mb() -> float:
    # Unlike getrusage's figure, this one does not count the parent's memory.
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return int(line.split()[1]) / 1024


def work(name: str, contender: str, threads: int, seconds: float, parent: Connection) -> None:
    if contender in ("eager", "compiled"):
        update = pytorch_update(name, threads, compiled=contender == "compiled")
    else:
        update = ortsweep_update(trial_for(name), threads, portable=contender == "portable")
    for number in range(1, 4):
        update(number)
    parent.send(None)
    while parent.recv():
        times: list[float] = []
        while len(times) < 3 or sum(times) < seconds:
            number, start = number + 1, time.perf_counter()
            update(number)
            times.append(time.perf_counter() - start)
        time.sleep(0.05)  # lets this process's threads stop spinning
        parent.send((statistics.median(times), peak_memory_mb()))


def compare(name: str, arguments: argparse.Namespace) -> None:
    processes = multiprocessing.get_context("spawn")
    with processes.Pool(1) as pool:
        pool.apply(prepare, (name, arguments.threads))
    workers = {}
    for contender in arguments.contenders:
        workers[contender], theirs = processes.Pipe()
        processes.Process(target=work, args=(name, contender, arguments.threads, arguments.seconds, theirs)).start()
        theirs.close()
        workers[contender].recv()

    def turn(worker: Connection) -> tuple[float, float]:
        worker.send(True)
        return worker.recv()

    rounds = [{contender: turn(worker) for contender, worker in workers.items()} for _ in range(arguments.rounds)]
    for worker in workers.values():
        worker.send(False)
    medians = {contender: statistics.median(each[contender][0] for each in rounds) for contender in workers}
    baseline = min((each for each in ("eager", "compiled") if each in medians), key=medians.__getitem__)
    for contender in workers:
        low, middle, high = statistics.quantiles([each[baseline][0] / each[contender][0] for each in rounds])
        print(
            f"{name:7} {contender:9} {1e3 * medians[contender]:8.2f} ms  {rounds[-1][contender][1]:5.0f} MB  "
            f"{middle:.2f}x {baseline} (quartiles {low:.2f} to {high:.2f})",
            flush=True,
        )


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
