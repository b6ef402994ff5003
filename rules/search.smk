# The decisions that change which jobs there are: TPE's proposals, halving's promotions, and the choice of layouts.
def pending_proposals():
    """Names the checkpoint of TPE's next round, after adding the trials of those that have finished to the plan."""
    while PLAN.points_to_come and workflow.is_main_process:
        if marker := pending_and_forced(checkpoints.propose, id=PLAN.file.stem):
            return marker
        replan()
    return []


def await_forecast():
    if PLAN.best_layouts and workflow.is_main_process:
        checkpoints.forecast.get()


def await_promotion(stop):
    checkpoints.promote.get(search=PLAN.search_folder.name, stop=stop)


def outcome_of(wildcards):
    """The record with which the trial ends."""
    trial = KNOWN[wildcards.trial]
    await_layout(trial)
    await_forecast()
    if plan_to_run().obstacle_of(trial):
        return trial.inputs.artifacts / PROGRAM
    for stop in PLAN.stops:
        await_promotion(stop)
        if trial.name not in promoted_at(PLAN, stop):
            if has_nothing_left_to_train(trial, stop):
                break
            return trial.paths.stop_record(stop)
    return record_of(trial, None)


def record_of(trial, stop):
    """The trial's figures at a stop or at its end, unless the job that it shares with others has yet to run."""
    return pending_shared_job(trial, stop) or [
        trial.paths.stop_record(stop) if stop else trial.folder / "evaluation.json"
    ]


def records_of(trials, stop):
    awaited = [path for trial in TRIALS.values() for path in pending_layout(trial)]
    return list(dict.fromkeys([*awaited, *(path for trial in trials for path in record_of(trial, stop))]))


def records_at_stop(wildcards):
    stop = float(wildcards.stop)
    if awaited := pending_proposals():
        return awaited
    await_forecast()
    for trial in TRIALS.values():
        await_layout(trial)
    for earlier in (each for each in PLAN.stops if each < stop):
        await_promotion(earlier)
    return records_of(rivals_at(plan_to_run(), stop), stop)


def records_so_far(wildcards):
    """Under halving, TPE learns from the first stop."""
    for trial in TRIALS.values():
        await_layout(trial)
    trials = [trial for trial in TRIALS.values() if not plan_to_run().obstacle_of(trial)]
    return records_of(trials, min(PLAN.stops, default=None))


def decisions(wildcards):
    """Asked for by name, since Snakemake does not run a checkpoint for jobs whose outputs exist."""
    forecast = [PLAN.forecast_file] * bool(PLAN.best_layouts)
    return [*pending_proposals(), *forecast, *(promotion_file(PLAN, stop) for stop in PLAN.stops)]


def checked_promotion(wildcards):
    """Snakemake takes a decision as made before it knows the inputs, if those wait for an earlier checkpoint."""
    stop = float(wildcards.stop)

    def fault():
        if PLAN.points_to_come or (PLAN.best_layouts and fault_of_forecast()):
            return NOT_MADE
        return FAULTS.first_of(products_up_to(plan_to_run(), stop))

    return run_if(lambda: (fault(), promotion_file(PLAN, stop)))


def fault_of_forecast():
    shared = (each for name in PLAN.sharing["artifacts"].values() for each in products.shared_by(TRIALS[name]))
    return FAULTS.first_of([*shared, PLAN.forecast_product()])


def compiled_models(wildcards):
    programs = [TRIALS[name].inputs.artifacts / PROGRAM for name in PLAN.sharing["artifacts"].values()]
    return programs + run_if(lambda: (fault_of_forecast(), PLAN.forecast_file))


def preflight_before_forecast(wildcards):
    """The preflight measures the link between nodes."""
    if SITE and workflow.is_main_process and fault_of_forecast():
        checkpoints.preflight.get()
    return []


checkpoint promote:
    input:
        records_at_stop,
        checked_promotion,
    output:
        OUTPUT / "search/{search}/{stop}.json",
    log:
        LOGS / "promote/{stop}.{search}.log",
    localrule: True
    conda:
        "../envs/cpu.yaml"
    params:
        plan=frozen_plan,
    script:
        "../scripts/promote.py"


# The proposals themselves are no outputs, so that Snakemake never deletes them.
checkpoint propose:
    input:
        records_so_far,
    output:
        touch(OUTPUT / "plans/{id}.proposed"),
    log:
        LOGS / "propose/{id}.log",
    localrule: True
    conda:
        "../envs/cpu.yaml"
    params:
        plan=frozen_plan,
    script:
        "../scripts/propose.py"


checkpoint forecast:
    input:
        compiled_models,
        preflight_before_forecast,
    output:
        PLAN.forecast_file,
    log:
        LOGS / "forecast.log",
    conda:
        preflight_environment
    threads: forecast_threads
    resources:
        **forecast_resources(),
    params:
        plan=frozen_plan_that_reruns_nothing,
    script:
        "../scripts/forecast.py"
