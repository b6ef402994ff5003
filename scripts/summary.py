from ortsweep.jobs.workers.job import PLAN, run

run("apart", "ortsweep.report.summary:summarize", PLAN, snakemake.params.plan, snakemake.log[0])
