# A trial's jobs read this file and never the user's config, which may be edited while they wait.
rule freeze:
    output:
        TRIAL / "config.yaml",
    log:
        LOGS / "freeze/{trial}.log",
    localrule: True
    conda:
        "../envs/cpu.yaml"
    params:
        settings=lambda wildcards: TRIALS[wildcards.trial].as_yaml(),
    shell:
        "printf %s {params.settings:q} >{output:q} 2>{log:q}"


# Checkpoints and metrics.csv are no outputs: Snakemake deletes those when a job starts or fails.
rule train:
    input:
        config=FROZEN_CONFIG,
        artifacts=artifacts_of,
        start=starting_checkpoint,
    output:
        model=TRIAL / "model.onnx",
        outcome=TRIAL / "training.json",
        performance=TRIAL / "perf.json",
    log:
        LOGS / "train/{trial}.log",
    conda:
        "../envs/cpu.yaml"
    threads: share_of_cores
    script:
        "../scripts/train.py"
