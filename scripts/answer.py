from ortsweep.jobs.workers.job import PLAN, run

run("apart", "ortsweep.jobs.answer:answer", PLAN, snakemake.params.plan, snakemake.log[0], snakemake.threads)
