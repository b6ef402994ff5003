from ortsweep.jobs.workers.job import PLAN, run

run("apart", "ortsweep.report.page:write_report", PLAN, snakemake.params.plan, snakemake.log[0])
