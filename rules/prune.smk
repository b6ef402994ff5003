rule prune:
    input:
        outcome_of,
        lambda wildcards: pending_layout(KNOWN[wildcards.trial]),
        checked_for_trial(products.pruning),
    output:
        TRIAL / "pruning.json",
    log:
        LOGS / "prune/{trial}.log",
    localrule: True
    conda:
        "../envs/cpu.yaml"
    params:
        config=FROZEN_CONFIG,
    script:
        "../scripts/prune.py"


rule prune_sweep:
    input:
        every_trial_pruned,
        checked_for_sweep("prune_sweep"),
    output:
        OUTPUT / "pruning.json",
    log:
        LOGS / "prune_sweep.log",
    localrule: True
    conda:
        "../envs/cpu.yaml"
    params:
        plan=frozen_plan,
    script:
        "../scripts/prune_sweep.py"
