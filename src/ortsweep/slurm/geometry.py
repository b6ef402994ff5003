"""What a job asks SLURM for, from the site, a trial's layout and the size of its model."""

import functools
import math
import re
import shlex
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from ortsweep.config.values import show
from ortsweep.errors import Impossible, UserError
from ortsweep.guard.limits import LARGE_BYTES, MOST_SAMPLES
from ortsweep.memory import jobs
from ortsweep.memory.footprint import SHORT_LENGTH
from ortsweep.memory.prediction import HOST_BESIDE_A_GPU, LIBRARIES, MB, SNAKEMAKE, possible_targets, predict
from ortsweep.slurm.site import Site
from ortsweep.store.attempts import attempts_of
from ortsweep.store.compiled import read_program
from ortsweep.sweep.trial import Trial

Resources = dict[str, Any]  # by the names of Snakemake's SLURM plugin. None leaves one out.

RESOURCES = (
    "slurm_partition",
    "slurm_account",
    "qos",
    "constraint",
    "runtime",
    "nodes",
    "mem_mb",
    "gres",
    "slurm_extra",
)
RESOURCES_WITH_SRUN = (*RESOURCES, "tasks", "tasks_per_gpu", "mpi")

_CXX_COMPILER = 1500 * MB
_MARGIN = 1.25  # for the prediction's error, and for the files that a job has in the page cache
_WEIGHTS_FOR_A_THREAD = 2_000_000  # with fewer, a further thread mostly waits
_MOST_THREADS = 16
_PREFLIGHT_MINUTES = 20


def uses_gpus(site: Site, trial: Trial) -> bool:
    """Whether the trial's jobs ask for GPUs. Raises UserError if it needs them and the site has none."""
    if trial.settings.device == "cuda" and not site.gpus_per_node:
        raise UserError("`device: cuda` needs GPUs, and the site has none. Set `gpus_per_node` in its file.")
    return site.gpus_per_node > 0 and trial.settings.device != "cpu"


@dataclass(frozen=True)
class Geometry:
    """The nodes, tasks, processors and memory that a job asks for."""

    nodes: int
    tasks_per_node: int
    cpus_per_task: int
    gpus_per_node: int
    memory_mb: int  # on each node


def geometry_of(site: Site, trial: Trial, nodes: int | None = None) -> Geometry:
    """Returns what a trial's training job needs: as few nodes as will hold it, unless the user has set `nodes`.

    Consecutive ranks share a block, and a node. Until the artifacts exist the model counts nothing, and Snakemake asks
    again before it submits.
    """
    settings, has_gpus = trial.settings, uses_gpus(site, trial)
    cpus, node_mb = site.node(has_gpus)
    height, capacity = settings.horizontal_parallel_size, site.gpus_per_node if has_gpus else cpus
    if height > capacity:
        setting, kind = show("horizontal_parallel_size", height), "GPUs" if has_gpus else "CPUs"
        raise Impossible(f"{setting} needs that many {kind} on one node, and the site's have {capacity}. Lower it.")
    if settings.sharding.communication_backend == "in_memory":
        raise UserError("The backend in_memory joins threads, and SLURM starts processes. Choose gloo.")

    memory = functools.partial(_node_memory_mb, site, trial, has_gpus)
    even = [
        count
        for count in range(height, min(capacity, trial.settings.ranks) + 1, height)
        if trial.settings.ranks % count == 0
    ]
    if nodes and trial.settings.ranks / nodes not in even:
        allowed = ", ".join(str(trial.settings.ranks // count) for count in reversed(even))
        raise UserError(f"{trial.name} cannot be spread evenly over {nodes} nodes. It can over {allowed}.")
    fitting = [count for count in even if memory(count) <= node_mb] or even[:1]
    per_node = trial.settings.ranks // nodes if nodes else fitting[-1]
    weights = read_program(trial.inputs.artifacts).get("sizes", {}).get("largest_share", 0)
    threads = cpus // capacity if has_gpus else weights // _WEIGHTS_FOR_A_THREAD
    threads = max(1, min(threads, _MOST_THREADS, cpus // per_node))
    too_little = max((each.memory_mb or 0 for each in attempts_of(trial.paths) if each.ran_out_of_memory()), default=0)
    memory_mb = node_mb if settings.is_perf_test else max(memory(per_node), 2 * too_little)
    return Geometry(trial.settings.ranks // per_node, per_node, threads, per_node * has_gpus, min(memory_mb, node_mb))


def _node_memory_mb(site: Site, trial: Trial, has_gpus: bool, ranks: int) -> int:
    """Any node may get the ranks of the stage that needs most, and its processor decides on the executor."""
    settings, footprint = trial.settings_on(site.capacity), trial.footprint
    stages = (
        each for name in possible_targets(settings, has_gpus) for each in predict(settings, footprint, has_gpus, name)
    )
    return _request_mb(ranks * max((each.host for each in stages), default=0))


def _request_mb(predicted_bytes: float) -> int:
    return math.ceil((SNAKEMAKE + _MARGIN * predicted_bytes) / MB)


def _resources(site: Site, geometry: Geometry, *options: str) -> Resources:
    gpus = geometry.gpus_per_node
    typed_gpus = ":".join(filter(None, [site.gpu_type, str(gpus)])) if gpus else ""
    as_gres = re.fullmatch(r"[\w.:]+", typed_gpus)  # the plugin refuses a type such as a100-80gb there
    extra = {"gpus-per-node": not as_gres and typed_gpus, "reservation": site.reservation}
    options += tuple(shlex.quote(f"--{name}={value}") for name, value in extra.items() if value)
    return {
        "slurm_partition": site.partition if gpus else site.cpu_partition or site.partition,
        "slurm_account": site.account,
        "qos": site.qos,
        "constraint": site.constraint,
        "runtime": site.time_limit,
        "nodes": geometry.nodes,
        "mem_mb": min(geometry.memory_mb, site.node(gpus > 0)[1]),
        "gres": f"gpu:{typed_gpus}" if as_gres else None,
        "slurm_extra": " ".join(filter(None, [*options, site.sbatch_options])) or None,
    }


def _with_own_srun(site: Site, geometry: Geometry, *options: str) -> Resources:
    tasks = geometry.nodes * geometry.tasks_per_node
    return _resources(site, geometry, f"--ntasks-per-node={geometry.tasks_per_node}", *options) | {
        "tasks": tasks,
        "tasks_per_gpu": 0,  # or the plugin takes `tasks` for it
        # Without this key the plugin asks for no tasks beside GPUs. It refuses a true value for a single task.
        "mpi": "srun" if tasks > 1 else "",
    }


def for_training(site: Site, trial: Trial, geometry: Geometry, earlier_jobs: list[str]) -> Resources:
    """Returns the Snakemake resources of a training job. It starts only after `earlier_jobs` have ended."""
    options = [*_for_requeuing(site), *["--exclusive"] * trial.settings.is_perf_test]
    options += [f"--dependency=afterany:{':'.join(earlier_jobs)}"] * bool(earlier_jobs)
    return _with_own_srun(site, geometry, *options)


def for_shared_job(site: Site, trials: Collection[Trial], at_once: int, attempt: int) -> Resources:
    """Returns the Snakemake resources of a job in which these trials of one rank take turns."""
    largest = max((geometry_of(site, trial) for trial in trials), key=lambda each: each.memory_mb)
    cpus = min(max(largest.cpus_per_task, at_once), site.node(largest.gpus_per_node > 0)[0])
    geometry = replace(largest, memory_mb=memory_of_shared_job(site, trials, at_once) * 2 ** (attempt - 1))
    return _with_own_srun(site, geometry, *_for_requeuing(site)) | {"cpus_per_task": cpus}


def memory_of_shared_job(site: Site, trials: Collection[Trial], at_once: int) -> int:
    """Returns the MB for so many of these trials at a time, and for the process that hands them out."""

    def of(trial: Trial) -> int:
        alone, on_gpu = geometry_of(site, trial).memory_mb, uses_gpus(site, trial)
        in_common = HOST_BESIDE_A_GPU // MB if on_gpu and not trial.settings.has_own_metrics else 0
        return min(alone + (at_once - 1) * max(alone - in_common, 0) + LIBRARIES // MB, site.node(on_gpu)[1])

    return max(map(of, trials))


def _for_requeuing(site: Site) -> list[str]:
    return [f"--signal=USR1@{site.seconds_to_save}", "--open-mode=append"]


def for_preflight(site: Site, trials: Collection[Trial]) -> Resources:
    """Returns the Snakemake resources of the short job that tries the site before any trial."""
    largest = max(trials, key=lambda trial: trial.settings.ranks)
    nodes, has_gpus = min(2, geometry_of(site, largest).nodes), any(uses_gpus(site, trial) for trial in trials)
    memory = _request_mb(_CXX_COMPILER + (HOST_BESIDE_A_GPU if has_gpus else LIBRARIES))
    resources = _with_own_srun(site, Geometry(nodes, 1, 1, int(has_gpus), memory))
    return resources | {"runtime": min(site.time_limit, _PREFLIGHT_MINUTES)}


def for_forecast(site: Site, trials: Collection[Trial], attempt: int) -> Resources:
    """Returns the Snakemake resources of the job that times one rank of each layout, and the link between two."""
    has_gpus = any(uses_gpus(site, trial) for trial in trials)
    memory = max(_node_memory_mb(site, trial, has_gpus, 1) for trial in trials) + _request_mb(2 * LIBRARIES)
    return _resources(site, Geometry(1, 1, 1, min(2, site.gpus_per_node) * has_gpus, memory * 2 ** (attempt - 1)))


def cpus_for_forecast(site: Site, trials: Collection[Trial]) -> int:
    """As many as any one rank has, and at least one for each end of the link."""
    most = max((geometry_of(site, trial) for trial in trials), key=lambda each: each.cpus_per_task)
    return min(max(2, most.cpus_per_task), site.node(most.gpus_per_node > 0)[0])


def for_evaluation(site: Site, trial: Trial, attempt: int) -> Resources:
    """Returns the Snakemake resources of an evaluation job. Each further attempt doubles the host memory."""
    has_gpus = uses_gpus(site, trial)
    memory = _request_mb(jobs.evaluation_bytes(trial.settings_on(site.capacity), trial.footprint, has_gpus))
    doublings = attempt - 1 if attempt > 1 and not trial.paths.full_gpu_mark.exists() else 0
    return _resources(site, Geometry(1, 1, 1, int(has_gpus), memory * 2**doublings))


def for_evaluation_in_layout(site: Site, geometry: Geometry, attempt: int) -> Resources:
    """Returns the same for a model that is spread over ranks. They are those of training, which needs more memory."""
    return _with_own_srun(site, replace(geometry, memory_mb=geometry.memory_mb * 2 ** (attempt - 1)))


def for_guard(site: Site, trial: Trial, attempt: int) -> Resources:
    """Returns the Snakemake resources of the guard's job, which runs a few samples through the whole model."""
    has_gpus, program = uses_gpus(site, trial), read_program(trial.inputs.artifacts)
    per_sample = program.get("sizes", {}).get("activation_bytes", 0)
    lengths = program.get("lengths")
    if lengths and (not lengths["padding"] or jobs.stays_in_files(trial.settings)):
        per_sample = per_sample * min(SHORT_LENGTH, lengths["full"]) // lengths["full"]
    of_its_batch = max(per_sample, min(MOST_SAMPLES * per_sample, LARGE_BYTES))
    memory = _request_mb(jobs.guard_bytes(trial.settings, trial.footprint, has_gpus, of_its_batch))
    return _resources(site, Geometry(1, 1, 1, int(has_gpus), memory * 2 ** (attempt - 1)))


def for_preparation(site: Site, predicted_bytes: int, attempt: int) -> Resources:
    """Returns the Snakemake resources for converting, exporting or compiling."""
    return _resources(site, Geometry(1, 1, 1, 0, _request_mb(predicted_bytes) * 2 ** (attempt - 1)))
