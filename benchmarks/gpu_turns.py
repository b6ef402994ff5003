"""What a contender does in its process: it compiles, loads its model, and takes turns with the GPU to itself."""

import contextlib
import gc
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
from gpu_rivals import Rival, is_compiled_whole

# Our contenders, with their names in the table and their settings.
OURS: dict[str, tuple[str, dict[str, Any]]] = {
    "ortsweep": ("ortsweep", {}),
    "nondeterministic": ("ortsweep, `deterministic: false`", {"deterministic": False}),
    "unfused": ("ortsweep, `fused_regions: false`", {"fused_regions": False}),
}
RIVALS = {"eager": "PyTorch, eager", "compiled": "PyTorch, compiled"}
GB_OF_A_PLACE = 10  # of the GPU's memory, which is about what two layers take
_LEAST_SECONDS = 1.0  # that are timed in a turn on a GPU


class Start(NamedTuple):
    compiling_seconds: float
    trained_weights: int


class Timing(NamedTuple):
    seconds: float  # of a pass over all batches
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
def room_on_the_gpu(arguments: Namespace, places: int = 1) -> Iterator[None]:
    """Waits for them. They are locks on files, which a process that crashes gives up."""
    with contextlib.ExitStack() as held:
        with FileLock("queue.lock"):
            locks = [FileLock(f"place-{number}.lock", timeout=0) for number in range(arguments.places)]
            while (lacking := min(places, len(locks)) - sum(each.is_locked for each in locks)) > 0:
                for lock in (each for each in locks if lacking and not each.is_locked):
                    with contextlib.suppress(Timeout):
                        held.enter_context(lock)
                        lacking -= 1
                time.sleep(0.1 * bool(lacking))
        yield
        _return_memory()


def _settings(name: str, arguments: Namespace) -> dict[str, Any]:
    return {"device": arguments.device, **OURS[name][1]}


def prepare_for_all(job: Job, arguments: Namespace) -> None:
    """The guard runs on the GPU, with the whole model."""
    files = model_folder(job).glob("*.safetensors")
    places = 1 + sum(each.stat().st_size for each in files) // (GB_OF_A_PLACE * 10**9)
    for name in (name for name in arguments.contenders if name in OURS):
        build(job, **_settings(name, arguments))
        with room_on_the_gpu(arguments, places):
            prepare(job, threads=arguments.threads, **_settings(name, arguments))


def _maker(job: Job, name: str, arguments: Namespace, hollow: bool = False) -> Callable[[], Ours | Rival]:
    """Does at once what needs no GPU."""
    if name in OURS:
        trial = prepare(job, hollow=hollow, **_settings(name, arguments))
        return lambda: Ours(trial)
    folder = model_folder(job, hollow)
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
    """Fills the caches of kernels from a model that takes little room. Returns how much longer its first pass took."""
    job = job if is_compiled_whole(job) else job.shallow()
    with FileLock(f"{job.name}.lock") if name in OURS else contextlib.nullcontext():  # ours share their results
        make = _maker(job, name, arguments, hollow=True)
    with room_on_the_gpu(arguments):
        (first, _), (second, _) = itertools.islice(_passes(job, make().update), 2)
    return max(first - second, 0)


def get_ready(job: Job, name: str, arguments: Namespace) -> Callable[[], Any]:
    """Compiles. The function that it returns first loads the model and returns a `Start`, and then takes turns."""
    caches = Path(arguments.caches, f"{job.name}-{name}")  # so that none is spared work by another
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=str(caches), TRITON_CACHE_DIR=str(caches / "triton"))
    torch.set_num_threads(1 if arguments.device == "cuda" else arguments.threads)
    return _steps(job, name, arguments, _rehearse(job, name, arguments)).__next__


def _steps(job: Job, name: str, arguments: Namespace, compiling_seconds: float) -> Iterator[Start | Timing]:
    contender, on_gpu = _maker(job, name, arguments)(), arguments.device == "cuda"
    passes = _passes(job, contender.update)
    step: Start | Timing = Start(compiling_seconds, contender.trained_weights)
    while True:
        contender.make_room()
        _return_memory()
        yield step
        contender.come_back()
        # Untimed passes meet every shape. We record a CUDA graph for each, at the latest when it comes again.
        (_, first_losses), *_ = itertools.islice(passes, 2 if name in OURS else 1)
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        timed = [next(passes)]
        while on_gpu and sum(seconds for seconds, _ in timed) < _LEAST_SECONDS:
            timed.append(next(passes))
        peak_gb = torch.cuda.max_memory_reserved() / 2**30 if on_gpu else 0.0
        step = Timing(statistics.median(seconds for seconds, _ in timed), peak_gb, first_losses, timed[-1][1])
