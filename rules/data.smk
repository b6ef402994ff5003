rule download:
    output:
        file=OUTPUT / "downloads/{checksum}",
    log:
        LOGS / "download/{checksum}.log",
    localrule: True
    conda:
        "../envs/cpu.yaml"
    params:
        url=lambda wildcards: URLS[wildcards.checksum],
    script:
        "../scripts/download.py"


# Compute nodes may have no internet, so all later jobs read this copy.
rule pretrained:
    output:
        directory(OUTPUT / "pretrained/{id}"),
    log:
        LOGS / "pretrained/{id}.log",
    localrule: True
    conda:
        "../envs/cpu.yaml"
    params:
        kind=lambda wildcards: FROM_HUB[wildcards.id].kind,
        name=lambda wildcards: FROM_HUB[wildcards.id].name,
    script:
        "../scripts/pretrained.py"


rule convert:
    input:
        source_files,
        tokenizer_files,
    output:
        train=directory(OUTPUT / "data/{id}/train"),
        test=directory(OUTPUT / "data/{id}/test"),
        description=OUTPUT / "data/{id}" / DESCRIPTION,
    log:
        LOGS / "convert/{id}.log",
    conda:
        "../envs/cpu.yaml"
    params:
        settings=shared_settings(BY_DATA, "data"),
    script:
        "../scripts/convert.py"


rule shards:
    input:
        [shards_of(trial, trial.train_folder) for trial in BY_DATA.values()],
    localrule: True
