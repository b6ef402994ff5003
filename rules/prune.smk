rule prune:
    input:
        outcome_of,
    output:
        TRIAL / "pruning.json",
    log:
        LOGS / "prune/{trial}.log",
    localrule: True
    conda:
        "../envs/cpu.yaml"
    params:
        config=FROZEN_CONFIG,
        policy=pruning_policy,
    script:
        "../scripts/prune.py"


rule prune_sweep:
    input:
        every_trial_pruned,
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
