# The store decides from the files' contents which jobs must run, and these input functions pass that on. They name no
# file. Snakemake's own reasons can add jobs, whose results then come back without training.
from ortsweep.errors import first_line
from ortsweep.store import products
from ortsweep.store.hub_copies import HubCopy
from ortsweep.store.receipts import NOT_MADE, Faults, Product

FAULTS = Faults()


def is_real_run():
    return workflow.executor_plugin and not workflow.dryrun


@functools.cache
def refuse_read_only_results():
    """Before Snakemake calls them protected. A dry run or a report may read them."""
    if is_real_run():
        with exiting_on_mistakes():
            PLAN.check_folders()


def run_if(find_fault):
    """Forces a job if the store finds a fault. `find_fault` returns that, and one of the job's outputs."""
    if not workflow.is_main_process:  # a job on a cluster is forced already
        return []
    workflow.dag_settings.force_incomplete = True  # an interrupted job simply runs again, without being asked for
    try:
        fault, output = find_fault()
    except Exception as error:  # Snakemake would silently drop the job, with all above it, and keep their results
        sys.exit(f"ortsweep: {printable(message_for(error) or first_line(error))}")
    if fault and str(output) not in workflow.dag.forcefiles:
        refuse_read_only_results()
        workflow.dag.forcefiles.add(str(output))
        if fault != NOT_MADE:
            logger.info(f"ortsweep: {output} is made again, because {printable(fault)}.")
    return []


def repeat_killed_jobs(trials):
    """Snakemake does that only for the jobs that it knows of at the start, and the next run would find the others."""
    for trial in trials:
        made = [*(products.training(trial, stop) for stop in (*PLAN.stops, None)), products.evaluation(trial)]
        outputs = [str(next(iter(each.outputs()))) for each in (*made, products.pruning(trial))]
        workflow.dag.forcefiles.update(filter(os.path.exists, workflow.persistence._filter_incomplete_keys(outputs)))


def pending_and_forced(decision, **wildcards):
    """Like `pending`, for a checkpoint that must run even if its output, or the results below it, exist."""
    marker = pending(decision, **wildcards)
    return marker and run_if(lambda: (NOT_MADE, marker[0])) + marker


def checked(product, fault_of=Product.fault):
    """Snakemake asks again after a checkpoint, when earlier jobs may have changed the answer."""
    return run_if(lambda: (fault_of(product), next(iter(product.outputs()))))


def checked_shared(kind, product_of):
    return lambda wildcards: checked(product_of(sharer(kind, wildcards)), FAULTS.of)


def checked_for_trial(product_of):
    return lambda wildcards: checked(product_of(KNOWN[wildcards.trial]))


def checked_for_sweep(rule):
    return lambda wildcards: checked(PLAN.product(rule))


def checked_training(wildcards):
    return checked(products.training(KNOWN[wildcards.trial], float(wildcards.get("stop", 0)) or None))


def checked_download(wildcards):
    checksum = wildcards.checksum
    return run_if(lambda: (products.fault_of_download(OUTPUT, checksum), OUTPUT / "downloads" / checksum))


def checked_hub_copy(wildcards):
    copy, converted = HubCopy(OUTPUT / "pretrained" / wildcards.id), map(TRIALS.get, PLAN.sharing["data"].values())
    gap = lambda: copy.gap(lambda: FAULTS.first_of(map(products.shards, converted)))
    run_if(lambda: (products.fault_of_hub_copy(OUTPUT, wildcards.id) or gap(), copy.folder))
    if IS_MODULE and is_real_run() and not workflow.touch and str(copy.folder) in workflow.dag.forcefiles:
        copy.set_aside()  # a module's onstart never runs
    return []


def set_hub_copies_aside():
    for job in workflow.dag.needrun_jobs():
        if job.rule.name == "pretrained":
            HubCopy(Path(job.output[0])).set_aside()
