rule download:
    input:
        checked_download,
    output:
        # It stays if it is whole, since a URL's token may have expired.
        file=update(OUTPUT / "downloads/{checksum}"),
    log:
        LOGS / "download/{checksum}.log",
    localrule: True
    conda:
        "../envs/cpu.yaml"
    params:
        url=url_of,
        originals=urls_with_secrets,
    script:
        "../scripts/download.py"


# Compute nodes may have no internet, so all later jobs read this copy.
rule pretrained:
    input:
        checked_hub_copy,
    output:
        directory(OUTPUT / "pretrained/{id}"),
    log:
        LOGS / "pretrained/{id}.log",
    localrule: True
    conda:
        "../envs/cpu.yaml"
    params:
        kind=from_hub("kind"),
        name=from_hub("name"),
        key=key_that_names,
    script:
        "../scripts/pretrained.py"


rule convert:
    input:
        lambda wildcards: made_by_a_rule(source_files(wildcards)),
        preprocessing_files,
        checked_shared("data", products.shards),
    output:
        train=directory(OUTPUT / "data/{id}/train"),
        validation=directory(OUTPUT / "data/{id}/validation"),
        test=directory(OUTPUT / "data/{id}/test"),
        description=OUTPUT / "data/{id}" / DESCRIPTION,
    log:
        LOGS / "convert/{id}.log",
    conda:
        "../envs/cpu.yaml"
    threads: conversion_threads
    resources:
        **preparation_resources(),
    params:
        settings=shared_settings("data"),
    script:
        "../scripts/convert.py"


rule shards:
    input:
        converted_shards,
    localrule: True
