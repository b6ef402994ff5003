"""The evaluation rule: the figures of a trial's final weights."""

import math
from typing import TYPE_CHECKING, Any

from ortsweep.compiler.targets.on_demand import Targets
from ortsweep.errors import OutOfGpuMemory, OutOfMemory
from ortsweep.evaluation.evaluator import Evaluator, evaluates_in_layout, held_out_figures
from ortsweep.ir.trained_weights import read_trained
from ortsweep.jobs.fitting import settings_here
from ortsweep.parallel.launcher.failures import RankKilled
from ortsweep.parallel.launcher.local import launch
from ortsweep.runtime import warm
from ortsweep.runtime.device import choose_machine
from ortsweep.runtime.local_gpus import least_busy_gpus_first
from ortsweep.runtime.out_of_memory import LESS_MEMORY, explaining_lack_of_memory
from ortsweep.slurm.commands import SlurmJob
from ortsweep.slurm.site import Site, site_of_this_job
from ortsweep.slurm.step import launch_step, remove_abandoned_steps
from ortsweep.store import hashes, products, records
from ortsweep.store.functions import records_of_reads
from ortsweep.store.programs import load_program
from ortsweep.sweep.trial import Trial

if TYPE_CHECKING:
    from ortsweep.parallel.backends.base import Backend


def evaluate_rule(trial: Trial, threads: int) -> None:
    """Evaluates here, or within the SLURM job that the workflow submitted."""
    evaluate(trial, threads, site_of_this_job())


def evaluate(trial: Trial, threads: int = 1, site: Site | None = None) -> None:
    """Measures a trained model on the validation and test data, and writes the trial's `evaluation.json`.

    With a `site`, it runs within a SLURM job.
    """
    with (product := products.evaluation(trial)).making() as also_read:
        origin = hashes.metric_ids(trial.inputs) | {"hashes": hashes.of_held_out_data(trial.inputs.data)}
        records.write(trial.folder / records.EVALUATION, _outcome(trial, threads, site) | origin)
        also_read |= product.hash_files(records_of_reads(trial.inputs))  # so that a lost one is written again


def _outcome(trial: Trial, threads: int, site: Site | None) -> dict[str, Any]:
    training = records.read(trial.folder / records.TRAINING)
    result = {"status": training["status"], "reason": training["reason"], "samples": 0}
    result["update"] = training.get("exported_update", 0)
    if trial.inputs.data.watched and training["status"] == "completed":
        trial.paths.full_gpu_mark.unlink(missing_ok=True)
        try:
            with explaining_lack_of_memory(trial.name, trial.settings.gpu_mem_limit_in_gb):
                result |= _measure_with_room(trial, threads, site)
        except OutOfGpuMemory:
            trial.paths.full_gpu_mark.touch()
            raise
        for name in ("validation_loss", "test_loss"):
            if not math.isfinite(result.get(name, 0)):
                result |= {"status": "diverged", "reason": f"the {name.replace('_', ' ')} is {result[name]}"}
    return result


def _measure_with_room(trial: Trial, threads: int, site: Site | None) -> dict[str, Any]:
    """What a worker keeps for its next trial may be in the way."""
    try:
        with explaining_lack_of_memory(trial.name, trial.settings.gpu_mem_limit_in_gb):
            return _measure(trial, threads, site)
    except OutOfGpuMemory:
        if not warm.forget():
            raise
    return _measure(trial, threads, site)


def _measure(trial: Trial, threads: int, site: Site | None) -> dict[str, Any]:
    settings, inputs, program = trial.settings, trial.inputs, load_program(trial.inputs.artifacts)
    needs_whole_weights = not evaluates_in_layout(inputs, program)
    if settings.spreads_the_model and not needs_whole_weights:
        return _measure_in_layout(trial, threads, site)
    with least_busy_gpus_first(settings):
        # Such frozen weights are held as in training, where a worker has them already.
        if (program.narrow_forms or program.adapters) and not program.is_partitioned and not needs_whole_weights:
            return _be_rank(None, trial, threads, 0)
        machine = choose_machine(settings, Targets(inputs.artifacts, program).torch_obstacle, threads)
        batch_size = int(settings_here(trial).batch_size or 0)
        weights = read_trained(inputs.artifacts, program, trial.paths.weights)
        return held_out_figures(
            inputs.data, weights, lambda folder: Evaluator(inputs, folder, batch_size, program, machine)
        )


def _measure_in_layout(trial: Trial, threads: int, site: Site | None) -> dict[str, Any]:
    """Starts the ranks that trained the model, since no single one may have room for it."""
    settings = trial.settings
    layout: dict[str, Any] = {
        "ranks": settings.ranks,
        "backend": settings.backend,
        "timeout": settings.sharding.timeout,
    }
    if site:
        job = SlurmJob.current()
        remove_abandoned_steps(trial.folder)
        return dict(
            launch_step(_be_rank, trial, job.cpus_per_task, **layout, job=job, site=site, shared_folder=trial.folder)
        )
    try:
        with least_busy_gpus_first(settings, settings.ranks):
            own_threads, preload = max(1, threads // settings.ranks), ["ortsweep.training.final_evaluation"]
            return launch(_be_rank, trial, own_threads, **layout, preload=preload)[0]
    except RankKilled as error:
        raise OutOfMemory(f"{error} {LESS_MEMORY}") from None


def _be_rank(backend: "Backend | None", trial: Trial, threads: int, local_rank: int | None = None) -> dict[str, Any]:
    from ortsweep.training.final_evaluation import evaluate_rank  # evaluation in one process does without torch

    with explaining_lack_of_memory(trial.name, trial.settings.gpu_mem_limit_in_gb):
        seat = (backend.rank if backend else 0) if local_rank is None else local_rank
        return evaluate_rank(backend, settings_here(trial, backend), trial.paths.weights, trial.inputs, threads, seat)
