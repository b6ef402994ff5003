rule summary:
    input:
        in_every_trial("training.json", "perf.json", "evaluation.json", "model.onnx"),
    output:
        table=report(OUTPUT / "summary.csv", caption="../report/summary.rst", category="Sweep"),
        best=OUTPUT / "best/best.json",
    log:
        LOGS / "summary.log",
    localrule: True
    conda:
        "../envs/cpu.yaml"
    params:
        configs=[str(trial.config_file) for trial in TRIALS.values()],
        settings=PLAN.digest(),
        swept_keys=PLAN.swept_keys,
    script:
        "../scripts/summary.py"


rule report:
    input:
        in_every_trial("training.json", "perf.json", "evaluation.json"),
    output:
        page=report(OUTPUT / "report.html", caption="../report/report.rst", category="Sweep"),
    log:
        LOGS / "report.log",
    localrule: True
    conda:
        "../envs/cpu.yaml"
    params:
        configs=[str(trial.config_file) for trial in TRIALS.values()],
        settings=PLAN.digest(),
        swept_keys=PLAN.swept_keys,
    script:
        "../scripts/report.py"
