# What happens around the jobs: the checks at the start, the processes that serve them, and the console.
import atexit
import logging

from snakemake.settings.enums import Quietness

from ortsweep.console.quieting import CONSOLE_VARIABLE, FullDisk, Interruption, Quieting
from ortsweep.jobs.leftovers import remove_leftovers
from ortsweep.logs import VIEW_VARIABLE
from ortsweep.store.running import running_in

SERVICES = contextlib.ExitStack()
QUIETING, INTERRUPTION = Quieting(), Interruption()
OUTPUT_SETTINGS = workflow.output_settings
IS_SILENT = Quietness.ALL in (OUTPUT_SETTINGS.quiet or ())
IS_COMPACT = (
    workflow.is_main_process
    and not IS_MODULE
    and os.environ.get(CONSOLE_VARIABLE) != "snakemake"
    and not (OUTPUT_SETTINGS.dryrun or OUTPUT_SETTINGS.verbose or OUTPUT_SETTINGS.printshellcmds)
)
logger.addFilter(FullDisk())
logging.raiseExceptions = False  # or each line that its log has no room for would get a traceback
for handler in logger.handlers if IS_COMPACT else ():
    if handler.name == "DefaultStreamHandler":
        handler.addFilter(QUIETING)


def start():
    if workflow.executor_plugin.name == "slurm" and not SITE:
        sys.exit(
            "ortsweep: SLURM needs a site. Use --profile slurm, and add site=slurm/site.yaml to --default-resources."
        )
    if not SITE and is_whole_sweep():
        refuse_too_many_ranks()
    freeze_plan(is_whole_sweep())
    with exiting_on_mistakes():
        for trial in TRIALS.values():
            mend_kept_copies(trial)
    if not workflow.touch:
        set_hub_copies_aside()
        atexit.register(SERVICES.close)
        INTERRUPTION.listen(logger)
        with exiting_on_mistakes():
            SERVICES.enter_context(running_in(OUTPUT))
            start_services()


def refuse_too_many_ranks():
    """Before each layout is compiled in vain. Those that are compiled may have run on a cluster."""
    with exiting_on_mistakes():
        for trial in TRIALS.values():
            if not (trial.inputs.artifacts / PROGRAM).exists():
                require_local_ranks(trial.settings.ranks)


def start_services():
    from ortsweep.console.view import watching
    from ortsweep.tracking.process import tracking
    from ortsweep.tracking.tracker import URI_VARIABLE

    # The view knows nothing of rules that a user has added.
    QUIETING.has_started = IS_COMPACT and all(
        Path(x.snakefile).resolve().is_relative_to(WORKFLOW) for x in workflow.rules
    )
    if QUIETING.has_started and is_whole_sweep():
        os.environ[VIEW_VARIABLE] = "1"
        if not IS_SILENT:
            SERVICES.enter_context(watching(plan_to_run))
    search_path = os.pathsep.join(filter(None, [str(LIBRARY), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": search_path}
    has_one_environment = not workflow.deployment_settings.deployment_method
    if has_one_environment and os.environ.get(FORKS_VARIABLE) != "0":
        SERVICES.callback(start_workers(lambda: INTERRUPTION.has_come, search_path).close)
    if any(job.rule.name == "all" for job in workflow.dag.targetjobs):
        SERVICES.enter_context(steerable())
    if (trackers := next(iter(TRIALS.values())).settings.tracking).is_on:
        environment |= {URI_VARIABLE: each for each in originals_of(trackers.mlflow or "") if each}
        FOLLOWERS.append(follow := SERVICES.enter_context(tracking(LOGS / "tracking.log", environment)))
        follow(PLAN.file)


def announce(due={}):
    from ortsweep.console.lines import leaderboard

    if QUIETING.has_started and not IS_SILENT:
        print("", *leaderboard(plan_to_run(), due), sep="\n", file=sys.stderr)
    if (report := OUTPUT / "report.html").exists():
        logger.info(f"Report: {report.resolve()}")


def finish():
    SERVICES.close()
    if is_whole_sweep():
        remove_leftovers(PLAN, Path(workflow.workdir_init))
        announce()


def report_failures():
    from ortsweep.report.page import report_despite_failures
    from ortsweep.report.results import due_trials

    SERVICES.close()
    QUIETING.has_failed = not INTERRUPTION.has_come
    with exiting_on_mistakes():
        due = due_trials(plan_to_run(), INTERRUPTION.has_come) if is_whole_sweep() else {}
        if is_whole_sweep() and report_despite_failures(plan_to_run(), due, not INTERRUPTION.has_come):
            SUMMARIZED.unlink(missing_ok=True)
            announce(due)
    if INTERRUPTION.has_come:
        logger.warning("ortsweep: Interrupted. Run the same command again to go on.")
    elif (
        (PLAN.stops or PLAN.studies)
        and due
        and not any(job.rule.name == "summary" for job in workflow.scheduler.failed)
    ):
        logger.warning(
            "ortsweep: the search waits for a trial that failed. Run it again. If the trial then fails too, or is "
            "named in `sweep.skip`, the search goes on without it."
        )
