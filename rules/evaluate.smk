rule evaluate:
    input:
        lambda wildcards: KNOWN[wildcards.trial].paths.weights,
        TRIAL / "training.json",
        evaluation_inputs,
        checked_for_trial(products.evaluation),
    output:
        TRIAL / "evaluation.json",
    log:
        LOGS / "evaluate/{trial}.log",
    conda:
        runtime_environment()
    threads: evaluation_threads
    resources:
        **evaluation_resources(),
    params:
        config=FROZEN_CONFIG,
    script:
        "../scripts/evaluate.py"


# `trial` is the sweep's trial from which the extension descends, and whose resources it needs.
use rule evaluate as evaluate_extension with:
    input:
        lambda wildcards: KNOWN[wildcards.trial].folder / "pruning.json",
        evaluation_inputs,
    output:
        touch(EXTENSION_EVALUATED),
    log:
        LOGS / "evaluate_extension/{trial}/{extension}.log",
    params:
        config=FROZEN_CONFIG,
        plan=frozen_plan_that_reruns_nothing,
