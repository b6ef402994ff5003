from ortsweep.report import answers

ANSWERED, ANSWERED_IN_A_JOB = OUTPUT / "plans/answered", OUTPUT / "plans/answered_in_a_job"


def answerers():
    return [trial for trial in TRIALS.values() if answers.has_answers(trial)]


def answered(wildcards):
    """Only the converted data tells whether there are answers, and only the compiled model how large a job they are."""
    candidates = {x.inputs.artifacts: x for x in TRIALS.values() if answers.may_have_answers(x)}.values()
    if awaited := [path for trial in candidates for path in pending_layout(trial)]:
        return awaited
    if not (trials := answerers()):
        return []
    needs_a_job = SITE and any(answers.is_worth_a_job(trial, wants_gpu(trial)) for trial in trials)
    marker = ANSWERED_IN_A_JOB if needs_a_job else ANSWERED
    # Answers that have failed are tried again with each new report.
    return [
        marker,
        *run_if(lambda: (PLAN.product("report").fault() and answers.lacks_answers(PLAN) and NOT_MADE, marker)),
    ]


def largest_answerer(wildcards):
    """A job is described before the winner is known."""
    return max(answerers(), key=lambda trial: (wants_gpu(trial), answers.weights_of(trial)))


rule summary:
    input:
        decisions,
        every_trial_pruned,
        checked_for_sweep("summary"),
    output:
        table=report(OUTPUT / "summary.csv", caption="../report/summary.rst", category="Sweep"),
        # Not deleted beforehand, since best/ is replaced whole or not at all.
        best=report(update(OUTPUT / "best/best.json"), caption="../report/best.rst", category="Winner"),
        marker=touch(SUMMARIZED),
    log:
        LOGS / "summary.log",
    localrule: True
    conda:
        "../envs/cpu.yaml"
    params:
        plan=frozen_plan,
    script:
        "../scripts/summary.py"


# answers.json is no output, so that Snakemake never deletes it.
rule answer:
    input:
        SUMMARIZED,
    output:
        touch(ANSWERED),
    log:
        LOGS / "answer.log",
    localrule: True
    conda:
        "../envs/cpu.yaml" if SITE else runtime_environment(largest_answerer)
    threads: min(CORES, 4) if SITE else CORES
    params:
        plan=frozen_plan,
    script:
        "../scripts/answer.py"


rule answer_in_a_job:
    input:
        SUMMARIZED,
    output:
        touch(ANSWERED_IN_A_JOB),
    log:
        LOGS / "answer.log",
    conda:
        runtime_environment(largest_answerer)
    threads: lambda wildcards: geometry.geometry_of(SITE, largest_answerer(wildcards)).cpus_per_task
    resources:
        **on_site(lambda wildcards, _, attempt, __: geometry.for_evaluation(SITE, largest_answerer(wildcards), attempt)),
    params:
        plan=frozen_plan,
    script:
        "../scripts/answer.py"


rule report:
    input:
        SUMMARIZED,
        answered,
        every_trial_pruned,
        extensions_evaluated,
        checked_for_sweep("report"),
    output:
        page=report(OUTPUT / "report.html", caption="../report/report.rst", category="Sweep"),
    log:
        LOGS / "report.log",
    localrule: True
    conda:
        "../envs/cpu.yaml"
    params:
        plan=frozen_plan,
    script:
        "../scripts/report.py"
