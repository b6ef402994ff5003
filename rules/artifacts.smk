rule export:
    input:
        factory=factory_source,
        shards=training_shards("models"),
    output:
        # The job reads the file that an earlier release left, to see whether its trials can stand.
        update(OUTPUT / "models/{id}/model.onnx"),
    log:
        LOGS / "export/{id}.log",
    conda:
        "../envs/cpu.yaml"
    resources:
        **preparation_resources(),
    params:
        settings=shared_settings("models"),
    script:
        "../scripts/export.py"


rule artifacts:
    input:
        model=lambda wildcards: sharer("artifacts", wildcards).inputs.model,
        shards=training_shards("artifacts"),
    output:
        [OUTPUT / "artifacts/{id}" / name for name in ARTIFACTS],
    log:
        LOGS / "artifacts/{id}.log",
    conda:
        "../envs/compiler.yaml"
    resources:
        **preparation_resources(),
    params:
        settings=shared_settings("artifacts"),
        for_torch=is_for_torch,
    script:
        "../scripts/artifacts.py"


rule guard:
    input:
        lambda wildcards: sharer("guards", wildcards).inputs.artifacts / PROGRAM,
        preflight_before_guard if SITE else [],
    output:
        OUTPUT / "guards/{id}.json",
    log:
        LOGS / "guard/{id}.log",
    conda:
        runtime_environment(lambda wildcards: sharer("guards", wildcards))
    threads: guard_threads
    resources:
        **guard_resources(),
    params:
        settings=shared_settings("guards"),
    script:
        "../scripts/guard.py"


# Only the graph can tell whether a model can be split, and so whether its trials run.
checkpoint layout:
    input:
        OUTPUT / "artifacts/{id}" / PROGRAM,
    output:
        touch(OUTPUT / "artifacts/{id}/layout.checked"),
    localrule: True
