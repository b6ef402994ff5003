"""Times a whole update (batch, forward, backward, clip, Adam) in ortsweep and in PyTorch, on the same model.

Each contender has a process of its own, for its memory and its thread pools. They take turns, so that all meet the
same noise, and each ratio is the median of the ratios within a round, with their quartiles. The last column is the
arithmetic that ortsweep's dense layers really do, over the time of the whole update, as a share of the machine's best
rate on large matrices. For a quick look at one row:

    benchmarks/training.py --models smollm2-2x128 --contenders ortsweep eager --rounds 3
"""

import argparse
import contextlib
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from contenders import MODELS, learner_for, prepare, pytorch_update, samples_for, trial_for, update_of
from products import OPERATIONS, dense_operations, fastest_product
from turns import PROCESSES, Contender, Turn, run_rounds

# ONNX Runtime with and without the native kernels, the torch executor, and PyTorch itself.
RIVALS = ("eager", "compiled")
CONTENDERS = ("ortsweep", "portable", "torch", *RIVALS)
OF_PRETRAINED = ("ortsweep", *RIVALS)  # each takes gigabytes, and all are in memory together


def peak_memory_mb() -> float:
    # Unlike getrusage's figure, this one does not count the parent's memory.
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return int(line.split()[1]) / 1024


def is_pretrained(name: str) -> bool:
    return "huggingface" in MODELS[name][0]


def trial_of(name: str, contender: str) -> Any:
    """Unshuffled, so that every batch has the same number of tokens."""
    return trial_for(name, executor="torch" if contender == "torch" else "onnxruntime", shuffle_data=False)


def prepare_and_count(name: str, contenders: Sequence[str], threads: int) -> int:
    prepare(name, threads)
    samples = samples_for(name)
    mask = samples.get("attention_mask", np.ones(1))
    if not mask.all():  # as in the workflow, padding is skipped only with the guard's consent
        from ortsweep.jobs.guard import guard

        for trial in (trial_of(name, each) for each in contenders if each not in RIVALS):
            guard(trial, threads)
    labels_per_sample = np.count_nonzero(samples["labels"] >= 0) / len(samples["labels"])
    return dense_operations(trial_of(name, "ortsweep"), mask.mean(), labels_per_sample)


def make_products(threads: int) -> Callable[[], Turn]:
    seconds = fastest_product(threads)

    def turn() -> Turn:
        fastest = seconds()
        time.sleep(0.05)
        return fastest, peak_memory_mb()

    return turn


def make(name: str, contender: str, threads: int, seconds: float) -> Callable[[], Turn]:
    if contender in RIVALS:
        update = pytorch_update(name, threads, compiled=contender == "compiled")
    else:
        update = update_of(learner_for(trial_of(name, contender), threads, portable=contender == "portable"))
    numbers = itertools.count(1)
    at_least = 1 if is_pretrained(name) else 3  # updates in a turn
    for number in itertools.islice(numbers, max(at_least, 2)):
        update(number)

    def turn() -> Turn:
        times: list[float] = []
        while len(times) < at_least or sum(times) < seconds:
            start = time.perf_counter()
            update(next(numbers))
            times.append(time.perf_counter() - start)
        time.sleep(0.05)  # lets this process's threads stop spinning
        return statistics.median(times), peak_memory_mb()

    return turn


def compare(name: str, arguments: argparse.Namespace) -> None:
    labels = arguments.contenders or (OF_PRETRAINED if is_pretrained(name) else CONTENDERS)
    with PROCESSES.Pool(1) as pool:
        operations = pool.apply(prepare_and_count, (name, labels, arguments.threads))
    contenders = {}
    for label in labels:
        contenders[label] = Contender(make, name, label, arguments.threads, arguments.seconds)
        contenders[label].await_start()
    (products := Contender(make_products, arguments.threads)).await_start()
    run_rounds([*contenders.values(), products], arguments.rounds)
    rate = OPERATIONS / products.seconds
    rivals = [rival for rival in RIVALS if rival in contenders]
    for label, each in contenders.items():
        ratios = "  ".join(f"{each.speed_beside(contenders[rival])} {rival}" for rival in rivals)
        share = f"{operations / each.seconds / rate:4.0%} of {rate / 1e9:.0f} GFLOP/s" if label == "ortsweep" else ""
        figures = f"{1e3 * each.seconds:8.2f} ms  {each.turns[-1][1]:5.0f} MB  {ratios}  {share}"
        print(f"{name:16} {label:9} {figures}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, help="by default all that fit in memory")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--seconds", type=float, default=0.3, help="of one turn")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the artifacts for the next run")
    arguments = parser.parse_args()
    if arguments.rounds < 2:
        parser.error("quartiles need at least 2 rounds")
    if vectors := os.environ.get("ATEN_CPU_CAPABILITY"):  # Inductor would reuse code of another width, and crash
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", f"{tempfile.gettempdir()}/torchinductor_{vectors}")
    if arguments.keep:
        arguments.keep.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(arguments.keep or scratch):
        for name in arguments.models:
            compare(name, arguments)


if __name__ == "__main__":
    main()
