rule evaluate:
    input:
        model=TRIAL / "model.onnx",
        outcome=TRIAL / "training.json",
        artifacts=artifacts_of,
        shards=test_shards,
    output:
        TRIAL / "evaluation.json",
    log:
        LOGS / "evaluate/{trial}.log",
    conda:
        runtime_environment
    threads: share_of_cores
    params:
        config=frozen_config,
    script:
        "../scripts/evaluate.py"
