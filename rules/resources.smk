from snakemake.utils import available_cpu_count

from ortsweep.machine import usable_cpus
from ortsweep.memory.jobs import PREPARING, compilation_bytes, export_bytes

IS_ON_THIS_MACHINE = not SITE and not workflow.remote_exec
CORES = workflow.resource_settings.cores or 1
# `--cores all` knows nothing of a container's quota, nor of an allocation that is not bound to its CPUs.
if IS_ON_THIS_MACHINE and CORES == available_cpu_count() > usable_cpus():
    workflow.register_resource("_cores", CORES := usable_cpus())
if IS_ON_THIS_MACHINE:
    workflow.register_resource(PREDICTED_MB, PLAN.capacity.host // MB)


def share_of_cores():
    """Trials side by side use the cores better than threads within one do."""
    return max(1, CORES // PLAN.side_by_side)


SHARE_OF_CORES = share_of_cores()
SHARES = {}  # of the trials that were added to the running sweep. The others keep theirs, and so their bits


def on_site(resources_of, names=geometry.RESOURCES):
    """Snakemake takes a function for each resource. A local run needs none."""

    def one(name):
        def resource(wildcards, input, attempt, rulename):
            return resources_of(wildcards, input, attempt, rulename).get(name)

        return resource

    return {name: one(name) for name in names} if SITE else {}


def preparation_resources(bytes_of=lambda wildcards: PREPARING):
    return on_site(lambda wildcards, _, attempt, __: geometry.for_preparation(SITE, bytes_of(wildcards), attempt))


def evaluation_resources():
    def resources(wildcards, input, attempt, rulename):
        if (trial := KNOWN[wildcards.trial]).settings.spreads_the_model:
            return geometry.for_evaluation_in_layout(SITE, geometry_of(wildcards, rulename), attempt)
        return geometry.for_evaluation(SITE, trial, attempt)

    return on_site(resources, geometry.RESOURCES_WITH_SRUN)


def guard_resources():
    return on_site(lambda wildcards, _, attempt, __: geometry.for_guard(SITE, sharer("guards", wildcards), attempt))


def guard_threads(wildcards):
    if SITE:
        return geometry.geometry_of(SITE, sharer("guards", wildcards)).cpus_per_task
    return max(1, CORES // len(PLAN.sharing["guards"]))


def geometry_of(wildcards, rulename):
    """The other resources follow `--set-resources train:nodes=N`."""
    nodes = workflow.resource_settings.overwrite_resources.get(rulename, {}).get("nodes")
    count = int(nodes.raw) if nodes and str(nodes.raw).isdigit() else None
    try:
        return geometry.geometry_of(SITE, KNOWN[wildcards.trial], count)
    except UserError as error:
        raise WorkflowError(f"ortsweep: {error}") from None


def training_resources():
    def resources(wildcards, input, attempt, rulename):
        earlier = (
            []
            if workflow.remote_exec or workflow.dryrun
            else commands.jobs_of(wildcards.trial, os.fspath(workflow.workdir_init))
        )
        return geometry.for_training(SITE, KNOWN[wildcards.trial], geometry_of(wildcards, rulename), earlier)

    return {PREDICTED_MB: predicted_mb} if IS_ON_THIS_MACHINE else on_site(resources, geometry.RESOURCES_WITH_SRUN)


def predicted_mb(wildcards):
    trial = KNOWN[wildcards.trial]
    needed = (
        PLAN.capacity.host_bytes_of(trial.settings_on(PLAN.capacity), trial.footprint) if workflow.local_exec else 0
    )
    return min(needed, PLAN.capacity.host) // MB


def preflight_resources():
    return on_site(lambda *_: geometry.for_preflight(SITE, TRIALS.values()), geometry.RESOURCES_WITH_SRUN)


def forecast_resources():
    return on_site(lambda _, __, attempt, ___: geometry.for_forecast(SITE, TRIALS.values(), attempt))


def forecast_threads(wildcards):
    return geometry.cpus_for_forecast(SITE, TRIALS.values()) if SITE else CORES


def conversion_threads(wildcards):
    pieces = 8 if has_images(sharer("data", wildcards).settings) else len(source_files(wildcards))
    return max(1, min(pieces, 8, SITE.node(has_gpus=False)[0] if SITE else CORES))


def evaluation_threads(wildcards):
    if SITE:
        return geometry_of(wildcards, "evaluate").cpus_per_task
    settings = KNOWN[wildcards.trial].settings
    return max(SHARES.get(wildcards.trial, SHARE_OF_CORES), settings.ranks if settings.spreads_the_model else 1)


def training_threads(wildcards, rulename):
    """On a cluster, for each rank. Locally for all: Snakemake lowers them to `--cores`, and the ranks then share."""
    trial = KNOWN[wildcards.trial]
    if SITE:
        return geometry_of(wildcards, rulename).cpus_per_task
    return (
        CORES if trial.settings.is_perf_test else max(SHARES.get(wildcards.trial, SHARE_OF_CORES), trial.settings.ranks)
    )


def wants_gpu(trial):
    """The machine is not known yet, so `device: auto` counts only on a site with GPUs."""
    return geometry.uses_gpus(SITE, trial) if SITE else trial.settings.device == "cuda"


def environment_for(trials):
    return f"{WORKFLOW}/envs/{'cuda' if any(map(wants_gpu, trials)) else 'cpu'}.yaml"


def runtime_environment(trial_of=lambda wildcards: KNOWN[wildcards.trial]):
    """Without conda it is never used, and a function for each job would only slow the DAG."""
    return (lambda wildcards: environment_for([trial_of(wildcards)])) if USES_CONDA else environment_for([])


@functools.cache
def artifacts_for_torch():
    """Only conda brings an ONNX Runtime that could stand in on a GPU."""
    by_default = lambda trial: trial.settings.executor == "auto" and wants_gpu(trial) and not USES_CONDA
    return {
        each.inputs.artifacts.name for each in TRIALS.values() if each.settings.is_bound_to_torch or by_default(each)
    }


def is_for_torch(wildcards, input):
    """It takes `input`, so that Snakemake does not rebuild the artifacts when it changes."""
    return wildcards.id in artifacts_for_torch()


def targets_to_build(wildcards, input):
    """Any other is built when a trial needs it."""
    sharing = (each.settings for each in TRIALS.values() if each.inputs.artifacts.name == wildcards.id)
    return expected_targets(sharing, PLAN.capacity or Capacity.of_this_machine())


def preflight_environment(wildcards):
    return environment_for(TRIALS.values())


def most_demanding_device(wildcards):
    return max((trial.settings.device for trial in TRIALS.values()), key=["cpu", "auto", "cuda"].index)


def most_demanding_executor(wildcards):
    """ONNX Runtime needs more of a GPU's machine than torch does."""
    on_gpus = (trial.settings.executor for trial in TRIALS.values() if wants_gpu(trial))
    return "onnxruntime" if "onnxruntime" in on_gpus else "auto"


def backend_of_largest_trial(wildcards):
    return max(TRIALS.values(), key=lambda trial: trial.settings.ranks).settings.backend


def machines_of_site(wildcards):
    of_jobs = {"time_limit", "seconds_to_save", "account", "qos", "reservation", "trials_per_job", "trials_per_gpu"}
    return SITE and SITE.model_dump_json(exclude={*of_jobs, "memory_gb_per_gpu"})
