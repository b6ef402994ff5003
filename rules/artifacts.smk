rule export:
    input:
        factory=factory_source,
        shards=training_shards("models"),
    output:
        OUTPUT / "models/{id}/model.onnx",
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


# Only the graph can tell whether a model can be split, and so whether its trials run.
checkpoint layout:
    input:
        OUTPUT / "artifacts/{id}" / PROGRAM,
    output:
        touch(OUTPUT / "artifacts/{id}/layout.checked"),
    localrule: True
