"""Times whole updates in bfloat16, in ortsweep and in the best of PyTorch. It needs no network.

An update is the batch, both passes, clipping, the optimizer, and reading the loss. All jobs are prepared and all
contenders compile side by side. Then each job's contenders take turns, while nothing else runs.
"""

import argparse
import contextlib
import importlib.util
import os
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from gpu_jobs import JOBS, Job
from gpu_report import faults, table
from gpu_rivals import packages_for
from gpu_turns import GB_TO_REHEARSE, OURS, RIVALS, get_ready, prepare_for_all
from turns import PROCESSES, Contender
from watching import empty_cache

_GB_OF_A_PROCESS = 0.6  # that CUDA takes of the GPU's memory


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=[name for name, job in JOBS.items() if job.is_main])
    parser.add_argument("--contenders", nargs="+", choices=[*RIVALS, *OURS], default=[*RIVALS, "ortsweep"])
    parser.add_argument("--small", action="store_true", help="tiny models, which show only that it runs")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads(), help="that all jobs share")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the models and artifacts for the next run")
    parser.add_argument("--only-prepare", action="store_true", help="write those into --keep, and time nothing")
    arguments = parser.parse_args()
    if arguments.only_prepare and not arguments.keep:
        parser.error("--only-prepare needs --keep.")
    if min(arguments.rounds, arguments.threads) < 1:
        parser.error("--rounds and --threads must be at least 1.")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device. To see that the benchmark runs, use --device cpu --small.")
    if arguments.device == "cpu" and not arguments.small:
        parser.error("--device cpu needs --small, since a CPU lacks the rivals' kernels.")
    arguments.jobs = [JOBS[name].shrunk() if arguments.small else JOBS[name] for name in dict.fromkeys(arguments.jobs)]
    arguments.contenders = [name for name in [*RIVALS, *OURS] if name in arguments.contenders]
    if RIVALS.keys() & arguments.contenders and not arguments.only_prepare:
        needed = {module for job in arguments.jobs for module in packages_for(job, arguments.device)}
        if missing := sorted(name.replace("_", "-") for name in needed if not importlib.util.find_spec(name)):
            parser.error(
                f"The rivals would be weaker than they can be. Run `{sys.executable} -m pip install "
                f"--constraint envs/constraints.txt {' '.join(missing)}`, or `make pack-gpu` where there is a network."
            )
    arguments.threads = max(arguments.threads // len(arguments.jobs), 1)
    return arguments


def free_gb(arguments: argparse.Namespace) -> int:
    """Returns what those who get ready can share of the GPU's memory. A CPU takes one of them for each core."""
    if arguments.device == "cpu":
        return GB_TO_REHEARSE * len(os.sched_getaffinity(0))
    processes = len(arguments.jobs) * (len(arguments.contenders) + 1)
    return max(int(torch.cuda.get_device_properties().total_memory / 2**30 - _GB_OF_A_PROCESS * processes), 1)


def of_survivors(
    contenders: dict[str, Contender], step: Callable[[Contender], Any], at_once: int = 1
) -> dict[str, Any]:
    """Returns what the step gives for each. One whose process has ended, and said why, leaves `contenders`."""
    with ThreadPoolExecutor(at_once) as pool:
        steps = {name: pool.submit(step, each) for name, each in contenders.items()}
    for name in (name for name, each in steps.items() if isinstance(each.exception(), EOFError | ConnectionError)):
        del contenders[name]
    return {name: steps[name].result() for name in contenders}


def compete(job: Job, contenders: dict[str, Contender], arguments: argparse.Namespace) -> list[str]:
    """Prints the job's table, and returns what went wrong."""
    starts = of_survivors(contenders, Contender.ask, at_once=len(arguments.contenders))
    for _ in range(arguments.rounds):
        of_survivors(contenders, Contender.take_turn)
    of_survivors(contenders, Contender.finish, at_once=len(arguments.contenders))
    results = {name: (starts[name], each.turns) for name, each in contenders.items()}
    print(table(job, results))
    failed = [f"{name} failed on {job.name}." for name in arguments.contenders if name not in contenders]
    return failed + faults(job, results)


def run(arguments: argparse.Namespace) -> list[str]:
    """Returns what went wrong."""
    start, jobs = time.monotonic(), arguments.jobs
    names = [] if arguments.only_prepare else arguments.contenders
    preparations = [PROCESSES.Process(target=prepare_for_all, args=(job, arguments)) for job in jobs]
    for each in preparations:
        each.start()
    started = [{name: Contender(get_ready, job, name, arguments) for name in names} for job in jobs]
    for preparation, contenders in zip(preparations, started, strict=True):
        preparation.join()
        of_survivors(contenders, Contender.await_start)
    found = [
        f"{job.name} could not be prepared." for job, each in zip(jobs, preparations, strict=True) if each.exitcode
    ]
    print(f"Preparing and compiling took {time.monotonic() - start:.0f} s.")
    for job, contenders in zip(jobs, started, strict=True) if names else ():
        found += compete(job, contenders, arguments)
        print(f"\nThat is after {time.monotonic() - start:.0f} s.")
    return found


def main() -> None:
    arguments = parse_arguments()
    sys.stdout.reconfigure(line_buffering=True)
    arguments.free_gb = free_gb(arguments)
    card = torch.cuda.get_device_name() if arguments.device == "cuda" else "A CPU, without Liger and flash attention"
    print(f"{card}, torch {torch.__version__}")
    # Each contender's Inductor would otherwise start a process for every core.
    os.environ.update(HF_HUB_OFFLINE="1", TORCHINDUCTOR_COMPILE_THREADS=str(arguments.threads))
    with tempfile.TemporaryDirectory() as arguments.caches, empty_cache():
        (folder := arguments.keep or Path(arguments.caches)).mkdir(parents=True, exist_ok=True)
        with contextlib.chdir(folder):
            if found := run(arguments):
                sys.exit("\n".join(found))


if __name__ == "__main__":
    main()
