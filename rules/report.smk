rule summary:
    input:
        configs=in_every_trial("config.yaml"),
        results=in_every_trial("training.json", "perf.json", "evaluation.json", "model.onnx"),
    output:
        table=report(OUTPUT / "summary.csv", caption="../report/summary.rst", category="Sweep"),
        best=OUTPUT / "best/best.json",
    log:
        LOGS / "summary.log",
    localrule: True
    conda:
        "../envs/cpu.yaml"
    params:
        swept_keys=PLAN.swept_keys,
    script:
        "../scripts/summary.py"


rule report:
    input:
        configs=in_every_trial("config.yaml"),
        results=in_every_trial("training.json", "perf.json", "evaluation.json"),
    output:
        page=report(OUTPUT / "report.html", caption="../report/report.rst", category="Sweep"),
    log:
        LOGS / "report.log",
    localrule: True
    conda:
        "../envs/cpu.yaml"
    params:
        swept_keys=PLAN.swept_keys,
    script:
        "../scripts/report.py"
