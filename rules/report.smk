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


rule report:
    input:
        SUMMARIZED,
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
