"""What a job needs of a worker."""

from dataclasses import dataclass

from ortsweep.config.identity import digest_of
from ortsweep.jobs.workers.job import Work
from ortsweep.memory.capacity import Capacity
from ortsweep.memory.prediction import predict
from ortsweep.store.attempts import has_just_failed
from ortsweep.sweep.trial import Trial

_OF_THE_PROCESS = {"allow_tf32", "deterministic", "gpu_mem_limit_in_gb"}  # torch has these once for all threads


@dataclass(frozen=True)
class Needs:
    """Jobs of one `family` can have the same worker. A job without one gets a new process, which ends after it."""

    family: str | None = None
    threads: int = 1
    on_gpu: bool = False  # it waits for room on a GPU. Without a family, that must be empty
    trains: bool = False
    gpu_bytes: int = 0
    kind: str = ""  # the same for trials whose updates take equally long


RECORDS = Needs("records", threads=0)


def needs_of(trial: Trial, work: Work, threads: int, capacity: Capacity) -> Needs:
    """Returns them for a trial's training or evaluation."""
    settings, trains = trial.settings_on(capacity), work == "training"
    # What the user's code imports or changes must not reach another trial, and a speed test measures its process.
    if (
        settings.has_own_metrics
        or settings.is_perf_test
        or (settings.ranks > 1 if trains else settings.spreads_the_model)
    ):
        return Needs(threads=threads)
    on_gpu = capacity.has_gpus and capacity.uses_gpus(settings)
    if trains and has_just_failed(trial.paths):
        return Needs(None, threads, on_gpu, trains)
    sizes = settings.batch_size, settings.global_batch_size, settings.lora and settings.lora.rank
    kind = digest_of([trial.identity.family, *sizes, settings.recompute_activations, threads])
    if not on_gpu:
        return Needs(trial.identity.family, threads, False, trains, kind=kind)
    # A limit is that of the whole process, so such a trial takes it all.
    needed = max((each.gpu for each in predict(settings, trial.footprint, on_gpu=True)), default=0)
    needed = max(needed, capacity.gpu or 0) if settings.gpu_mem_limit_in_gb > 0 else needed
    return Needs(digest_of(settings.model_dump(include=_OF_THE_PROCESS)), threads, True, trains, needed, kind)
