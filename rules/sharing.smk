# On a cluster, short trials share jobs. Their own jobs enter the DAG only afterwards, and run only for those that failed.
from ortsweep.slurm.sharing import SharedJob, shared_jobs

SHARED_JOB_OF = {}  # by a trial's name and the stop. None if it has a job of its own
OWN_JOBS = TRAINING_RULES | {"evaluate"}


@functools.cache
def shares_jobs():
    """Not if the user has overridden what a trial's own job asks for, or wants only some results."""
    given = workflow.resource_settings
    is_overridden = OWN_JOBS & {*given.overwrite_resources, *given.overwrite_threads}
    is_submitting = workflow.executor_plugin and workflow.executor_plugin.name == "slurm" and workflow.is_main_process
    if not (SITE and is_submitting and SITE.trials_per_job > 1 and set(workflow.dag_settings.targets) <= {"all"}):
        return False
    if is_overridden and (SITE.trials_per_gpu or 1) > 1:
        sys.exit("ortsweep: with `trials_per_gpu`, the rule train_together trains. Override its resources instead.")
    return not is_overridden


def pending_shared_job(trial, stop):
    """Names a checkpoint while the trial waits for the job that it shares, or for its family's guards before that."""
    if not shares_jobs() or trial.settings.ranks > 1:
        return []
    if (trial.name, stop) not in SHARED_JOB_OF:
        if awaited := [path for each in guards_of(trial.identity.family, PLAN.file) for path in pending_guard(each)]:
            return awaited
        form_shared_jobs(trial, stop)
    identifier = SHARED_JOB_OF.get((trial.name, stop))
    return pending_and_forced(checkpoints.train_together, id=identifier) if identifier else []


def form_shared_jobs(trial, stop):
    """Of all trials of this one's family that are to go as far."""
    rivals = rivals_so_far(stop)
    alike = [x for x in rivals if x.identity.family == trial.identity.family and (x.name, stop) not in SHARED_JOB_OF]
    SHARED_JOB_OF.update({(each.name, stop): None for each in [trial, *alike]})
    for job in shared_jobs(SITE, alike, stop):
        is_search = (PLAN.stops or PLAN.studies) and not PLAN.is_asynchronous
        others = (each for each in rivals if each.name not in job.trials)
        if is_search and not Faults().first_of(x for each in others for x in products.needed_by(each, stop)):
            job = dataclasses.replace(job, plan=PLAN.file.name, wish=WISH.text())
        job.save(OUTPUT)
        SHARED_JOB_OF.update({(name, stop): job.id for name in job.trials})


@functools.cache
def guards_of(family, plan_file):
    """A trial for each."""
    return [TRIALS[name] for name in PLAN.sharing["guards"].values() if TRIALS[name].identity.family == family]


def pending_guard(trial):
    is_due = FAULTS.first_of([*products.shared_by(trial), products.verdict(trial)])
    return pending(checkpoints.guard, id=trial.inputs.verdict.stem) if is_due else []


def shared_job_resources(wildcards, input, attempt, rulename):
    job = SharedJob.load(OUTPUT, wildcards.id)
    return geometry.for_shared_job(SITE, [KNOWN[name] for name in job.trials], job.at_once, attempt)


def preflight_first(wildcards):
    if workflow.is_main_process:
        checkpoints.preflight.get()
    return []


checkpoint train_together:
    input:
        preflight_first,
    output:
        touch(OUTPUT / "shared_jobs/{id}.done"),
    log:
        LOGS / "train_together/{id}.log",
    conda:
        runtime_environment(lambda wildcards: KNOWN[SharedJob.load(OUTPUT, wildcards.id).trials[0]])
    resources:
        **on_site(shared_job_resources, (*geometry.RESOURCES_WITH_SRUN, "cpus_per_task")),
    params:
        plan=frozen_plan,
    script:
        "../scripts/train_together.py"
