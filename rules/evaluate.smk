rule evaluate:
    input:
        model=TRIAL / "model.onnx",
        outcome=TRIAL / "training.json",
        artifacts=artifacts_of,
        shards=evaluation_shards,
    output:
        TRIAL / "evaluation.json",
    log:
        LOGS / "evaluate/{trial}.log",
    conda:
        runtime_environment
    threads: evaluation_threads
    resources:
        **evaluation_resources(),
    params:
        config=frozen_config,
    script:
        "../scripts/evaluate.py"
