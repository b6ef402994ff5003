from ortsweep.jobs.forks.client import run_on_shared

given = snakemake.params
run_on_shared("ortsweep.jobs.compile:build_artifacts", snakemake.log[0], given.settings, given.for_torch, given.targets)
