rule prune:
    input:
        config=FROZEN_CONFIG,
        evaluation=TRIAL / "evaluation.json",
    output:
        TRIAL / "pruning.json",
    log:
        LOGS / "prune/{trial}.log",
    localrule: True
    conda:
        "../envs/cpu.yaml"
    params:
        policy=pruning_policy,
    script:
        "../scripts/prune.py"
