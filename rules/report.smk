rule summary:
    input:
        promotions,
        every_trial_pruned,
    output:
        table=report(OUTPUT / "summary.csv", caption="../report/summary.rst", category="Sweep"),
        best=report(OUTPUT / "best/best.json", caption="../report/best.rst", category="Winner"),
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
