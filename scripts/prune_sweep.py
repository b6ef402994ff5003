from ortsweep.jobs.workers.job import PLAN, run

run("records", "ortsweep.jobs.prune_sweep:prune_sweep", PLAN, snakemake.params.plan, snakemake.log[0])
