rule export:
    input:
        factory=factory_source,
        shards=training_shards(BY_MODEL),
    output:
        OUTPUT / "models/{id}/model.onnx",
    log:
        LOGS / "export/{id}.log",
    conda:
        "../envs/cpu.yaml"
    params:
        settings=shared_settings(BY_MODEL, "models"),
    script:
        "../scripts/export.py"


rule artifacts:
    input:
        model=lambda wildcards: BY_ARTIFACTS[wildcards.id].model_file,
        shards=training_shards(BY_ARTIFACTS),
    output:
        [OUTPUT / "artifacts/{id}" / name for name in ARTIFACTS],
    log:
        LOGS / "artifacts/{id}.log",
    conda:
        "../envs/compiler.yaml"
    params:
        settings=shared_settings(BY_ARTIFACTS, "artifacts"),
    script:
        "../scripts/artifacts.py"
