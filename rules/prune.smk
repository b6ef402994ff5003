rule prune:
    input:
        evaluation=TRIAL / "evaluation.json",
    output:
        TRIAL / "pruning.json",
    log:
        LOGS / "prune/{trial}.log",
    localrule: True
    conda:
        "../envs/cpu.yaml"
    params:
        config=frozen_config,
        policy=pruning_policy,
    script:
        "../scripts/prune.py"
