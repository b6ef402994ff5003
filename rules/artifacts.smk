# These come before any trial, since a warm worker gives its memory up for each of them.
rule export:
    input:
        factory_source,
        loss_source("models"),
        teacher_files,
        training_shards("models"),
        checked_shared("models", products.exported_model),
    output:
        # The job compares the new file with the last one, to see whether its trials can stand.
        update(OUTPUT / "models/{id}/model.onnx"),
    log:
        LOGS / "export/{id}.log",
    priority: 1
    conda:
        "../envs/cpu.yaml"
    resources:
        **preparation_resources(lambda wildcards: export_bytes(sharer("models", wildcards).settings)),
    params:
        settings=shared_settings("models"),
    script:
        "../scripts/export.py"


rule artifacts:
    input:
        lambda wildcards: made_by_a_rule([model_to_compile(wildcards)]),
        loss_source("artifacts"),
        training_shards("artifacts"),
        checked_shared("artifacts", products.artifacts),
    output:
        [OUTPUT / "artifacts/{id}" / name for name in ARTIFACTS],
    log:
        LOGS / "artifacts/{id}.log",
    priority: 1
    conda:
        "../envs/compiler.yaml"
    resources:
        **preparation_resources(lambda wildcards: compilation_bytes(model_to_compile(wildcards))),
    params:
        settings=shared_settings("artifacts"),
        for_torch=is_for_torch,
        targets=targets_to_build,
    script:
        "../scripts/artifacts.py"


# A checkpoint, so that Snakemake then looks at the jobs below it. It skips all those below an ancient input that reruns.
checkpoint guard:
    input:
        lambda wildcards: sharer("guards", wildcards).inputs.artifacts / PROGRAM,
        lambda wildcards: pending_layout(sharer("guards", wildcards)),
        preflight_before_guard if SITE else [],
        checked_shared("guards", products.verdict),
    output:
        OUTPUT / "guards/{id}.json",
    log:
        LOGS / "guard/{id}.log",
    priority: 1
    conda:
        runtime_environment(lambda wildcards: sharer("guards", wildcards))
    threads: guard_threads
    resources:
        **guard_resources(),
    params:
        settings=shared_settings("guards"),
    script:
        "../scripts/guard.py"


# Only the graph can tell whether a model can be split, and whether a trial fits in memory.
checkpoint layout:
    input:
        OUTPUT / "artifacts/{id}" / PROGRAM,
    output:
        touch(OUTPUT / "artifacts/{id}" / LAYOUT_CHECKED),
    localrule: True
