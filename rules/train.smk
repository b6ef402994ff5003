checkpoint preflight:
    output:
        OUTPUT / "preflight.json",
    log:
        LOGS / "preflight.log",
    conda:
        preflight_environment
    resources:
        **preflight_resources(),
    params:
        device=most_demanding_device,
        executor=most_demanding_executor,
        backend=backend_of_largest_trial,
        site=machines_of_site,
    script:
        "../scripts/preflight.py"


# Checkpoints, metrics.csv and the attempts' logs are no outputs: Snakemake deletes those when a job starts or fails.
rule train:
    input:
        training_inputs,
        # A new verdict is no reason to train again.
        ancient(lambda wildcards: KNOWN[wildcards.trial].inputs.verdict),
        await_preflight if SITE else [],
        checked_training,
    output:
        model=TRIAL / "model.onnx",
        outcome=TRIAL / "training.json",
        performance=TRIAL / "perf.json",
    log:
        LOGS / "train/{trial}.log",
    conda:
        runtime_environment()
    threads: training_threads
    resources:
        **training_resources(),
    params:
        config=FROZEN_CONFIG,
    script:
        "../scripts/train.py"


use rule train as train_adapters with:
    output:
        adapters=TRIAL / "adapters.onnx",
        outcome=TRIAL / "training.json",
        performance=TRIAL / "perf.json",


use rule train as train_to_stop with:
    output:
        TRIAL / "stops/{stop}.json",
    log:
        LOGS / "train/{trial}.{stop}.log",


# Only on demand: a sweep under LoRA needs no trial's whole model but the winner's, which the summary makes.
rule merge:
    input:
        TRIAL / "adapters.onnx",
        checked_for_trial(products.merged_model),
    output:
        TRIAL / "model.onnx",
    log:
        LOGS / "merge/{trial}.log",
    localrule: True
    conda:
        "../envs/cpu.yaml"
    params:
        config=FROZEN_CONFIG,
    script:
        "../scripts/merge.py"


only_for_trials(rules.train.rule, lambda settings: not settings.lora)
only_for_trials(rules.train_adapters.rule, lambda settings: settings.lora)
only_for_trials(rules.merge.rule, lambda settings: settings.lora)
