# The store decides from the files' contents which jobs must run, and these input functions pass that on. They name no
# file. Snakemake's own reasons can add jobs, whose results then come back without training.
from ortsweep.store import products
from ortsweep.store.receipts import NOT_MADE
from ortsweep.sweep.halving import promotion_product


@functools.cache
def refuse_read_only_results():
    """Before Snakemake calls them protected. A dry run or a report may read them."""
    if workflow.executor_plugin and not workflow.dryrun:
        with exiting_on_mistakes():
            PLAN.check_folders()


def run_if(fault_of, output):
    """Forces the job that makes `output`, if the store finds a fault. A job on a cluster is forced already."""
    workflow.dag_settings.force_incomplete = True  # an interrupted job simply runs again, without being asked for
    with exiting_on_mistakes():
        fault = workflow.is_main_process and str(output) not in workflow.dag.forcefiles and fault_of()
    if fault:
        refuse_read_only_results()
        workflow.dag.forcefiles.add(str(output))
        if fault != NOT_MADE:
            logger.info(f"ortsweep: {output} is made again, because {fault}.")
    return []


def checked(product):
    return run_if(product.fault, next(iter(product.outputs())))


def checked_shared(kind, product_of):
    return lambda wildcards: checked(product_of(sharer(kind, wildcards)))


def checked_for_trial(product_of):
    return lambda wildcards: checked(product_of(TRIALS[wildcards.trial]))


def checked_for_sweep(rule):
    return lambda wildcards: checked(PLAN.product(rule))


def checked_training(wildcards):
    return checked(products.training(TRIALS[wildcards.trial], float(wildcards.get("stop", 0)) or None))


def checked_promotion(wildcards):
    records_at_stop(wildcards)  # waits for the stops before
    return checked(promotion_product(PLAN, float(wildcards.stop)))


def checked_download(wildcards):
    fault_of = functools.partial(products.fault_of_download, OUTPUT, wildcards.checksum)
    return run_if(fault_of, OUTPUT / "downloads" / wildcards.checksum)


def checked_hub_copy(wildcards):
    fault_of = functools.partial(products.fault_of_hub_copy, OUTPUT, wildcards.id)
    return run_if(fault_of, OUTPUT / "pretrained" / wildcards.id)
