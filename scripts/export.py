from ortsweep.jobs.workers.job import SHARED_RESULT, run

run("apart", "ortsweep.jobs.export:export", SHARED_RESULT, snakemake.params.settings, snakemake.log[0])
