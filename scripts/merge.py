from ortsweep.jobs.workers.job import TRIAL, run

run("apart", "ortsweep.jobs.merge:merge", TRIAL, snakemake.params.config, snakemake.log[0])
