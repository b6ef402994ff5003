# What changes the DAG between Snakemake's checkpoints: a second run's edit of the points, and early promotions.
# Snakemake has no documented way for that. So this runs in its scheduler, each time after that has seen to finished jobs.
import threading
import time

from ortsweep.files import remove
from ortsweep.store import records
from ortsweep.sweep import steering
from ortsweep.sweep.early import promote_early, store_promotions
from ortsweep.sweep.halving import promoted_early_at

DECIDING_RULES = {"prune", "promote", "propose"}
SWEEP_RULES = {"summary", "answer", "answer_in_a_job", "report", "prune_sweep"}
EARLY = []  # the names of the trials that go on ahead of a decision, each with the stop that it has passed
SPARED = set()  # jobs that were running when the plan changed. Snakemake must find them in the DAG when they end
REMOVED = set()  # the names of the trials that were taken out at some time
_SECONDS_BETWEEN_LOOKS, _MOST_SHARE_FOR_LOOKING = 0.25, 0.05


@functools.cache
def hand_over_to_running_sweep():
    """Ends this process if there is one."""
    if workflow.is_main_process and is_real_run() and not (workflow.touch or IS_MODULE):
        with exiting_on_mistakes():
            if answer := steering.hand_over(OUTPUT, WISH):
                print(f"ortsweep: {printable(answer)}", file=sys.stderr)
                sys.exit(0)


def steered(wildcards):
    """The work beside that which the summary waits for."""
    hand_over_to_running_sweep()
    following = dict(zip(PLAN.stops, [*PLAN.stops[1:], None]))
    early = (path for name, stop in EARLY for path in record_of(TRIALS[name], following[stop]))
    return [*dict.fromkeys([*early, *(str(job.output[0]) for job in SPARED)])]


@contextlib.contextmanager
def steerable():
    scheduler, requests, has_ended = workflow.scheduler, [], threading.Event()
    finish_jobs, next_look = scheduler._finish_jobs, 0

    def after_finished_jobs():
        nonlocal next_look
        finish_jobs()
        forget_stopped_jobs()
        running = {job.rule.name for job in scheduler.running}
        if running & DECIDING_RULES:
            return
        while requests:
            steer(requests.pop(0))
        if PLAN.is_asynchronous and has_idle_device() and (start := time.monotonic()) >= next_look:
            if not promote_one_early():
                next_look = start + (time.monotonic() - start) / _MOST_SHARE_FOR_LOOKING

    def look_for_news():
        while not has_ended.wait(_SECONDS_BETWEEN_LOOKS):
            requests.extend(steering.take_requests(OUTPUT))
            if requests or (PLAN.is_asynchronous and has_idle_device()):
                scheduler._open_jobs.release()

    scheduler._finish_jobs = after_finished_jobs
    with steering.listening(OUTPUT):
        threading.Thread(target=look_for_news, daemon=True).start()
        try:
            yield
        finally:
            has_ended.set()


def steer(request):
    global WISH
    dag, before = workflow.dag, PLAN
    try:
        steering.check_change(before, WISH, request.wish)
        has_begun = lambda job: job.rule.name in SWEEP_RULES and (
            job in workflow.scheduler.running or dag.finished(job)
        )
        if is_ending() or any(map(has_begun, dag.jobs)):
            raise UserError(f"The sweep in {OUTPUT} is just ending. Run this command again when it has.")
        plan = planned(request.wish, SITE, before.capacity, SETTLED)
        change = steering.change_in_words(before, plan)
    except Exception as error:  # nothing that is wrong with the edit may end the running sweep
        return request.answer(message_for(error) or first_line(error), is_granted=False)
    # Promotions stand, although the rivals change.
    for stop in before.stops:
        promoted = promoted_at(before, stop) if is_decided(stop) else promoted_early_at(before, stop)
        store_promotions(plan, stop, {name: score for name, score in promoted.items() if name in plan.trials})
        EARLY.extend((name, stop) for name in promoted if (name, stop) not in EARLY)
    EARLY[:] = (each for each in EARLY if each[0] in plan.trials)
    for name in before.trials.keys() - plan.trials.keys():
        REMOVED.add(name)
        before.trials[name].paths.removal_mark.touch()
    SPARED.update(workflow.scheduler.running)
    WISH = request.wish
    adopt(plan)
    SHARES.update(dict.fromkeys(plan.trials.keys() - SHARES.keys() - before.trials.keys(), share_of_cores()))
    update_dag([*undecided(), *(job for job in dag.jobs if job.rule.name in {"all", *SWEEP_RULES})])
    logger.info(f"ortsweep: {printable(change)}")
    request.answer(change, is_granted=True)


def undecided():
    """Has the stops decided again, and so who is pruned where. Returns those jobs, as far as they stay in the DAG."""
    global FAULTS
    dag, FAULTS = workflow.dag, Faults()
    is_open = lambda job: job.rule.name == "promote" or (job.rule.name == "prune" and PLAN.stops)
    is_wanted = (
        lambda job: job.wildcards.get("search") == PLAN.search_folder.name or job.wildcards.get("trial") in TRIALS
    )
    staying = {job for job in dag.jobs if is_open(job) and is_wanted(job)}
    for key, job in [*dag.job_factory.cache.items()]:
        if is_open(job):
            dag._finished.discard(job)
            workflow.checkpoints.created_output.difference_update(job.output)
            if job not in staying:  # or it would come back with its old inputs
                del dag.job_factory.cache[key]
    return staying


def is_ending():
    return INTERRUPTION.has_come or (workflow.scheduler._errors and not workflow.scheduler.keepgoing)


def is_decided(stop):
    return not PLAN.points_to_come and not pending(checkpoints.promote, search=PLAN.search_folder.name, stop=stop)


def has_idle_device():
    is_working = workflow.scheduler.running and not is_ending()
    return is_working and not workflow.dag._ready_jobs and not (POOL and POOL.has_a_queue) and has_room_for_a_trial()


def has_room_for_a_trial():
    return not workflow.local_exec or workflow.scheduler.resources["_cores"] >= SHARE_OF_CORES


def promote_one_early():
    """At the latest stop at which one can be. Returns whether that was so."""
    for stop in reversed(PLAN.stops):
        if is_decided(stop):
            continue
        if promoted := promote_early(PLAN, stop, rivals_so_far(stop), early_at(stop)):
            logger.info(f"ortsweep: {', '.join(promoted)} goes on early, after {stop:g} of the schedule.")
            EARLY.extend((name, stop) for name in promoted)
            update_dag([job for job in workflow.dag.jobs if job.rule.name == "all"])
            return True
    return False


def rivals_so_far(stop):
    """The trials that are known to go as far as that stop, or without one to their end."""
    passed = max((each for each in PLAN.stops if not stop or each < stop), default=None)
    names = TRIALS if not passed else promoted_at(PLAN, passed) if is_decided(passed) else early_at(passed)
    return [TRIALS[name] for name in names if not plan_to_run().obstacle_of(TRIALS[name])]


def early_at(stop):
    return [name for name, passed in EARLY if passed == stop]


def forget_stopped_jobs():
    """A removed trial's job writes empty outputs, so that it is no failure. They go, and it counts as not run."""
    dag, ended = workflow.dag, {job for job in SPARED if workflow.dag.finished(job)}
    SPARED.difference_update(ended)
    of_removed = (job for job in ended if job.rule.name in TRAINING_RULES and job.wildcards.trial in REMOVED)
    record_in = lambda job: Path(job.output.get("outcome") or job.output[0])
    stopped = [job for job in of_removed if records.read(record_in(job))["status"] == "stopped"]
    for job in stopped:
        dag._finished.remove(job)
        for path in job.output:
            remove(Path(path))
    if stopped:
        update_dag([job for job in dag.jobs if job.rule.name == "all"])


def update_dag(outdated):
    """Has these jobs, none of which is running, ask for their inputs again."""
    dag, complete = workflow.dag, workflow.checkpoints.created_output

    async def update():
        for job in outdated:
            await dag.replace_job(job, await job.updated(), recursive=False)
        await dag.postprocess_after_update()
        # Earlier runs may have left what new jobs wait for.
        is_news = lambda job: job.is_checkpoint and not dag.needrun(job) and not complete.issuperset(job.output)
        while news := [job for job in dag.jobs if is_news(job) and all(map(os.path.exists, job.output))]:
            complete.update(path for job in news for path in job.output)
            await dag.update_checkpoint_dependencies(news)

    workflow.async_run(update())
    dag._ready_jobs -= workflow.scheduler.failed
