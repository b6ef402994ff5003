# Local jobs run in workers. Their scripts only hand them over, so those run in Snakemake's own threads.
from types import SimpleNamespace

from ortsweep.config.losses import is_function
from ortsweep.jobs.workers import imports
from ortsweep.jobs.workers.job import HAND_OVER

FORKS_VARIABLE = "ORTSWEEP_FORKS"  # "0" starts each job as a process of its own
TRAINING_RULES = {"train", "train_adapters", "train_to_stop"}
PREPARING_RULES = {"convert", "export", "artifacts", "guard"}
ENDING_RULES = {"prune", "prune_sweep", "summary", "answer", "report", "merge"}
RULES_IN_WORKERS = TRAINING_RULES | ENDING_RULES | {"evaluate", "evaluate_extension", "promote", "propose"}
POOL = None


def start_workers(is_stopping, search_path):
    """Returns the pool, which the caller closes."""
    from ortsweep.jobs.workers.pool import Pool

    global POOL
    due, models = {job.rule.name for job in workflow.dag.needrun_jobs()}, [x.settings.model for x in TRIALS.values()]
    # What a factory or a loss imports is watched, so its process must not have imported anything else.
    runs_own_code = any(x.settings.model.factory or is_function(x.settings.loss) for x in TRIALS.values())
    prepares = workflow.local_exec and not runs_own_code
    ahead = imports.ahead(
        prepares=prepares and bool(due & PREPARING_RULES),
        trains=workflow.local_exec and bool(due - ENDING_RULES - {"all"}),
        is_pretrained=any(model.huggingface for model in models),
    )
    has_own_threads = TRAINING_RULES & {*workflow.resource_settings.overwrite_threads}
    capacity = PLAN.capacity if IS_ON_THIS_MACHINE else Capacity.of_this_machine()
    later = imports.for_the_end(ranks_settings=len({*PLAN.swept_keys} - {"seed"}) > 1)
    POOL = Pool(capacity, 0 if has_own_threads else CORES, is_stopping, ahead, later, {"PYTHONPATH": search_path})
    for each in workflow.rules:
        if each.name in RULES_IN_WORKERS or (prepares and each.name in PREPARING_RULES):
            if Path(each.snakefile).resolve().is_relative_to(WORKFLOW):
                each.run_func = in_a_thread(WORKFLOW / "rules" / each.script)
    return POOL


def in_a_thread(script):
    code = compile(script.read_text(), script, "exec")

    def run(input, output, params, wildcards, threads, resources, log, *_):
        def hand_over(job):
            if not POOL.run(job, threads, KNOWN.get(wildcards.get("trial")), {"TMPDIR": resources.tmpdir}):
                raise WorkflowError("The job has failed.")

        HAND_OVER.set(hand_over)
        exec(code, {"snakemake": SimpleNamespace(params=params, wildcards=wildcards, threads=threads, log=log)})

    return run
