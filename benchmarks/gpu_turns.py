"""What a contender does in its process: it compiles, loads its model, and takes turns with the GPU to itself."""

import contextlib
import gc
import importlib
import itertools
import math
import os
import statistics
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from contenders import learner_for, update_of
from filelock import FileLock, Timeout
from gpu_jobs import Job, build, model_folder, prepare
from gpu_rivals import Rival, is_compiled_whole, packages_for

from ortsweep.optim.native import kernels_for

# Our contenders, with their names in the table and their settings.
OURS: dict[str, tuple[str, dict[str, Any]]] = {
    "ortsweep": ("ortsweep", {}),
    "nondeterministic": ("ortsweep, `deterministic: false`", {"deterministic": False}),
    "unfused": ("ortsweep, `fused_regions: false`", {"fused_regions": False}),
}
RIVALS = {"eager": "PyTorch, eager", "compiled": "PyTorch, compiled"}
GB_TO_REHEARSE = 10  # of the GPU's memory
_LEAST_SECONDS = 1.0  # that are timed in a turn on a GPU


class Start(NamedTuple):
    compiling_seconds: float
    loading_seconds: float
    trained_weights: int


class Timing(NamedTuple):
    seconds: float  # of a pass over all batches
    warming_seconds: float  # that the untimed passes took beyond that
    peak_gb: float
    first_losses: list[float]  # of the turn's first pass
    last_losses: list[float]


class Ours:
    def __init__(self, trial: Any) -> None:
        learner = learner_for(trial, torch.get_num_threads())
        self.update, self.make_room = update_of(learner), learner.runner.executor.release_memory
        self.trained_weights = sum(map(math.prod, learner.program.trainable.values()))

    def come_back(self) -> None:
        """Its weights stay on the GPU."""


@contextlib.contextmanager
def room_on_the_gpu(arguments: Namespace, gigabytes: float) -> Iterator[None]:
    """Waits for it. Each GB is a lock on a file, which a process that crashes gives up."""
    locks = [FileLock(Path(arguments.caches, f"gb-{number}.lock"), timeout=0) for number in range(arguments.free_gb)]
    lacking = min(math.ceil(gigabytes), len(locks))
    with contextlib.ExitStack() as held:
        with FileLock(Path(arguments.caches, "queue.lock")):
            while lacking:
                for lock in (each for each in locks if lacking and not each.is_locked):
                    with contextlib.suppress(Timeout):
                        held.enter_context(lock)
                        lacking -= 1
                time.sleep(0.2 * bool(lacking))
        yield
        _return_memory()


def _settings(name: str, arguments: Namespace) -> dict[str, Any]:
    return {"device": arguments.device, **OURS[name][1]}


def prepare_for_all(job: Job, arguments: Namespace) -> None:
    """The guard runs on the GPU, with the whole model."""
    stored_gb = sum(each.stat().st_size for each in model_folder(job).glob("*.safetensors")) / 2**30
    gigabytes = 2 + stored_gb * (0.5 if job.quantization == "nf4" else 1.2 if job.lora else 6)
    for name in (name for name in arguments.contenders if name in OURS):
        build(job, **_settings(name, arguments))
        with room_on_the_gpu(arguments, gigabytes):
            prepare(job, threads=arguments.threads, **_settings(name, arguments))


def _maker(job: Job, name: str, arguments: Namespace, hollow: bool = False) -> Callable[[], Ours | Rival]:
    """Does at once what takes no room on the GPU, and what a machine does only once."""
    if name in OURS:
        kernels_for(arguments.device)
        trial = prepare(job, hollow=hollow, **_settings(name, arguments))
        return lambda: Ours(trial)
    folder = model_folder(job, hollow)
    for module in packages_for(job, arguments.device):
        importlib.import_module(module)
    return lambda: Rival(job, folder, arguments.device, compiled=name == "compiled")


def _passes(job: Job, update: Callable[[int], float]) -> Iterator[tuple[float, list[float]]]:
    """Yields the seconds and the losses of each pass over the batches. Reading a loss waits for the GPU."""
    for first in itertools.count(1, job.batches):
        start = time.perf_counter()
        losses = [update(number) for number in range(first, first + job.batches)]
        yield time.perf_counter() - start, losses


def _return_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _rehearse(job: Job, name: str, arguments: Namespace) -> float:
    """Fills the caches of kernels from a model that takes little room. Returns the seconds beyond those of a pass."""
    job = job if name == "compiled" and is_compiled_whole(job) else job.shallow()
    with FileLock(f"{job.name}.lock") if name in OURS else contextlib.nullcontext():  # ours share their results
        make = _maker(job, name, arguments, hollow=True)
    with room_on_the_gpu(arguments, GB_TO_REHEARSE):
        start = time.perf_counter()
        _, (second, _) = itertools.islice(_passes(job, make().update), 2)
        return max(time.perf_counter() - start - 2 * second, 0)


def get_ready(job: Job, name: str, arguments: Namespace) -> Callable[[], Any]:
    """Compiles. The function that it returns first loads the model and returns a `Start`, and then takes turns."""
    caches = Path(arguments.caches, f"{job.name}-{name}")  # so that none is spared work by another
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=str(caches), TRITON_CACHE_DIR=str(caches / "triton"))
    torch.set_num_threads(1 if arguments.device == "cuda" else arguments.threads)
    return _steps(job, name, arguments, _rehearse(job, name, arguments)).__next__


def _steps(job: Job, name: str, arguments: Namespace, compiling_seconds: float) -> Iterator[Start | Timing]:
    make, on_gpu = _maker(job, name, arguments), arguments.device == "cuda"
    start, contender = time.perf_counter(), make()
    passes = _passes(job, contender.update)
    step: Start | Timing = Start(compiling_seconds, time.perf_counter() - start, contender.trained_weights)
    while True:
        contender.make_room()
        _return_memory()
        yield step
        contender.come_back()
        # Untimed passes meet every shape. We record CUDA graphs anew after the largest, so we need two.
        untimed = [*itertools.islice(passes, 2 if name in OURS else 1)]
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        timed = [next(passes)]
        while on_gpu and sum(seconds for seconds, _ in timed) < _LEAST_SECONDS:
            timed.append(next(passes))
        peak_gb = torch.cuda.max_memory_reserved() / 2**30 if on_gpu else 0.0
        steady = statistics.median(seconds for seconds, _ in timed)
        warming = max(sum(seconds - steady for seconds, _ in untimed), 0)
        step = Timing(steady, warming, peak_gb, untimed[0][1], timed[-1][1])
