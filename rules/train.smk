# Checkpoints and metrics.csv are no outputs: Snakemake deletes those when a job starts or fails.
rule train:
    input:
        artifacts=artifacts_of,
        start=starting_checkpoint,
    output:
        model=TRIAL / "model.onnx",
        outcome=TRIAL / "training.json",
        performance=TRIAL / "perf.json",
    log:
        LOGS / "train/{trial}.log",
    conda:
        runtime_environment
    threads: training_threads
    params:
        config=frozen_config,
    script:
        "../scripts/train.py"
