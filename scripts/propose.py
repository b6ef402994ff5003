from ortsweep.jobs.workers.job import PLAN, run

run("records", "ortsweep.sweep.tpe:propose", PLAN, snakemake.params.plan, snakemake.log[0])
