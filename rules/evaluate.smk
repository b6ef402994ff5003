rule evaluate:
    input:
        model=TRIAL / "model.onnx",
        outcome=TRIAL / "training.json",
        others=evaluation_inputs,
    output:
        TRIAL / "evaluation.json",
    log:
        LOGS / "evaluate/{trial}.log",
    conda:
        runtime_environment()
    threads: evaluation_threads if SITE else SHARE_OF_CORES
    resources:
        **evaluation_resources(),
    params:
        config=FROZEN_CONFIG,
    script:
        "../scripts/evaluate.py"
