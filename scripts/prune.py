from ortsweep.jobs.workers.job import TRIAL, run

run("records", "ortsweep.jobs.prune:prune", TRIAL, snakemake.params.config, snakemake.log[0])
