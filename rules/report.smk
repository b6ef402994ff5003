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
