"""Which trials share a SLURM job. A short one would otherwise spend longer in the queue than in training."""

import math
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ortsweep.files import read_record, write_record
from ortsweep.memory.prediction import GB, GPU_CONTEXT, predict
from ortsweep.slurm.geometry import uses_gpus
from ortsweep.slurm.site import Site
from ortsweep.store import products
from ortsweep.store.attempts import has_just_failed
from ortsweep.store.compiled import read_program
from ortsweep.sweep.trial import Trial

FORMAT_VERSION = 1
_SECONDS_OF_A_JOB = 300
_TRIALS_PER_GPU = 4  # at most, unless the site says otherwise. The job asks for memory for each
_SECONDS_OF_A_TRIAL, _SECONDS_OF_A_MICRO_BATCH = 1.0, 0.002
_FLOPS_OF_A_CPU_TASK, _FLOPS_OF_A_GPU = 5e10, 5e12


@dataclass(frozen=True)
class SharedJob:
    """Trials of one rank that train in one job, up to `at_once` at a time. Without a `stop` they are evaluated too."""

    trials: list[str]
    stop: float | None
    at_once: int
    # If it holds all that a search waits for: the name of the plan's file, and what that was made from.
    plan: str = ""
    wish: str = ""
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:10])  # no earlier run's job may pass for this one

    @staticmethod
    def file(output_dir: Path, identifier: str) -> Path:
        return output_dir / "shared_jobs" / f"{identifier}.json"

    def save(self, output_dir: Path) -> None:
        write_record(self.file(output_dir, self.id), FORMAT_VERSION, asdict(self))

    @classmethod
    def load(cls, output_dir: Path, identifier: str) -> "SharedJob":
        return cls(**read_record(cls.file(output_dir, identifier), FORMAT_VERSION))


def is_due(trial: Trial, stop: float | None) -> bool:
    """Whether a shared job has work to do for the trial. One that has just failed gets a job of its own."""
    if has_just_failed(trial.paths) or trial.paths.removal_mark.exists():
        return False
    return bool(products.training(trial, stop).fault() or (not stop and products.evaluation(trial).fault()))


def shared_jobs(site: Site, trials: Iterable[Trial], stop: float | None) -> list[SharedJob]:
    """Packs trials of one family. Those that are in none of the jobs get their own."""
    return [SharedJob(pack, stop, at_once) for pack, at_once in packs_of(site, trials, stop) if len(pack) > 1]


def packs_of(site: Site, trials: Iterable[Trial], stop: float | None) -> Iterator[tuple[list[str], int]]:
    """Yields the names of trials that fill a job, and how many may run at once.

    Long ones share a job only if the site says so, since each may well fill its GPU.
    """
    single = [x for x in trials if x.settings.ranks == 1 and not x.settings.is_perf_test and is_due(x, stop)]
    for has_gpus in (False, True):
        alike = [trial for trial in single if uses_gpus(site, trial) == has_gpus]
        at_once = min((_fitting_a_gpu(site, trial) for trial in alike), default=1) if has_gpus else 1
        for_sure = at_once if site.trials_per_gpu else 1
        seconds = {trial.name: (stop or 1) * _seconds(trial, has_gpus) for trial in alike}
        packs: list[list[str]] = [[]]
        for name in sorted(seconds, key=seconds.__getitem__):
            pack = packs[-1]
            is_long = sum(map(seconds.__getitem__, [*pack, name])) > for_sure * _SECONDS_OF_A_JOB
            if len(pack) >= for_sure and (is_long or len(pack) >= site.trials_per_job):
                packs.append([])
            packs[-1].append(name)
        yield from ((pack, min(at_once, len(pack))) for pack in packs if pack)


def _fitting_a_gpu(site: Site, trial: Trial) -> int:
    """Trials with the user's own metrics have a process each, whose gain nobody measures."""
    most = site.trials_per_gpu or (1 if trial.settings.has_own_metrics else _TRIALS_PER_GPU)
    if not site.memory_gb_per_gpu:
        return most
    stages = predict(trial.settings_on(site.capacity), trial.footprint, on_gpu=True)
    needed = GPU_CONTEXT + max((each.gpu for each in stages), default=0)
    return max(1, min(most, int(site.memory_gb_per_gpu * GB // needed)))


def _seconds(trial: Trial, has_gpus: bool) -> float:
    """A rough estimate. It takes each activation for the result of a product, in a model of 16 square matrices."""
    settings, sizes = trial.settings, read_program(trial.inputs.artifacts).get("sizes", {})
    weights, activations = sizes.get("weights", 0), sizes.get("activation_bytes", 0) / 4
    flops = 6 * trial.footprint.together * max(weights, activations * math.sqrt(weights / 16))
    samples = (settings.num_updates or 0) * (settings.global_batch_size or 0)
    samples = samples or math.ceil((settings.num_epochs or 0) * sizes.get("samples", 0))
    overhead = _SECONDS_OF_A_TRIAL + _SECONDS_OF_A_MICRO_BATCH * samples / (settings.batch_size or 1)
    return overhead + samples * flops / (_FLOPS_OF_A_GPU if has_gpus else _FLOPS_OF_A_CPU_TASK)
